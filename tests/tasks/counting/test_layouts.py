import shutil

import numpy as np
import pytest
import scipy.io

from raytrain_jobs import InputError
from tests.support import mutations, resolved, save_image, write

PIXELS = np.zeros((40, 60, 3), np.uint8)


def save_mat(path, points):
    path.parent.mkdir(parents=True, exist_ok=True)
    scipy.io.savemat(path, {"annPoints": np.array(points).reshape(-1, 2)})


def qnrf(root, labels):
    for name, points in labels.items():
        save_image(root / "Train" / f"{name}.jpg", PIXELS)
        save_mat(root / "Train" / f"{name}_ann.mat", points)


def nwpu(root, labels, as_json=False):
    for name, points in labels.items():
        save_image(root / f"images_part{int(name) % 2 + 1}" / f"{name}.jpg", PIXELS)
        if as_json:
            write(
                root / "jsons" / f"{name}.json", {"img_id": f"{name}.jpg", "human_num": len(points), "points": points}
            )
        else:
            save_mat(root / "mats" / f"{name}.mat", points)
    save_image(root / "images_part5/5000.jpg", PIXELS)
    write(root / "train.txt", "\ufeff" + "\r\n".join(f"{name} 1 2" for name in labels))
    write(root / "test.txt", "5000 1 1")


def nwpu_json(root, labels):
    nwpu(root, labels, as_json=True)


def jhu(root, labels):
    for name, points in labels.items():
        save_image(root / "train/images" / f"{name}.jpg", PIXELS)
        write(root / "train/gt" / f"{name}.txt", "\r\n".join(f"{x} {y} 5 6 1 0" for x, y in points))


def preprocessed(root, labels):
    for folder in ("images", "labels"):
        (root / "train" / folder).mkdir(parents=True)
    for name, points in labels.items():
        np.save(root / "train/images" / name, PIXELS.transpose(2, 0, 1))
        np.save(root / "train/labels" / name, np.array(points))


def cvat(root, labels):
    images = ""
    for name, points in labels.items():
        save_image(root / "images" / f"{name}.JPG", PIXELS)
        groups = [";".join(f"{x},{y}" for x, y in group) for group in (points[:2], points[2:]) if group]
        joints = '<skeleton label="pose"><points label="knee" points="1,1"/></skeleton>'
        shapes = "".join(f'<points label="head" points="{group}"/>' for group in groups)
        images += f'<image name="task/{name}.JPG" width="60" height="40">{shapes}{joints}</image>'
    write(root / "annotations.xml", f'<?xml version="1.0" encoding="utf-8"?><annotations>{images}</annotations>')


def labelme(root, labels):
    for name, points in labels.items():
        save_image(root / "photos" / f"{name}.png", PIXELS)
        shapes = [{"label": "head", "shape_type": "point", "points": [point]} for point in points]
        shapes.append({"label": "door", "shape_type": "rectangle", "points": [[1, 1], [2, 2]]})
        write(
            root / "labels" / f"{name}.json",
            {"shapes": shapes, "imagePath": f"..\\photos\\{name}.png", "imageHeight": 40, "imageWidth": 60},
        )


def coco(root, labels):
    content = {"images": [], "annotations": [], "categories": [{"id": 3, "name": "head"}]}
    for name, points in labels.items():
        save_image(root / "train" / f"{name}.png", PIXELS)
        content["images"].append({"id": name, "file_name": f"{name}.png"})
        for number, (x, y) in enumerate(points):
            shape = (
                {"keypoints": [0, 0, 0, x, y, 2], "bbox": [0, 0, 1, 1]}
                if number % 2
                else {"bbox": [x - 2, y - 1, 4, 2]}
            )
            content["annotations"].append({"image_id": name, "category_id": 3, **shape})
    write(root / "train" / "_annotations.coco.json", content)


def csv(root, labels):
    for name in labels:
        save_image(root / f"{name}.png", PIXELS)
    rows = (
        f"{name}.png;{x};{y}".replace(".5", ",5") for name, points in labels.items() for x, y in points or [("", "")]
    )
    write(root / "heads.csv", "Image;X;Y\n" + "\n".join(rows))


