"""What is particular to each format of shapes, and what is said about it."""

import base64
import json
import re

import numpy as np
import pytest

from raytrain_jobs import InputError
from raytrain_jobs.data.listing import files_below
from tests import shape_files as tools
from tests.shape_files import HEIGHT, WIDTH, filled, photo, region, submitted
from tests.support import mutations, resolved, write

BOX, OTHER = [5, 5, 25, 20], [30, 10, 50, 30]
SET = {"00": [("bolt", BOX), ("nut", OTHER)], "01": [("bolt", BOX)], "02": [("nut", BOX)]}
Y, X = np.mgrid[:HEIGHT, :WIDTH] + 0.5


@pytest.fixture(autouse=True)
def hear_assumptions(caplog):
    caplog.set_level("INFO", "raytrain_jobs")


def masks(root, **keys):
    data = resolved("segmentation", root, **keys).data
    return data.job.data.classes, [data.load_record(record)["mask"].numpy() for record in data.records("all")]


def counts(root, **keys):
    return {one.image.stem: len(one.points) for one in resolved("counting", root, **keys).data.records("all")}


def turned(x, y, degrees):
    """Each pixel's place in the axes of a shape that is turned clockwise about (x, y)."""
    place = (X - x + 1j * (Y - y)) * np.exp(-1j * np.radians(degrees))
    return place.real, place.imag


def in_ellipse(x, y, across, down, degrees):
    u, v = turned(x, y, degrees)
    return (u / across) ** 2 + (v / down) ** 2 < 1


def in_box(x, y, left, top, right, bottom, degrees):
    u, v = turned(x, y, degrees)
    return (left < u) & (u < right) & (top < v) & (v < bottom)


def one_image(format, root, shape):
    photo(root / "a.png")
    if format == "cvat":
        write(root / "a.xml", f'<annotations><image name="a.png">{shape}</image></annotations>')
    elif format == "voc_xml":
        write(root / "a.xml", f"<annotation><object><name>a</name>{shape}</object></annotation>")
    elif format == "labelme":
        write(root / "a.json", {"shapes": [{"label": "a", **shape}]})
    else:
        write(root / "a.json", [{"data": {"image": "a.png"}, "annotations": [submitted([shape])]}])


_TILTED = in_box(30, 20, -15, -5, 15, 5, 30)
_PATCH = np.zeros((HEIGHT, WIDTH), bool)
_PATCH[4, 7:9] = _PATCH[5, 6] = True


@pytest.mark.parametrize(
    ("format", "shape", "expected"),
    [
        ("cvat", '<box label="a" xtl="15" ytl="15" xbr="45" ybr="25" rotation="30"/>', _TILTED),
        ("cvat", '<ellipse label="a" cx="30" cy="20" rx="20" ry="8" rotation="30"/>', in_ellipse(30, 20, 20, 8, 30)),
        ("cvat", '<mask label="a" rle="1, 3, 2" left="6" top="4" width="3" height="2"/>', _PATCH),
        ("voc_xml", "<robndbox><cx>30</cx><cy>20</cy><w>30</w><h>10</h><angle>0.5236</angle></robndbox>", _TILTED),
        ("labelme", {"shape_type": "circle", "points": [[30, 20], [36, 28]]}, in_ellipse(30, 20, 10, 10, 0)),
        (
            "labelme",
            {"shape_type": "mask", "points": [[6, 4], [8, 5]], "mask": tools.png_text(_PATCH[4:6, 6:9])},
            _PATCH,
        ),
        ("labelme", {"shape_type": "line", "points": [[0, 19], [59, 19]]}, filled([0, 15, 60, 25])),
        ("ls", {"x": 25, "y": 25, "width": 50, "height": 25, "rotation": 30}, in_box(15, 10, 0, 0, 30, 10, 30)),
        ("ls", {"x": 50, "y": 50, "radiusX": 30, "radiusY": 20, "rotation": 30}, in_ellipse(30, 20, 18, 8, 30)),
        ("ls", {"rle": tools.brush(_PATCH)}, _PATCH),
    ],
)
def test_round_turned_and_painted_shapes(tmp_path, format, shape, expected):
    one_image(format, tmp_path, shape)
    assert (masks(tmp_path)[1][0] != expected).sum() <= 0.04 * expected.sum()
    rows, columns = np.nonzero(expected)
    middle = [(columns.min() + columns.max() + 1) / 2, (rows.min() + rows.max() + 1) / 2]
    assert resolved("counting", tmp_path).data.records("all")[0].points.tolist() == [pytest.approx(middle, abs=1.01)]


