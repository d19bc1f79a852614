import io
import json
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO

from raytrain_jobs import InputError
from raytrain_jobs.tasks.segmentation.class_tables import read_colour_table
from raytrain_jobs.tasks.segmentation.drawing import decode_runs
from tests.support import mutations, resolved, save_image, write

BLANK = np.zeros((2, 4, 3), np.uint8)
COLOURS = {(0, 0, 0): "Void", (255, 0, 0): "red car", (0, 128, 7): "tree 2"}


def masks(task, split="train"):
    samples = task.data.scoring_samples(split)
    return {name: samples.load(index)["mask"].numpy() for index, name in enumerate(samples.names)}


def pairs(root, values, dtype=np.uint8, suffix=".png", **options):
    values = np.array(values, dtype)
    for name in ("train/a", "train/b", "val/c"):
        save_image(root / "images" / f"{name}.png", np.zeros((*values.shape[:2], 3), np.uint8))
        save_image(root / "masks" / f"{name}{suffix}", values, **options)
    return root


@pytest.mark.parametrize(
    ("values", "dtype", "data", "classes", "said"),
    [
        ([0, 255, 255, 0], np.uint8, {}, [0, 1, 1, 0], "255 is the foreground"),
        ([0, 255, 255, 0], np.uint8, {"classes": ["sea", "ship"]}, [0, 1, 1, 0], "255 is the foreground"),
        ([0, 1, 255, 0], np.uint8, {}, [0, 1, -1, 0], "255 lies beyond the classes"),
        ([0, 128, 255, 0], np.uint8, {}, [0, 1, 2, 0], "0, 128, 255 are the classes"),
        ([0, 38, 75, 255], np.uint8, {"ignore": 255}, [0, 1, 2, -1], "0, 38, 75 are the classes"),
        ([0, 38, 75, 255], np.uint8, {"ignore": None}, [0, 1, 2, 3], "0, 38, 75, 255 are the classes"),
        ([0, 1000, 40000, 0], np.uint16, {"ignore": None}, [0, 1, 2, 0], "0, 1000, 40000 are the classes"),
        ([0, 65535, 0, 0], np.uint16, {}, [0, 1, 0, 0], "0, 65535 are the classes"),
        ([0, 1, 2, 65535], np.uint16, {}, [0, 1, 2, -1], "65535 lies beyond the classes"),
        ([0, 255, 300, 1], np.uint16, {"classes": 301}, [0, 255, 300, 1], ""),
        ([7, 3, 7, 3], np.uint8, {"mask_values": [7, 3]}, [0, 1, 0, 1], ""),
    ],
)
def test_what_mask_values_mean_is_decided_from_evidence(tmp_path, caplog, values, dtype, data, classes, said):
    caplog.set_level("INFO")
    assert masks(resolved("segmentation", pairs(tmp_path, [values], dtype), **data))["a"].tolist() == [classes]
    assert said in caplog.text


def test_ambiguous_values_name_the_key_to_set(tmp_path):
    with pytest.raises(InputError, match=r"If 255 is a class, set data\.ignore=none"):
        resolved("segmentation", pairs(tmp_path / "gaps", [[0, 38, 75, 255]]))
    with pytest.raises(InputError, match=r"If 255 is the foreground, set data\.mask_values=binary"):
        resolved("segmentation", pairs(tmp_path / "stray", [[0] * 200 + [255] * 200 + [1]]))


def test_a_black_and_white_jpeg_is_thresholded(tmp_path):
    disc = (np.hypot(*np.mgrid[-48:48, -48:48]) < 30).astype(np.uint8)
    task = resolved("segmentation", pairs(tmp_path, 255 * disc, suffix=".JPG", quality=85))
    assert len(np.unique(Image.open(tmp_path / "masks/train/a.JPG"))) > 10
    assert (masks(task)["a"] == disc).all()


@pytest.mark.parametrize(
    "text",
    [
        "0 0 0\tVoid\n255 0 0\t\tred car\n0 128 7 tree 2",
        "\ufeffName,R,G,B\r\nVoid, 0, 0, 0\r\n\r\nred car,255,0,0\r\ntree 2,0,128,7\r\n,,,\r\n",
        'Street classes 2024;;;\nname;r;g;b\n"Void";"0";"0";"0"\nred car;255,0;0,0;0,0\ntree 2;0;128;7\n',
        "# label:color_rgb:parts:actions\nVoid:0,0,0::\nred car:255,0,0::\ntree 2:0,128,7::\n",
    ],
)
def test_colour_tables_as_people_save_them(tmp_path, text):
    assert read_colour_table(write(tmp_path / "table", text)) == COLOURS


