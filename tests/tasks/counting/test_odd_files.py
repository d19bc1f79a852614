"""One odd file is named, and the rest are read as they were."""

import numpy as np
import pytest

import raytrain_jobs
from raytrain_jobs import InputError
from tests.support import resolved, save_image, write

PHOTO = np.random.RandomState(0).randint(256, size=(160, 160, 3), dtype=np.uint8)


def points(task):
    return {record.name: record.points.tolist() for record in task.data.records("all")}


def test_one_flat_box_leaves_the_others_boxes(tmp_path, caplog):
    for n in range(12):
        save_image(tmp_path / f"img/{n}.png", PHOTO)
        write(tmp_path / f"boxes/{n}.txt", f"{100 + n} 110 {100 + n + 8 * (n > 0)} 130\n")
    found = points(resolved("counting", tmp_path))
    assert (found["img/0.png"], found["img/3.png"]) == ([[100, 120]], [[107, 120]])
    assert "count at their centre too: 0.txt" in caplog.text
    assert points(resolved("counting", tmp_path, box_origin="two_corners")) == found


def test_one_image_of_large_dots_counts_its_spots(tmp_path, caplog):
    for n in range(8):
        dots = np.zeros((160, 160), np.uint8)
        for place in (20, 70):
            dots[place : place + (5 if n == 3 else 1), place : place + (5 if n == 3 else 1)] = 255
        save_image(tmp_path / f"{n}cell.png", PHOTO)
        save_image(tmp_path / f"{n}dots.png", dots)
    assert [len(of) for of in points(resolved("counting", tmp_path)).values()] == [2] * 8
    assert "each spot counts once: 3dots.png" in caplog.text


def test_voc_xml_labels_the_image_that_it_names_and_not_its_mask(tmp_path):
    box = "<object><name>cat</name><bndbox><xmin>2</xmin><ymin>2</ymin><xmax>8</xmax><ymax>8</ymax></bndbox></object>"
    for name in "ab":
        save_image(tmp_path / f"images/{name}.jpg", PHOTO)
        save_image(tmp_path / f"annotations/trimaps/{name}.png", PHOTO[..., 0] // 100)
        write(
            tmp_path / f"annotations/xmls/{name}.xml", f"<annotation><filename>{name}.jpg</filename>{box}</annotation>"
        )
    assert list(points(resolved("counting", tmp_path))) == ["images/a.jpg", "images/b.jpg"]


def test_init_keeps_the_doubt_about_a_choice_that_it_writes_down(tmp_path):
    for n in range(3):
        save_image(tmp_path / f"data/{n}.png", PHOTO)
    write(
        tmp_path / "data/points.csv", "image,x,y,width,height\n" + "".join(f"{n}.png,120,9{n},8,8\n" for n in range(3))
    )
    said = raytrain_jobs.init("counting", tmp_path / "data", out=tmp_path / "job.yaml").assumptions
    assert any("but they may be its corner" in text for text in said)


def test_a_refusal_says_what_is_there_and_the_nearest_layouts(tmp_path):
    for n in range(4):
        save_image(tmp_path / f"frames/{n}.png", PHOTO)
    write(tmp_path / "all.json", {"unknown": 1})
    with pytest.raises(
        InputError, match=r"It holds 4 \.png files in frames/, all\.json\. By its files, the nearest .*coco"
    ):
        resolved("counting", tmp_path)