def test_layers_void_and_shapes_without_an_area(tmp_path, caplog):
    def box(label, corners, layer):
        return '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}" z_order="{}"/>'.format(label, *corners, layer)

    shapes = box("bolt", BOX, 1) + box("nut", [0, 0, 10, 10], 0) + box("__ignore__", OTHER, 0)
    tools.cvat_file(tmp_path, {"a": shapes + '<polyline label="wire" points="1,1;9,9"/>'})
    names, (mask,) = masks(tmp_path)
    assert names == ["background", "bolt", "nut"]
    assert (mask == np.where(filled(BOX), 1, 2 * filled([0, 0, 10, 10]) - filled(OTHER))).all()
    assert "cover no area, are wire (1): annotations.xml" in caplog.text


def test_categories_choose_and_order_the_classes(tmp_path, caplog):
    tools.voc_xml(tmp_path, SET)
    names, found = masks(tmp_path, categories=["nut"])
    assert (names, (found[0] == filled(OTHER)).all()) == (["background", "nut"], True)
    assert "data.categories lacks are not drawn: bolt (2)" in caplog.text
    assert (masks(tmp_path, categories=["nut", "bolt"])[1][0] == filled(OTHER) + 2 * filled(BOX)).all()
    with pytest.raises(InputError, match=r"has 'screw', and the labels have \w+ \(2\)"):
        masks(tmp_path, categories=["screw"])


def test_points_alone_make_no_masks(tmp_path):
    tools.labelme(tmp_path, SET, "point")
    with pytest.raises(InputError, match=r"only points or lines .* use the counting task"):
        masks(tmp_path)


def outlined(category, box, **more):
    return {"image_id": "a", "category_id": category, "segmentation": [tools.corners(box).ravel().tolist()], **more}


@pytest.mark.parametrize(
    ("first", "annotations"),
    [({"name": "parts"}, []), ({"name": "Background"}, [outlined(0, [0, 0, WIDTH, HEIGHT])])],
)
def test_a_parent_category_or_a_second_background_is_no_class(tmp_path, first, annotations):
    listed = [{"id": 0, **first}, {"id": 1, "name": "bolt", "supercategory": "parts"}, {"id": 2, "name": "nut"}]
    tools.coco_file(tmp_path / "a.json", ["a"], [*annotations, outlined(1, BOX), outlined(2, OTHER)], listed)
    names, (mask,) = masks(tmp_path)
    assert (names, (mask == filled(BOX) + 2 * filled(OTHER)).all()) == (["background", "bolt", "nut"], True)
    assert masks(tmp_path, reading=1)[0] == ["background", first["name"], "bolt", "nut"]


def test_a_polygon_of_two_corners_is_filled_as_its_box(tmp_path, caplog):
    short = outlined(2, OTHER, bbox=[30, 10, 20, 20]) | {"segmentation": [OTHER]}
    tools.coco_file(tmp_path / "a.json", ["a"], [outlined(1, BOX), short])
    assert (masks(tmp_path)[1][0] == filled(BOX) + 2 * filled(OTHER)).all()
    assert "Filled as boxes, for want of an outline of three points, are nut (1)" in caplog.text
    assert (masks(tmp_path, reading=1)[1][0] == filled(BOX)).all()


def test_keypoints_are_objects_where_their_number_varies(tmp_path, caplog):
    def save(*numbers):
        annotations = [{"image_id": "a", "category_id": 1, "keypoints": [5, n, 2] * n} for n in numbers]
        tools.coco_file(tmp_path / "a.json", ["a"], annotations)

    save(3, 4)
    assert (counts(tmp_path), counts(tmp_path, reading=1)) == ({"a": 7}, {"a": 2})
    assert resolved("counting", tmp_path).data.layout.choices == {"data.counted": "keypoints"}
    save(3, 3)
    assert (counts(tmp_path), counts(tmp_path, counted="keypoints")) == ({"a": 2}, {"a": 6})
    assert "with data.counted=keypoints, all 6 keypoints count" in caplog.text


def test_boxes_beside_points_count_only_when_asked_for(tmp_path, caplog):
    shapes = '<points label="head" points="1,1;2,2"/><box label="car" xtl="1" ytl="1" xbr="9" ybr="9"/>'
    tools.cvat_file(tmp_path, {"a": shapes})
    keys = ({}, {"counted": "objects"}, {"counted": "centres"}, {"categories": ["car"]})
    assert [counts(tmp_path, **one)["a"] for one in keys] == [2, 3, 1, 1]
    assert "leaves out the shapes of car (1); data.counted=objects" in caplog.text