def test_any_colour_table_is_read_back_and_a_damaged_one_is_read_or_refused(tmp_path):
    random, refused = np.random.RandomState(0), 0
    for _ in range(30):
        table = {
            tuple(random.randint(256, size=3).tolist()): "".join(random.choice(list("aé_-(x"), 5)) for _ in range(6)
        }
        form = random.choice(
            ["{0} {1} {2} {name}\n", "{name},{0},{1},{2}\r\n", "{name}:{0},{1},{2}::\n", "{name};{0};{1};{2}\n"]
        )
        text = "".join(form.format(*colour, name=name) for colour, name in table.items())
        assert read_colour_table(write(tmp_path / "table", text)) == table
        for content in mutations(text.encode(), 5):
            try:
                read_colour_table(write(tmp_path / "table", content))
            except InputError:
                refused += 1
    assert refused > 10


def test_colour_masks_and_unknown_colours(tmp_path):
    pairs(tmp_path, [[*COLOURS, (9, 9, 9)]])
    write(tmp_path / "label_colors.txt", "".join(f"{r} {g} {b} {name}\n" for (r, g, b), name in COLOURS.items()))
    with pytest.raises(InputError, match=r"a.png has colours that label_colors.txt lacks: \(9, 9, 9\)"):
        resolved("segmentation", tmp_path)
    task = resolved("segmentation", tmp_path, unknown_colors="ignore")
    assert (task.job.data.classes, masks(task)["a"].tolist()) == (["red car", "tree 2"], [[-1, 0, 1, -1]])
    swapped = resolved("segmentation", tmp_path, unknown_colors="ignore", classes=["tree 2", "red car"])
    assert masks(swapped)["a"].tolist() == [[-1, 1, 0, -1]]


def test_real_colour_masks_agree_with_the_segnet_edition(shared):
    task = resolved("segmentation", shared / "data/formats/camvid_colour")
    ours = masks(task, "all")["0016E5_07959"][::2, ::2] == task.job.data.classes.index("Sky")
    theirs = np.array(Image.open(shared / "data/camvid/CamVid/valannot/0016E5_07959.png")) == 0
    assert (ours & theirs).sum() / (ours | theirs).sum() > 0.9


def test_real_ade20k_is_shifted_by_one(shared):
    root = shared / "data/formats/ade20k"
    task = resolved("segmentation", root)
    stored = np.array(Image.open(root / "sampleData/annotations/ADE_val_00000001.png")).astype(int)
    assert (masks(task, "all")["ADE_val_00000001"] == stored - 1).all()
    assert (len(task.job.data.classes), task.job.data.classes[2]) == (150, "sky")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "file",
    [
        "coco_polygons/tiny_coco/annotations/instances_train2017.json",
        "coco_rle/sample_data/panoptic_coco_detection_format.json",
    ],
)
def test_real_coco_agrees_with_pycocotools(shared, file):
    task, coco = (
        resolved("segmentation", shared / "data/formats" / file.split("/")[0]),
        COCO(shared / "data/formats" / file),
    )
    ours = {name.rpartition("/")[2]: mask for name, mask in masks(task, "all").items()}
    assert len(ours) == len(coco.imgs)
    for number, image in coco.imgs.items():
        shapes = [(coco.annToMask(a), coco.cats[a["category_id"]]["name"]) for a in coco.imgToAnns[number]]
        expected = np.zeros((image["height"], image["width"]), int)
        for shape, name in sorted(shapes, key=lambda shape: -int(shape[0].sum())):
            expected[shape > 0] = task.job.data.classes.index(name)
        assert (ours[image["file_name"]] == expected).all()


def test_string_coded_runs_decode_as_pycocotools_encodes_them():
    random = np.random.RandomState(0)
    for _ in range(100):
        runs = [random.randint(2), *random.randint(1, 10 ** random.randint(1, 5), random.randint(1, 12)).tolist()]
        mask = np.repeat(np.arange(len(runs)) % 2, runs).astype(np.uint8)[:, None]
        assert decode_runs(coco_masks.encode(np.asfortranarray(mask))["counts"]) == runs


def test_a_damaged_coco_file_is_read_or_refused(tmp_path):
    for name in "ab":
        save_image(tmp_path / f"{name}.png", BLANK)
    shapes = [[[0, 0, 2, 0, 2, 2, 0, 2]], {"size": [2, 4], "counts": [2, 3, 3]}, {"size": [2, 4], "counts": "233"}]
    content = {
        "images": [{"id": n, "file_name": f"{name}.png", "height": 2, "width": 4} for n, name in enumerate("ab")],
        "annotations": [
            {"id": n, "image_id": n % 2, "category_id": 9, "segmentation": s} for n, s in enumerate(shapes)
        ],
        "categories": [{"id": 9, "name": "thing"}],
    }
    write(tmp_path / "labels.json", content)
    assert masks(resolved("segmentation", tmp_path), "all")["b.png"].tolist() == [[0, 1, 1, 0], [0, 1, 0, 0]]
    refused = 0
    for damaged in mutations(json.dumps(content).encode(), 200):
        write(tmp_path / "labels.json", damaged)
        try:
            resolved("segmentation", tmp_path)
        except InputError:
            refused += 1
    assert 100 < refused < 200


