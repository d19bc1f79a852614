"""Writes labelled sets as the labelling tools do.

A set maps an image's name to its objects, each a category and the box (left, top, right, bottom) that it fills.
"""

import base64
import io

import numpy as np
from PIL import Image

from tests.support import save_image, write

HEIGHT, WIDTH = 40, 60
CATEGORIES = ["bolt", "nut", "washer"]
SIDES = np.array([WIDTH, HEIGHT])


def photo(path):
    save_image(path, np.full((HEIGHT, WIDTH, 3), sum(path.name.encode()) % 200 + 40, np.uint8))


def split_of(name):
    return "val" if name.endswith("1") else "train"


def corners(box):
    left, top, right, bottom = box
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]])


def filled(box):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[box[1] : box[3], box[0] : box[2]] = True
    return mask


def centre(box):
    return [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2]


def sides(box):
    return [box[2] - box[0], box[3] - box[1]]


def runs(flat):
    changes = np.flatnonzero(np.diff(np.concatenate([[0], flat.astype(int)])))
    return np.diff([0, *changes, len(flat)]).tolist()


def png_text(mask):
    Image.fromarray(mask.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def yolo_text(objects, kind):
    lines = []
    for category, box in objects:
        shares = np.divide([centre(box), sides(box)], SIDES).ravel().tolist()
        shares = {"box": shares, "outline": (corners(box) / SIDES).ravel(), "pose": [*shares, 0, 0, 0, *shares[:2], 2]}
        lines.append(" ".join([str(CATEGORIES.index(category)), *(f"{share:.8f}" for share in shares[kind])]))
    return "\n".join(lines)


def yolo_roboflow(root, labels, kind="box"):
    for name, objects in labels.items():
        folder = root / split_of(name).replace("val", "valid")
        photo(folder / f"images/{name}.png")
        write(folder / f"labels/{name}.txt", yolo_text(objects, kind))
    paths = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    write(root / "data.yaml", f"{paths}nc: 3\nnames: {CATEGORIES}\n" + "kpt_shape: [2, 3]" * (kind == "pose"))
    write(root / "README.roboflow.txt", "Exported on 1 May")


def yolo_ultralytics(root, labels):
    for name, objects in labels.items():
        photo(root / f"images/{split_of(name)}/{name}.png")
        if objects:
            write(root / f"labels/{split_of(name)}/{name}.txt", yolo_text(objects, "outline"))
    write(root / "a.txt", "\n".join(f"./images/train/{name}.png" for name in labels if split_of(name) == "train"))
    names = "".join(f"  {number}: {name}\n" for number, name in enumerate(CATEGORIES))
    write(root / "parts.yaml", f"path: /home/me/parts\ntrain: a.txt\nval: [images/val]\ntest:\nnames:\n{names}")


def yolo_darknet(root, labels):
    for name, objects in labels.items():
        photo(root / f"obj/{name}.png")
        write(root / f"obj/{name}.txt", yolo_text(objects, "box"))
    for split, file in (("train", "train.txt"), ("val", "valid.txt")):
        write(root / file, "\n".join(f"data\\obj\\{name}.png" for name in labels if split_of(name) == split))
    write(root / "obj.names", "\r\n".join(CATEGORIES))


def labelme(root, labels, kind="polygon"):
    for name, objects in labels.items():
        photo(root / f"{split_of(name)}/{name}.png")
        shapes = []
        for category, box in objects:
            points = {"polygon": corners(box).tolist(), "rectangle": [box[2:], box[:2]], "point": [centre(box)]}
            points["mask"] = [box[:2], [box[2] - 1, box[3] - 1]]
            mask = png_text(np.ones(sides(box)[::-1])) if kind == "mask" else None
            shapes.append({"label": category, "shape_type": kind, "points": points[kind], "mask": mask})
        content = {"shapes": shapes, "imagePath": f"{name}.png", "imageHeight": HEIGHT, "imageWidth": WIDTH}
        write(root / f"{split_of(name)}/{name}.json", content)


def cvat_file(root, elements):
    """`elements` has the XML of each image's shapes."""
    images = ""
    for name, shapes in elements.items():
        photo(root / f"images/{name}.png")
        size = f'width="{WIDTH}" height="{HEIGHT}"'
        images += f'<image name="{name}.png" subset="{split_of(name).title()}" {size}>{shapes}</image>\n'
    write(root / "annotations.xml", f"<annotations><version>1.1</version>\n{images}</annotations>")


def cvat(root, labels, kind="polygon"):
    def element(category, box):
        (x, y), (width, height) = centre(box), sides(box)
        attributes = {
            "polygon": 'points="' + ";".join(f"{x},{y}" for x, y in corners(box)) + '"',
            "points": f'points="{x},{y}"',
            "box": f'xtl="{x - height / 2}" ytl="{y - width / 2}" xbr="{x + height / 2}" ybr="{y + width / 2}"',
            "mask": f'rle="0, {width * height}" left="{box[0]}" top="{box[1]}" width="{width}" height="{height}"',
        }
        return f'<{kind} label="{category}" {attributes[kind]} rotation="{90 * (kind == "box")}"/>'

    cvat_file(root, {name: "".join(element(*one) for one in objects) for name, objects in labels.items()})


def voc_text(objects, kind="bndbox", image="stale.jpg"):
    text = f"<annotation><filename>{image}</filename><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>\n"
    for category, box in objects:
        values = dict(zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
        if kind == "polygon":
            values = {f"{axis}{n + 1}": corners(box)[n, i] for n in range(4) for i, axis in enumerate("xy")}
        numbers = "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())
        part = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"
        text += f"<object><name>{category}</name>{part}<{kind}>{numbers}</{kind}></object>\n"
    return text + "</annotation>"


def voc_xml(root, labels, kind="bndbox"):
    for name, objects in labels.items():
        photo(root / f"JPEGImages/{name}.jpg")
        write(root / f"Annotations/{name}.xml", voc_text(objects, kind))
    write(root / "ImageSets/Main/trainval.txt", "\n".join(labels))
    write(root / "ImageSets/Main/val.txt", "\n".join(name for name in labels if split_of(name) == "val"))


def brush(mask):
    """Runs of equal bytes, with lengths of 3, 4, 8 or 16 bits."""
    bits, value = f"{4 * mask.size:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}", 0
    for length in runs(mask.ravel().repeat(4)):
        if length:
            code, width = next((code, width) for code, width in enumerate((3, 4, 8, 16)) if length <= 2**width)
            bits += f"1{code:02b}{length - 1:0{width}b}{value:08b}"
        value = 255 - value
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


def region(category, box, kind):
    (x, y), (width, height) = np.divide([box[:2], sides(box)], SIDES) * 100
    value = {
        "rectangle": {"x": x, "y": y, "width": width, "height": height, "rotation": 0},
        "polygon": {"points": (corners(box) / SIDES * 100).tolist()},
        "keypoint": {"x": x + width / 2, "y": y + height / 2, "width": 0.4},
        "brush": {"format": "rle", "rle": brush(filled(box))},
    }
    return value[kind] | {f"{kind}labels": [category]}


def submitted(values, **more):
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    return {"result": [{"from_name": "label", "value": value, **size} for value in values], **more}


def label_studio(root, labels, kind="polygon", is_minimal=False):
    tasks = []
    for number, (name, objects) in enumerate(labels.items()):
        photo(root / f"{split_of(name)}/{name}.png")
        data, values = {"image": f"/data/upload/3/0a1b2c3{number}-{name}.png"}, [region(*one, kind) for one in objects]
        regions = [value | {"original_width": WIDTH, "original_height": HEIGHT} for value in values]
        minimal = data | {"annotator": 1, "annotation_id": number + 1} | ({"label": regions} if regions else {})
        tasks.append(minimal if is_minimal else {"data": data, "annotations": [submitted(values, completed_by=1)]})
    write(root / "project-3.json", tasks)


def coco_file(path, images, annotations, categories=CATEGORIES):
    for name in images:
        photo(path.parent / f"{name}.png")
    listed = [one if isinstance(one, dict) else {"id": n + 1, "name": one} for n, one in enumerate(categories)]
    entries = [{"id": name, "file_name": f"{name}.png"} for name in images]
    write(path, {"images": entries, "annotations": annotations, "categories": listed})


def coco(root, labels, kind="polygon"):
    def annotation(name, category, box):
        outlines = {
            "polygon": [corners(box).ravel().tolist()],
            "flat": corners(box).ravel().tolist(),
            "pairs": corners(box).tolist(),
            "runs": {"size": [HEIGHT, WIDTH], "counts": runs(filled(box).ravel(order="F"))},
            "empty": [],
        }
        shape = {"bbox": [*box[:2], *sides(box)]} if kind in ("runs", "empty", "box") else {}
        shape |= {"segmentation": outlines[kind]} if kind != "box" else {}
        return {"image_id": name, "category_id": str(CATEGORIES.index(category) + 1), **shape}

    for split in ("train", "val"):
        names = [name for name in labels if split_of(name) == split]
        annotations = [annotation(name, *one) for name in names for one in labels[name]]
        coco_file(root / split / "_annotations.coco.json", names, annotations)