def test_label_studio_takes_one_annotation_of_each_image(tmp_path, caplog):
    def by(who, count, day, **more):
        points = [region("nut", [n, n, 9, 9], "keypoint") for n in range(count)]
        return submitted(points, completed_by=who, updated_at=f"2026-01-0{day}", **more)

    twice = by(1, 2, 1)
    twice["result"] += [one | {"from_name": "kind"} for one in twice["result"]]
    tasks = {
        "/data/upload/1/0a1b2c3d-my_photo_1.jpg": [by(1, 2, 2), by(2, 3, 1), by(3, 4, 3, was_cancelled=True)],
        "/data/local-files/?d=all/b%20c.png": [by(1, 1, 2), by(2, 5, 1, ground_truth=True)],
        "s3://bucket/d.png?signature=1": [twice],
        "e.png": [],
    }
    for name in ("my photo (1).jpg", "b c.png", "d.png", "e.png"):
        photo(tmp_path / name)
    write(tmp_path / "export.json", [{"data": {"img": name}, "annotations": of} for name, of in tasks.items()])
    assert counts(tmp_path) == {"my photo (1)": 2, "b c": 5, "d": 2}
    assert "2 images have several annotations" in caplog.text
    assert "for want of a submitted annotation (predictions, drafts and skipped tasks are none): e.png" in caplog.text
    assert counts(tmp_path, annotator=2) == {"my photo (1)": 3, "b c": 5}


def test_labelme_files_that_hold_their_images(tmp_path):
    tools.labelme(tmp_path, SET)
    for image in list(tmp_path.rglob("*.png")):
        content = json.loads(image.with_suffix(".json").read_text())
        write(image.with_suffix(".json"), content | {"imageData": base64.b64encode(image.read_bytes()).decode()})
        image.unlink()
    assert (masks(tmp_path)[1][0] == filled(BOX) + 2 * filled(OTHER)).all()


@pytest.mark.parametrize(
    ("line", "sentence"),
    [
        ("3 0.5 0.5 0.1 0.1", r"00\.txt, line 2, has the class 3, which .*data\.yaml does not name"),
        ("0 30 20 10 10", "line 2, is not a YOLO label .its numbers are not between 0 and 1"),
        ("0 0.5 0.5 0.1", "line 2, is not a YOLO label .it has 4 numbers"),
    ],
)
def test_a_bad_yolo_line_is_named(tmp_path, line, sentence):
    tools.yolo_roboflow(tmp_path, SET)
    write(tmp_path / "train/labels/00.txt", f"0 0.5 0.5 0.1 0.1\n{line}")
    with pytest.raises(InputError, match=sentence):
        counts(tmp_path)


def test_yolo_says_what_it_makes_of_missing_files_and_shared_splits(tmp_path, caplog):
    tools.yolo_roboflow(tmp_path / "train_data", SET)
    photo(tmp_path / "train_data/train/images/bare.png")
    write(tmp_path / "train_data/data.yaml", "train: C:\\ds\\train\\images\nval: train/images\nnames: [a, b]")
    write(tmp_path / "results.csv", "epoch,loss\n1,0.5")
    write(tmp_path / "settings.json", "// no JSON")
    assert counts(tmp_path) == {"00": 2, "02": 1, "bare": 0}
    for text in ("can leave them out): bare.png", "val the same images as train", "of data.yaml has them: 01.png"):
        assert text in caplog.text
    assert counts(tmp_path, images="**/0*.png") == {"00": 2, "02": 1}


def test_one_glob_chooses_among_observers_or_copies(tmp_path):
    for name, objects in SET.items():
        photo(tmp_path / f"photos/{name}.jpg")
        write(tmp_path / f"first/{name}.xml", tools.voc_text(objects, image=f"{name}.jpg"))
        write(tmp_path / f"second/{name}.xml", tools.voc_text(objects[:1], image=f"{name}.jpg"))
    with pytest.raises(InputError, match=r"labelled twice, in .*first.* and .*second.*data\.labels"):
        counts(tmp_path)
    assert (counts(tmp_path, labels="first/*")["00"], counts(tmp_path, labels="second")["00"]) == (2, 1)
    for name in SET:
        photo(tmp_path / f"drawn/{name}.jpg")
    with pytest.raises(InputError, match=r"fits several files, such as drawn/00\.jpg and photos/00\.jpg.*data\.images"):
        counts(tmp_path, labels="first")
    assert counts(tmp_path, labels="first", images="photos/0[02].jpg") == {"00": 2, "02": 1}


