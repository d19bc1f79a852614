"""Counts by category, from one model."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.engine.run_setup import resolve_job
from raytrain_jobs.tasks import build_task
from tests.support import resolved, save_image, write
from tests.tasks.counting.test_points import most_pairs, places, read_rows
from tests.tasks.counting.tiny import COLOURS

RESNET = "model={backbone: test_resnet, pretrained: false, stages: 3, downscale: 2, reduction: 16}"


def task_of(job, *overrides):
    return resolve_job(build_task(read_job(job, overrides)))


def labelled_counts(data, numbers):
    """[images, categories]"""
    labels = [(row["image"], row["category"]) for row in read_rows(data / "points.csv")]
    return np.array([[labels.count((f"{number:02d}.png", name)) for name in COLOURS] for number in numbers])


def test_predict_load_and_eval_agree_with_the_labels_of_each_category(trained, tiny_data, tmp_path):
    run, data = shutil.copytree(trained("clip"), tmp_path / "run"), tiny_data("clip")
    counts, points = map(
        read_rows, raytrain_jobs.predict(run, data / "images", out=tmp_path / "out", points=True).files
    )
    assert list(counts[0]) == ["image", "count", "count_=red", "count_blue"]
    assert {row["category"] for row in points} == {"'=red", "blue"}
    total, *apart = np.array([[float(cell) for cell in list(row.values())[1:]] for row in counts[24:]]).T
    assert total == pytest.approx(sum(apart), abs=2e-3)

    scored, labels = raytrain_jobs.eval(run), read_rows(data / "points.csv")
    truth, means = labelled_counts(data, range(24, 30)).T, labelled_counts(data, range(24)).mean(axis=0)
    for row, name, predicted, true, mean in zip(scored.table, COLOURS, apart, truth, means, strict=True):
        sides = [[one for one in rows if one["category"].lstrip("'") == name] for rows in (points, labels)]
        pairs = sum(most_pairs(*(places(side, f"{number}.png") for side in sides), 16) for number in range(24, 30))
        expected = [abs(predicted - true).mean(), abs(mean - true).mean(), pairs / true.sum()]
        assert row["category"] == name
        assert [row["mae"], row["baseline_mae"], row["recall"]] == pytest.approx(expected, abs=1e-3)
    assert scored.metrics["mae"] == pytest.approx(abs(apart - truth).mean(), abs=1e-3)
    assert [int(row["count_blue"]) for row in read_rows(scored.scores_file)] == truth[1].tolist()

    result = raytrain_jobs.load(run)(data / "images/24.png")
    assert result["density"].sum(axis=(1, 2)) == pytest.approx([of[0] for of in apart], abs=1e-3)
    assert np.bincount(result["categories"], minlength=2).tolist() == result["counts"].round().tolist()


@pytest.mark.slow
def test_onnx_gives_each_categorys_count_at_any_size(tiny_job, tiny_data, tmp_path):
    run = raytrain_jobs.train(tiny_job("clip"), "model.reduction=16", "train.steps=2").run
    session = onnxruntime.InferenceSession(raytrain_jobs.export(run, format="onnx", out=tmp_path).files[0])
    assert json.loads(session.get_modelmeta().custom_metadata_map["categories"]) == list(COLOURS)
    whole, keys = np.array(Image.open(tiny_data("clip") / "images/24.png")), ["count", "counts", "density"]
    for image in (whole, whole[:17, :75].copy()):
        expected = raytrain_jobs.load(run)(image)
        for key, found in zip(keys, session.run(keys, {"image": image[None]}), strict=True):
            np.testing.assert_allclose(found[0], expected[key], atol=2e-3)


def test_check_counts_each_category_and_crops_keep_them_with_their_points(tiny_job, tiny_data):
    rows = raytrain_jobs.check(tiny_job("clip")).statistics
    expected = zip(COLOURS, labelled_counts(tiny_data("clip"), range(24)).sum(axis=0), strict=True)
    assert [(row["category"], row["points"]) for row in rows if row["split"] == "train"] == list(expected)
    data = task_of(tiny_job("clip"), "data.categories=[blue, =red]", "data.augment.crop=64").data
    batch = data.collate([data.training_samples().load(index) for index in range(8)])
    for image, by_map, blocks in zip(batch["image"], batch["points"], batch["blocks"], strict=True):
        assert blocks.sum(dim=(1, 2)).tolist() == [len(points) for points in by_map]
        for points, band in zip(by_map, (2, 0), strict=True):
            x, y = points.long().clamp(max=63).T
            assert (image[:, y, x].argmax(dim=0) == band).all()


@pytest.mark.parametrize("head", ["classification", "regression", "zip"])
def test_the_loss_is_the_sum_of_each_categorys_own(tiny_job, head):
    given = [RESNET, "loss={}", f"model.head={head}"]
    given += [] if head == "regression" else ["model.bins=[[0,0],[1,1],[2,null]]", "model.anchors=middle"]

    def scored(*overrides):
        task = task_of(tiny_job("clip"), *given, *overrides)
        model, samples = task.training.build_model(first_start=True).eval(), task.data.scoring_samples("val")
        model.cls.weight.data.zero_()  # which leaves the first bias, from that category's labels
        return task.training.step(model, task.data.collate([samples.load(0), samples.load(1)]))

    together, apart = scored(), [scored("data.by_category=false", f"data.categories=[{name}]") for name in COLOURS]
    torch.testing.assert_close(together.output, torch.cat([one.output for one in apart], dim=1))
    torch.testing.assert_close(together.loss, sum(one.loss for one in apart), rtol=1e-4, atol=1e-4)


def test_fine_tuning_on_other_categories_starts_the_last_layer_anew(tiny_job):
    tensors = {"cls.weight": torch.ones(1), "head.0.weight": torch.ones(1)}
    for name, kept in {"clip": ["head.0.weight"], "counting": list(tensors)}.items():
        assert list(build_task(tiny_job(name)).training.transferable(None, tensors, {"data.categories"})) == kept


@pytest.fixture
def read(tmp_path):
    for name in "ab":
        save_image(tmp_path / f"{name}.png", np.full((200, 200), ord(name), np.uint8))

    def read(*rows, **keys):
        write(tmp_path / "points.csv", "\n".join(["image,x,y,class,split", *rows]))
        return resolved("counting", tmp_path, **{"by_category": True} | keys)

    return read


CAT, DOG, OWL = "a.png,150,9,cat,train", "a.png,150,9,dog,train", "b.png,5,5,owl,val"


def test_two_categories_may_share_a_place_and_a_changed_one_is_noticed(read):
    data = read(DOG, CAT, CAT, OWL, categories=["cat", "dog"], repeated_points="drop").data
    assert data.records("train")[0].categories == ("dog", "cat")
    assert data.job.data.baseline_count == [1, 1]
    first, second = (read(CAT, DOG, f"b.png,5,5,{name},val").data.label_checksums()["val"] for name in ("cat", "dog"))
    assert first != second


@pytest.mark.parametrize(
    ("rows", "keys", "sentence"),
    [
        ([CAT, DOG, OWL], {}, "training images have no point of owl"),
        ([CAT, "b.png,5,5,cat,val"], {}, "only category is 'cat'; remove it"),
        ([CAT, DOG, OWL], {"categories": ["cat", "cat"]}, "needs two or more, each named once"),
        ([CAT, DOG, OWL], {"baseline_count": 2}, "give a number for each"),
        ([CAT, DOG, OWL], {"baseline_count": [2, 1], "by_category": False}, "give one number"),
    ],
)
def test_what_cannot_count_apart_is_refused(read, rows, keys, sentence):
    with pytest.raises(InputError, match=sentence):
        read(*rows, **keys)


def test_boxes_count_by_their_names(shared):
    data = resolved("counting", shared / "data/bccd", by_category=True).data
    found = {row["category"]: row["points"] for row in data.statistics() if row["split"] == "val"}
    assert found == {"Platelets": 83, "RBC": 968, "WBC": 87}