@pytest.mark.parametrize(("kind", "values"), [("labelIds", [7, 33, 0, 26]), ("labelTrainIds", [0, 18, 255, 13])])
def test_cityscapes(tmp_path, kind, values):
    for split in ("train", "val", "test"):
        save_image(tmp_path / f"leftImg8bit/{split}/ulm/ulm_1_leftImg8bit.png", BLANK)
        save_image(tmp_path / f"gtFine/{split}/ulm/ulm_1_gtFine_{kind}.png", np.array([values] * 2, np.uint8))
        save_image(tmp_path / f"gtFine/{split}/ulm/ulm_1_gtFine_instanceIds.png", np.full((2, 4), 26001, np.uint16))
    task = resolved("segmentation", tmp_path)
    assert [task.job.data.classes[index] if index >= 0 else None for index in masks(task)["ulm/ulm_1"][0]] == [
        "road",
        "bicycle",
        None,
        "car",
    ]


def test_vocs_augmented_masks_leave_out_the_validation_images(tmp_path):
    for name in ("plain", "extra", "held", "unlabelled"):
        save_image(tmp_path / f"JPEGImages/{name}.jpg", BLANK)
    for folder, names, value in (
        ("SegmentationClass", ("plain", "held"), 1),
        ("SegmentationClassAug", ("plain", "extra", "held"), 2),
    ):
        for name in names:
            save_image(tmp_path / folder / f"{name}.png", np.full((2, 4), value, np.uint8))
    write(tmp_path / "ImageSets/Segmentation/train.txt", "plain")
    write(tmp_path / "ImageSets/Segmentation/Validation.txt", "held")
    assert {name: mask[0, 0] for name, mask in masks(resolved("segmentation", tmp_path)).items()} == {
        "extra": 2,
        "plain": 1,
    }


def test_parquet_as_hugging_face_stores_it(tmp_path):
    def cell(pixels):
        Image.fromarray(np.array(pixels, np.uint8)).save(content := io.BytesIO(), "PNG")
        return {"bytes": content.getvalue(), "path": None}

    (tmp_path / "data").mkdir()
    for split, count in (("train", 40), ("validation", 2)):
        rows = [{"id": n, "pixel_values": cell(BLANK + n), "label": cell([[n % 3] * 4] * 2)} for n in range(count)]
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"data/{split}-00000-of-00001.parquet", row_group_size=7)
    write(tmp_path / "id2label.json", {"1": "b", "0": "a", "2": "c"})
    task = resolved("segmentation", tmp_path)
    sample = task.data.scoring_samples("train").load(38)
    assert (int(sample["image"].max()), int(sample["mask"].max()), task.job.data.classes) == (38, 2, ["a", "b", "c"])
    assert len(masks(task, "val")) == 2


def test_folders_as_people_really_have_them(tmp_path):
    labels = np.array([[0, 1, 2, 2], [1, 1, 0, 0]], np.uint8)
    root = tmp_path / "my dätä" / "export 3"
    upright, sideways = Image.Exif(), Image.Exif()
    sideways[0x0112] = 6
    for name, mode, suffix, exif in (
        ("é 1", "L", "PNG", upright),
        ("b", "CMYK", "JPG", sideways),
        ("c", "RGBA", "tiff", upright),
        ("d", "I;16", "png", upright),
    ):
        size = (2, 4) if exif else (4, 2)
        save_image(root / "Images" / f"{unicodedata.normalize('NFD', name)}.{suffix}", Image.new(mode, size), exif=exif)
        save_image(root / "Ground Truth" / f"{name}_mask.png", labels)
    for clutter in (
        "Images/._b.JPG",
        "Images/Thumbs.db",
        "Images/.thumbnails/b.jpg",
        "Images/thumbs/b.jpg",
        "../__MACOSX/a.png",
        "Ground Truth/.DS_Store",
    ):
        write(root / clutter, "not a picture")
    found = masks(resolved("segmentation", root.parent), "all")
    assert {name: mask.tolist() for name, mask in found.items()} == dict.fromkeys(
        ["b", "c", "d", "é 1"], labels.tolist()
    )


