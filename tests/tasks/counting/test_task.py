import csv
import math
import subprocess
import sys

import pytest
import torch
from PIL import Image

import raytrain_jobs
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.engine.run_setup import resolve_job
from raytrain_jobs.tasks import build_task
from tests.support import COMMAND, history

HEADS = {
    "model.bins=none": {"count_loss", "tv_loss", "ot_loss", "transport_cost"},
    "loss.count_term=mse": {"ce_loss", "mse_loss"},
    "model.head=zip": {"reg_zipnll", "cls_zice", "cnt_loss", "aux_mae_loss_1", "aux_mae_loss_4"},
}


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("override", HEADS)
@pytest.mark.slow
def test_each_head_learns_and_logs_its_parts(tiny_job, override):
    result = raytrain_jobs.train(tiny_job("counting"), override, "train.steps=120", "train.validate_every=500")
    assert result.metrics["mae"] < result.metrics["baseline_mae"] / 2
    assert all(history(result.run, "train", part) for part in HEADS[override])


@pytest.mark.parametrize("reduction", [8, 16, 32])
@pytest.mark.parametrize(
    "model", ["{backbone: resnet10t}", "{backbone: test_resnet, head: regression}", "{backbone: test_vit, head: zip}"]
)
def test_a_new_model_predicts_the_mean_at_any_size(tiny_job, model, reduction):
    overrides = [f"model={model}", "model.pretrained=false", f"model.reduction={reduction}"]
    task = build_task(read_job(tiny_job("counting"), overrides))
    task = resolve_job(task)
    network = task.training.build_model(first_start=True).eval()
    assert network(torch.zeros(1, 3, 33, 70)).shape[-2:] == (math.ceil(33 / reduction), math.ceil(70 / reduction))
    assert network(torch.rand(1, 3, 128, 128))[0, 0].sum().item() == pytest.approx(
        task.job.data.baseline_count, rel=0.2
    )


@pytest.mark.parametrize("override", ["model.head=classification", *HEADS])
def test_a_non_finite_prediction_reaches_the_gradient(tiny_job, override):
    task = build_task(read_job(tiny_job("counting"), [override]))
    task = resolve_job(task)
    model, samples = task.training.build_model(first_start=True), task.data.training_samples()
    model.cls.bias.data[-1] = math.inf
    with torch.autocast("cpu", torch.float16):
        loss = task.training.step(model, task.data.collate([samples.load(0), samples.load(1)])).loss
    loss.backward()
    assert not loss.isfinite()
    assert not model.cls.weight.grad.isfinite().all()


def test_predict_and_eval_agree_with_the_csv_of_points(tiny_job, tiny_data, tmp_path):
    data = tiny_data("counting")
    run = raytrain_jobs.train(tiny_job("counting")).run
    scored = raytrain_jobs.eval(run)
    (table,) = raytrain_jobs.predict(run, data / "images", out=tmp_path / "out").files
    predicted = {row["image"]: float(row["count"]) for row in read_rows(table)}
    counts = {
        name: sum(row["image"] == name and row["x"] != "" for row in read_rows(data / "points.csv"))
        for name in predicted
    }
    val = [name for name in counts if name.startswith("val")]
    errors, mean = (
        [abs(predicted[name] - counts[name]) for name in val],
        sum(counts[n] for n in counts if n not in val) / 24,
    )
    expected = {
        "mae": sum(errors) / 5,
        "rmse": math.sqrt(sum(error**2 for error in errors) / 5),
        "nae": sum(error / counts[name] for error, name in zip(errors, val, strict=True)) / 5,
        "baseline_mae": sum(abs(mean - counts[name]) for name in val) / 5,
    }
    assert {name: scored.metrics[name] for name in expected} == pytest.approx(expected, abs=2e-3)
    assert scored.worst[0]["sample"] == f"images/{val[errors.index(max(errors))]}"
    assert [int(row["count"]) for row in read_rows(scored.scores_file)] == [counts[name] for name in val]
    assert len(list((tmp_path / "out" / "overlays").iterdir())) == 29


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
@pytest.mark.slow
def test_a_24_megapixel_image_fits_in_2_gb(tiny_job, tmp_path):
    run = raytrain_jobs.train(tiny_job("counting"), "train.steps=1").run
    Image.new("L", (6000, 4000), 150).save(tmp_path / "=large.jpg")
    measure = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"
    command = [*COMMAND, "predict", run, tmp_path / "=large.jpg", "--out", tmp_path / "out"]
    output = subprocess.run([sys.executable, "-c", measure, *command], capture_output=True, text=True).stdout
    assert [row["image"] for row in read_rows(tmp_path / "out" / "counts.csv")] == ["'=large.jpg"]
    assert int(output.split()[-1]) * 1024 < 2e9


def test_a_users_own_counts_are_not_overwritten(tiny_job, tiny_data, tmp_path):
    run = raytrain_jobs.train(tiny_job("counting"), "train.steps=1").run
    image = tiny_data("counting") / "images" / "val-000.png"
    for _ in range(2):
        (table,) = raytrain_jobs.predict(run, image, out=tmp_path).files
    table.write_text("image,true_count\n")
    with pytest.raises(raytrain_jobs.InputError, match="is not an earlier prediction"):
        raytrain_jobs.predict(run, image, out=tmp_path)
