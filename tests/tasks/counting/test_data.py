import random

import numpy as np
import pytest
import torch
from PIL import Image

from raytrain_jobs import InputError
from raytrain_jobs.engine.run_setup import resolve_job
from raytrain_jobs.tasks import build_task
from raytrain_jobs.tasks.counting.config import CountAugmentConfig, CountModelConfig
from raytrain_jobs.tasks.counting.data import augment
from raytrain_jobs.tasks.counting.points import resolve_bins

CLEAN = "image,x,y\né a.png,1.5,2\né a.png,3,4\nb.png,,\n"


def task_for(root, **sections):
    return build_task({"task": "counting", "data": {"root": str(root)}, **sections})


def labelled_counts(task, split):
    samples = task.data.scoring_samples(split)
    return {name: int(task.data.collate([samples.load(i)])["blocks"].sum()) for i, name in enumerate(samples.names)}


def test_real_shanghaitech_part_b(shared):
    task = task_for(shared / "data/shanghaitech/part_B")
    task = resolve_job(task)
    train, val, test = (task.data.records(split) for split in ("train", "val", "test"))
    assert (len(train) + len(val), sum(len(record.points) for record in train + val)) == (200, 26368)
    assert all("train_data" in record.image.parts for record in val)
    assert (len(test), sum(len(record.points) for record in test)) == (60, 6764)
    assert task.job.model.bins == [[0, 0], [1, 1], [2, 2], [3, 3], [4, None]]
    assert task.job.model.anchors == pytest.approx([0, 1, 2, 3, 4.4], abs=0.1)


def test_awkward_real_images_lose_no_head(shared):
    counts = labelled_counts(task_for(shared / "data/shanghaitech/part_A"), "test")
    assert (counts["IMG_97"], sum(counts.values())) == (521, 920)
    assert labelled_counts(task_for(shared / "data/formats/shanghaitech_final/part_B_final"), "test") == {"IMG_4": 95}
    with pytest.raises(InputError, match=r"one of its folders \(part_A, part_B\) is the data set"):
        resolve_job(task_for(shared / "data/shanghaitech"))


@pytest.fixture
def read_csv(tmp_path):
    (tmp_path / "images").mkdir()
    for name in ("é a.png", "b.png"):
        Image.new("L", (20, 10)).save(tmp_path / "images" / name)

    def read(content):
        (tmp_path / "points.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return {record.name: record.points.tolist() for record in task_for(tmp_path).data.layout.splits["train"]}

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n").rstrip(),
        "sep=;\n" + CLEAN.replace(",", ";").replace("1.5", "1,5"),
        "Crowd survey,,\n\n" + CLEAN.replace("\n", "\n,,\n"),
        CLEAN.replace("image,x,y", "File Name, X (px), Y (px)").replace(",,", ",NA,NA"),
        CLEAN.replace(".png", "").replace("é", "e\u0301"),
        CLEAN.replace("b.png", "image,x,y\nC:\\export\\images\\B.PNG"),
        'note,y,x,image\n"a, b",2,1.5,images/é a.png\n,4,3,é a.png\n,,,b.png\n',
    ],
)
def test_a_csv_as_people_save_it(read_csv, content):
    assert read_csv(content) == {"images/b.png": [], "images/é a.png": [[1.5, 2], [3, 4]]}


@pytest.mark.parametrize("number", ["1,024.5", "1.024,5", "1\u00a0024,5", "1.0245e3"])
def test_thousands_that_leave_no_doubt(read_csv, number):
    assert read_csv(f"image;x;y\nb.png;{number};2") == {"images/b.png": [[1024.5, 2]]}


@pytest.mark.parametrize(
    ("content", "sentence"),
    [
        (CLEAN.replace("1.5", "1,5"), "line 2, has more cells than the header"),
        (CLEAN.replace("1.5", '"1,024"'), "line 2, has 1,024, which may be thousands or a decimal"),
        (CLEAN.replace("3,4", "3,"), "line 3, has '' for y"),
        (CLEAN.replace("b.png", "c.png"), "line 4, names the image 'c.png', which is not in"),
        ("image,x,y\nimages/b.png,1,1\ncamera2/b.png,1,1", "line 3, names 'camera2/b.png', but the only such image"),
        (CLEAN.replace("image,x,y\n", ""), "has no header with the columns image, x and y"),
        ("image,x,y,split\nb.png,1,1,dev", "line 2, has the split 'dev'"),
    ],
)
def test_a_bad_csv_names_its_line(read_csv, content, sentence):
    with pytest.raises(InputError, match=sentence):
        read_csv(content)