@pytest.mark.parametrize("group_by", ["prefix", "folder", r"^(\w+)/"])
def test_a_videos_frames_stay_on_one_side(tmp_path, group_by, caplog):
    for video in range(5):
        for frame in range(10):
            save_image(tmp_path / f"images/v{video}/clip_{frame}.png", BLANK)
            save_image(tmp_path / f"masks/v{video}/clip_{frame}.png", np.eye(2, 4, dtype=np.uint8))

    def sides(**data):
        task = resolved("segmentation", tmp_path, val_fraction=0.3, **data)
        return [{name[:2] for name in task.data.scoring_samples(split).names} for split in ("train", "val")]

    caplog.set_level("INFO")
    assert set.intersection(*sides())
    assert "look like frames of videos" in caplog.text
    train, val = sides(group_by=group_by)
    assert (len(train) + len(val), train & val) == (5, set())


def test_many_evenly_spaced_greys_are_classes(tmp_path):
    task = resolved("segmentation", pairs(tmp_path, [[0] * 100 + [round(25.5 * n) for n in range(11)]]))
    assert masks(task)["a"][0, 100:].tolist() == list(range(11))


@pytest.mark.parametrize(
    ("table", "values"),
    [
        ("name,r,g,b\nroad,255,255,255\nground,0,0,0", [255, 0]),
        ("id;class;B;G;R;note\n7;road;3;2;1;wet\n8;ground;0;0;0;", [(1, 2, 3), (0, 0, 0)]),
        ("1 2 3 road\n0 0 0 ground", [0, 1]),
    ],
)
def test_a_table_gives_the_classes_of_grey_colour_and_index_masks(tmp_path, table, values):
    write(pairs(tmp_path, [values]) / "class_dict.csv", table)
    task = resolved("segmentation", tmp_path)
    assert (task.job.data.classes, masks(task)["a"].tolist()) == (["road", "ground"], [[0, 1]])


def test_a_renumbered_palette_is_a_fault(tmp_path):
    pairs(tmp_path, [[0, 1]])
    for name, colours in (("train/a", b"\0\0\0abc"), ("train/b", b"abc\0\0\0"), ("val/c", b"\0\0\0abc")):
        (mask := Image.frombytes("P", (2, 1), b"\0\1")).putpalette(colours)
        save_image(tmp_path / f"masks/{name}.png", mask)
    with pytest.raises(InputError, match=r"b\.png has the colour #616263 at palette index 0, and other masks at 1"):
        resolved("segmentation", tmp_path)


def test_test_folders_beside_the_plain_ones_are_not_trained_on(tmp_path):
    for prefix, names in (("", "abc"), ("test_", "d")):
        for name in names:
            save_image(tmp_path / f"{prefix}images/{name}.png", BLANK)
            save_image(tmp_path / f"{prefix}masks/{name}.png", np.eye(2, 4, dtype=np.uint8))
    splits = resolved("segmentation", tmp_path).data.layout.splits
    assert {split: [record.name for record in records] for split, records in splits.items()} == {
        "train": list("abc"),
        "test": ["d"],
    }


def test_coco_classes_go_by_name_and_each_image_is_listed_once(tmp_path, caplog):
    for name in "abc":
        save_image(tmp_path / f"{name}.png", BLANK)
    images = [{"id": number, "file_name": f"{name}.png"} for number, name in enumerate("ab")]
    shapes = [
        {"image_id": n, "category_id": c, "segmentation": {"size": [2, 4], "counts": [2 * c, 2, 6 - 2 * c]}}
        for n in (0, 1)
        for c in (1, 2)
    ]
    content = {
        "images": images,
        "annotations": shapes,
        "categories": [{"id": 1, "name": "bird"}, {"id": 2, "name": "cat"}],
    }
    write(tmp_path / "labels.json", content)
    task = resolved("segmentation", tmp_path, classes=["background", "cat", "dog", "bird"])
    assert masks(task, "all")["a.png"][0].tolist() == [0, 3, 1, 0]
    assert "for want of labels: c.png" in caplog.text
    with pytest.raises(InputError, match=r"has the class bird, which data\.classes lacks"):
        resolved("segmentation", tmp_path, classes=["background", "dog", "cat"])
    write(tmp_path / "labels.json", content | {"images": [*images, {"id": 9, "file_name": "a.png"}]})
    with pytest.raises(InputError, match=r"a\.png is labelled twice"):
        resolved("segmentation", tmp_path)


def test_a_spreadsheet_error_in_a_colour_table_is_no_comment(tmp_path):
    with pytest.raises(InputError, match="line 2, is not a name and a colour"):
        read_colour_table(write(tmp_path / "table", "name,r,g,b\nsky,#REF!,0,0\na,1,1,1\nb,2,2,2"))