WRITERS = [qnrf, nwpu, nwpu_json, jhu, preprocessed, cvat, labelme, coco, csv]


def random_labels(seed):
    random = np.random.RandomState(seed)
    return {
        f"{number:04d}": (random.randint(4, 80, (count, 2)) / 2).tolist()
        for number, count in enumerate([0, 1, 2, 7, 3])
    }


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("write_layout", WRITERS)
def test_each_layout_is_recognised_and_gives_its_points_back(tmp_path, write_layout, seed):
    write_layout(tmp_path / "in a folder", labels := random_labels(seed))
    task = resolved("counting", tmp_path)
    samples = task.data.scoring_samples("all")
    assert task.data.layout.format == write_layout.__name__.removesuffix("_json")
    assert [samples.load(index)["points"].tolist() for index in range(5)] == list(labels.values())
    assert samples.load(0)["image"].shape == (3, 40, 60)


@pytest.mark.parametrize("write_layout", WRITERS[2:])
def test_a_damaged_label_file_is_read_or_refused(tmp_path, write_layout):
    write_layout(tmp_path, random_labels(0))
    files = [
        path
        for path in tmp_path.rglob("*.*")
        if path.suffix.lower() not in (".png", ".jpg") and "images" not in path.parts
    ]
    file, refused = max(files, key=lambda path: path.stat().st_size), 0
    for content in mutations(file.read_bytes(), 60):
        file.write_bytes(content)
        try:
            resolved("counting", tmp_path)
        except InputError:
            refused += 1
    assert refused > 5


def test_a_real_cvat_export(shared, tmp_path):
    shutil.copy(shared / "data/formats/cvat/train.xml", tmp_path)
    for name, side in (("img0", 8), ("img1", 10)):
        save_image(tmp_path / f"{name}.jpg", np.zeros((side, side), np.uint8))
    write(tmp_path / "val.xml", '<annotations><image name="img1.jpg"/></annotations>')
    assert [record.points.tolist() for record in resolved("counting", tmp_path).data.records("train")] == [
        [],
        [[1, 2], [3, 4], [5, 6]],
    ]


def test_categories_choose_what_counts_in_real_coco(shared):
    root = shared / "data/formats/coco_polygons"
    assert sum(len(record.points) for record in resolved("counting", root).data.records("all")) == 470
    assert (
        sum(len(record.points) for record in resolved("counting", root, categories=["person"]).data.records("all"))
        == 99
    )
    with pytest.raises(InputError, match=r"data\.categories has 'people', and the labels have person \(99\)"):
        resolved("counting", root, categories=["people"])


def test_an_image_that_was_resized_after_labelling_is_named(tmp_path):
    labelme(tmp_path, random_labels(0))
    save_image(tmp_path / "photos/0003.png", PIXELS.repeat(2, 0).repeat(2, 1))
    with pytest.raises(
        InputError, match=r"0003\.png has the height and width \(80, 120\), but was labelled at \(40, 60\)"
    ):
        resolved("counting", tmp_path)


def test_labelme_in_a_folder_of_nwpus_name_with_repeated_file_names(tmp_path, caplog):
    for number in (1, 2):
        save_image(tmp_path / f"images/s{number}/0.jpg", PIXELS)
        shapes = [{"shape_type": "point", "points": [[5, number]]}, {"shape_type": "rectangle", "points": []}]
        write(tmp_path / f"jsons/{number}.json", {"shapes": shapes, "imagePath": f"../images/s{number}/0.jpg"})
    records = resolved("counting", tmp_path).data.records("all")
    assert {record.name: record.points.tolist() for record in records} == {
        "images/s1/0.jpg": [[5, 1]],
        "images/s2/0.jpg": [[5, 2]],
    }
    assert "Only points count" in caplog.text


def test_a_missing_validation_image_is_not_taken_from_train(tmp_path):
    save_image(tmp_path / "train/1.jpg", PIXELS)
    for split in ("train", "val"):
        write(tmp_path / f"{split}_points.csv", "image,x,y\n1.jpg,5,5")
    with pytest.raises(InputError, match=r"names '1\.jpg' for val, but the only such image is"):
        resolved("counting", tmp_path)