def test_points_off_the_image_count_at_its_edge_unless_there_are_many(read_csv, tmp_path, caplog):
    read_csv("image,x,y,split\nb.png,5,5,train\n" + "é a.png,20,10,val\n" * 10 + "é a.png,-3,11,val\n")
    task = task_for(tmp_path)
    task = resolve_job(task)
    assert labelled_counts(task, "val") == {"images/é a.png": 11}
    assert "Points outside the image count at its nearest edge: é a.png" in caplog.text
    read_csv(CLEAN.replace("3,4", "3,18"))
    with pytest.raises(InputError, match="1 of 2 points lie outside their images"):
        resolve_job(task_for(tmp_path))


def test_anchors():
    histogram, bins = torch.tensor([100.0, 30, 10, 0, 0, 3, 1]), [[0, 0], [1, 2], [3, 4], [5, None]]
    average, middle = CountModelConfig(bins=bins), CountModelConfig(bins=bins, anchors="middle")
    for config in (average, middle):
        resolve_bins(config, histogram)
    assert (average.anchors, middle.anchors) == ([0, 1.25, 3.5, 5.25], [0, 1.5, 3.5, 5])


@pytest.mark.parametrize(
    ("sections", "sentence"),
    [
        ({"model": {"bins": [[0, 0], [2, None]]}}, r"model.bins has a gap or an overlap after \[0, 0\]"),
        ({"model": {"bins": [[0, 0], [1, 3]]}}, "end with an open bin"),
        ({"model": {"bins": "none", "head": "zip"}}, "the zip head needs bins"),
        ({"model": {"anchors": [0, 1]}}, "give model.bins too"),
        ({"loss": {"count_term": "mae", "tv_weight": 1}}, "loss.tv_weight is 1.0, but has no effect"),
        ({"loss": {"multiscale_weight": 0}}, "loss.multiscale_weight is 0.0, but has no effect"),
    ],
)
def test_settings_that_do_not_fit_are_refused(sections, sentence):
    with pytest.raises(InputError, match=sentence):
        task_for(".", **sections)


def plain(**changes):
    return CountAugmentConfig(
        **{"color_jitter_probability": 0, "blur_probability": 0, "noise_probability": 0} | changes
    )


@pytest.mark.parametrize("size", [(90, 140), (20, 24)])
def test_points_follow_their_heads_through_crops_and_flips(size):
    random.seed(0)
    image, points = torch.zeros(3, *size, dtype=torch.uint8), []
    for y in range(0, size[0] - 5, 14):
        for x in range(0, size[1] - 5, 18):
            image[:, y : y + 6, x : x + 6] = 255
            points.append([x + 3.0, y + 3.0])
    for _ in range(30):
        sample = augment({"image": image, "points": torch.tensor(points)}, plain(crop=32, overshoot=0.3))
        columns, rows = sample["points"].long().clamp(max=31).unbind(1)
        assert (sample["image"].shape, len(rows) > 0) == ((3, 32, 32), True)
        assert (sample["image"][0, rows, columns] > 200).all()


@pytest.mark.parametrize("share", [0.0, 0.4, 1.0])
def test_that_share_of_the_crops_is_drawn_near_a_point(share):
    random.seed(0)
    sample = {"image": torch.zeros(3, 400, 600, dtype=torch.uint8), "points": torch.tensor([[590.5, 70.5]])}
    holding = [len(augment(sample, plain(crop=32, near_points=share))["points"]) for _ in range(200)]
    assert sum(holding) / 200 == pytest.approx(share, abs=0.1 if share < 1 else 0)


def test_no_head_is_lost_at_an_edge_or_in_a_flip():
    task = task_for(".")
    points = torch.tensor([[0, 0], [0, 0], [31.99, 31.99], [0, 31.99], [16, 8]])
    sample = augment({"image": torch.zeros(3, 32, 32, dtype=torch.uint8), "points": points}, plain(crop=32, flip=1))
    blocks = task.data.collate([sample])["blocks"][0, 0]
    assert (blocks.sum(), blocks[0, 3], blocks[3, 0], blocks[3, 3]) == (5, 2, 1, 1)


@pytest.mark.parametrize("setting", ["color_jitter_probability", "blur_probability", "noise_probability"])
def test_each_change_of_pixels_can_be_switched_on(setting):
    torch.manual_seed(0)
    image = torch.from_numpy(np.random.RandomState(0).randint(50, 200, (3, 64, 64), dtype=np.uint8))
    sample = {"image": image, "points": torch.zeros(0, 2)}
    assert torch.equal(augment(sample, plain(crop=64, flip=0))["image"], image)
    assert not torch.equal(augment(sample, plain(crop=64, flip=0, **{setting: 1}))["image"], image)