@pytest.mark.parametrize("task", ["counting", "segmentation"])
@pytest.mark.parametrize(
    ("writer", "file", "old", "new"),
    [
        (tools.yolo_roboflow, "train/labels/00.txt", "1 0.", "1 x."),
        (tools.voc_xml, "Annotations/00.xml", "<xmin>30", "<xmin>x"),
        (tools.cvat, "annotations.xml", "30,10;", "30,x;"),
        (tools.labelme, "train/00.json", "[30, 10]", "[30]"),
        (tools.label_studio, "project-3.json", "[50.0, 25.0]", "[50.0]"),
        (tools.coco, "train/_annotations.coco.json", '"category_id": "2"', '"category_id": "9"'),
    ],
)
def test_one_bad_shape_spoils_its_whole_sample_and_no_other(tmp_path, task, writer, file, old, new):
    writer(tmp_path, {"00": SET["00"]} | {f"{number:02d}": SET["01"] for number in range(1, 10)})
    write(tmp_path / file, (tmp_path / file).read_text().replace(old, new))
    with pytest.raises(InputError, match=file.rpartition("/")[2]):
        resolved(task, tmp_path)
    records = resolved(task, tmp_path, skip_faulty=True).data.records("all")
    assert sorted(record.image.stem for record in records) == [f"{number:02d}" for number in range(1, 10)]


@pytest.mark.parametrize(
    ("writer", "kind", "file"),
    [
        (tools.yolo_roboflow, "pose", "data.yaml"),
        (tools.yolo_roboflow, "outline", "train/labels/00.txt"),
        (tools.voc_xml, "polygon", "Annotations/00.xml"),
        (tools.cvat, "mask", "annotations.xml"),
        (tools.labelme, "mask", "train/00.json"),
        (tools.label_studio, "brush", "project-3.json"),
    ],
)
def test_a_damaged_file_is_read_or_refused(tmp_path, writer, kind, file):
    writer(tmp_path, SET, kind)
    refused = 0
    for number, content in enumerate(mutations((tmp_path / file).read_bytes(), 24)):
        write(tmp_path / file, content)
        try:
            resolved(("counting", "segmentation")[number % 2], tmp_path)
        except InputError:
            refused += 1
    assert refused > 3


def test_paths_and_lists_are_followed_in_a_bucket(tmp_path, s3_bucket):
    tools.yolo_ultralytics(tmp_path / "set", SET)
    assert counts(s3_bucket.upload(tmp_path / "set")) == {"00": 2, "01": 1, "02": 1}


def test_links_are_followed_unless_they_lead_back(tmp_path):
    write(tmp_path / "elsewhere/b.TXT", "")
    write(tmp_path / "data/a.png", "")
    for name, target in (("up", tmp_path), ("more", tmp_path / "elsewhere"), ("loop", "loop")):
        (tmp_path / "data" / name).symlink_to(target)
    assert [path.name for path in files_below(tmp_path / "data", suffixes=[".txt", ".png"])] == ["a.png", "b.TXT"]


def test_real_bccd_has_its_published_counts(shared):
    published = {"RBC": [2382, 968, 805], "WBC": [214, 87, 71], "Platelets": [209, 83, 69]}
    for name, expected in published.items():
        data = resolved("counting", shared / "data/bccd", categories=[name]).data
        assert [sum(len(one.points) for one in data.records(split)) for split in ("train", "val", "test")] == expected


def test_a_real_roboflow_export_of_yolo(shared):
    data = resolved("counting", shared / "data/formats/yolo_boxes").data
    assert [len(data.records(split)) for split in ("train", "val")] == [24, 6]
    assert sum(len(record.points) for record in data.records("all")) == 301


def test_a_subset_of_cvat_that_is_taken_for_another_split_is_named(tmp_path, caplog):
    tools.cvat(tmp_path, SET, "points")
    write(file := tmp_path / "annotations.xml", file.read_text().replace('subset="Val"', 'subset="holdout"'))
    assert counts(tmp_path) == {"00": 2, "01": 1, "02": 1}
    assert re.findall("The subset .*;", caplog.text) == ["The subset 'holdout' counts as train;"]


@pytest.mark.parametrize("writer", [tools.labelme, tools.voc_xml])
def test_two_images_of_one_label_file_are_named_and_can_be_told_apart(tmp_path, caplog, writer):
    writer(tmp_path, SET)
    for file in [*tmp_path.rglob("00.*")]:
        file.rename(tmp_path / file.name)
    photo(tmp_path / "00.bmp")
    counts(tmp_path)
    assert re.search(r"Several images have the name of one label file.*data.images: 00.bmp, 00\.", caplog.text)
    caplog.clear()
    assert counts(tmp_path, images=["**/*.png" if writer is tools.labelme else "**/*.jpg"])["00"] == 2
    assert "Several images" not in caplog.text


def test_grouped_outlines_of_labelme_are_said_to_count_one_each(tmp_path, caplog):
    tools.labelme(tmp_path, SET | {"00": [("bolt", BOX), ("bolt", OTHER)]})
    counts(tmp_path)
    assert "group_id" not in caplog.text
    write(file := tmp_path / "train/00.json", file.read_text().replace('"mask": null', '"group_id": 1'))
    assert counts(tmp_path)["00"] == 2
    assert "Outlines that share a group_id count one each" in caplog.text
