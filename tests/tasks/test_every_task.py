"""What every task, and every rendering field, must do."""

import importlib
import json
import shutil

import pytest
import ray.train
from ray.train.torch import TorchTrainer

import raytrain_jobs
from raytrain_jobs.tasks.segmentation.demo import baseline as segmentation_baseline
from tests.support import REPOSITORY, TASKS, TINY_JOBS, assert_same_weights, history, slow, status, train_until
from tests.tasks.counting import tiny as more_counting
from tests.tasks.custom import tiny as more_custom
from tests.tasks.segmentation import tiny as more_segmentation

LEARNED = {
    "custom": (40, lambda metrics, data: metrics["accuracy"] == 1),
    "counting": (120, lambda metrics, data: metrics["mae"] < metrics["baseline_mae"] / 2),
    "segmentation": (160, lambda metrics, data: metrics["miou"] > segmentation_baseline(data, metrics) + 0.3),
    "bands": (60, lambda metrics, data: metrics["miou"] > 0.7),
    "rendering": (100, lambda metrics, data: metrics["psnr"] > metrics["blank_psnr"] + 8),
    "nerf": (200, lambda metrics, data: metrics["psnr"] > metrics["blank_psnr"] + 4),
    "body": (80, lambda metrics, data: metrics["psnr"] > metrics["blank_psnr"] + 5),
    "monocular": (50, lambda metrics, data: metrics["psnr"] > metrics["blank_psnr"] + 5),
    "splats": (60, lambda metrics, data: metrics["psnr"] > metrics["blank_psnr"] + 12),
    **more_counting.LEARNED,
    **more_segmentation.LEARNED,
    **more_custom.LEARNED,
}


@pytest.mark.parametrize("name", TINY_JOBS)
def test_it_learns(tiny_job, tiny_data, name, capsys):
    steps, has_learned = LEARNED[name]
    result = raytrain_jobs.train(tiny_job(name), f"train.steps={steps}", "train.validate_every=1000")
    assert has_learned(result.metrics, tiny_data(name)), result.metrics
    assert "no better than" not in capsys.readouterr().err
    assert raytrain_jobs.eval(result.run).metrics == pytest.approx(result.metrics, rel=1e-4)
    assert name == "custom" or name in more_custom.JOBS or result.previews[0].stat().st_size > 500


@pytest.mark.parametrize("name", TINY_JOBS)
def test_it_resumes_exactly_on_either_side_of_a_growth_step(tiny_job, name):
    unbroken = raytrain_jobs.train(tiny_job(name), "name=unbroken", "train.ema=0.5")
    for step in (3, 5, 7):
        train_until(step, tiny_job(name), "train.ema=0.5", f"run.loader_processes={step // 5}")
    resumed = raytrain_jobs.train(tiny_job(name), "train.ema=0.5")
    assert_same_weights(resumed.run, unbroken.run)
    assert resumed.metrics == unbroken.metrics


@pytest.mark.parametrize("precision", ["bf16", slow("fp16")])
@pytest.mark.parametrize("name", [name for name in TINY_JOBS if name != "splats"])  # which are always in float32
def test_mixed_precision_starts_from_the_loss_of_float32(tiny_job, name, precision):
    def first_loss(precision):
        overrides = (f"name={precision}", f"train.precision={precision}", "run.log_every=1", "optimizer.lr=1e-9")
        steps = {"counting": 20, "pyramid": 20, "clip": 8, "detector": 8}.get(
            name, 4
        )  # the scaler needs some to settle
        run = raytrain_jobs.train(tiny_job(name), *overrides, f"train.steps={steps}").run
        return dict(history(run, "train", "loss"))

    half, full = first_loss(precision), first_loss("fp32")
    assert half
    assert half == pytest.approx({step: full[step] for step in half}, rel=0.05)


@pytest.mark.parametrize("name", [*TASKS, slow("custom")])
def test_it_runs_under_a_bare_torch_trainer(ray_cluster, tiny_job, tmp_path, name):
    job = {key: value for key, value in tiny_job(name).items() if key not in ("name", "run")}
    if name in TASKS:
        del job["task"]
    job["optimizer"] = {"name": "sgd", "lr": 100.0 if name == "rendering" else 1e-4}  # Adam magnifies rounding
    result = TorchTrainer(
        importlib.import_module(
            f"raytrain_jobs.tasks.{name}" if name in TASKS else "raytrain_jobs.extend"
        ).train_loop_per_worker,
        train_loop_config=job,
        scaling_config=ray.train.ScalingConfig(num_workers=2 if name == "segmentation" else 1),
        run_config=ray.train.RunConfig(name="bare", storage_path=str(tmp_path)),
    ).fit()

    alone = raytrain_jobs.train(tiny_job(name) | job)
    assert result.metrics == pytest.approx(alone.metrics | {"step": 8}, rel=1e-2)
    with result.checkpoint.as_directory() as folder, open(f"{folder}/state.json") as file:  # noqa: PTH123
        assert json.load(file)["progress"]["step"] == 8
    assert_same_weights(result.path, alone.run, tolerance=1e-3)
    assert raytrain_jobs.eval(result.path).metrics == pytest.approx(alone.metrics, rel=1e-2)


@pytest.mark.parametrize("name", TASKS)
def test_a_run_of_format_1_loads_predicts_and_resumes(tmp_path, name):
    """tests/fixtures/README.md says where these runs come from. Never make them again."""
    kept = shutil.copytree(REPOSITORY / "tests" / "fixtures" / "format-1" / name, tmp_path / name)
    run, moved = kept / "run", f"data.root={kept / 'data'}"
    stored = status(run)
    best, unbroken = stored["best"]["metrics"], json.loads((kept / "unbroken.json").read_text())
    scored = raytrain_jobs.eval(run, moved).metrics  # later releases have added metrics
    assert {metric: scored[metric] for metric in best} == pytest.approx(best, rel=1e-3)
    source = kept / "data" / ("transforms_val.json" if name == "rendering" else "images")
    assert all(file.stat().st_size for file in raytrain_jobs.predict(run, source, out=tmp_path / "out").files)

    resumed = raytrain_jobs.train(run / "job.yaml", moved, f"run.storage={kept}")
    assert (stored["step"], resumed.step, resumed.run) == (4, 6, run)
    assert not (run / "earlier").exists()
    assert [step for step, _ in history(run, "train", "loss")] == [2, 4, 6]
    assert {metric: resumed.metrics[metric] for metric in unbroken} == pytest.approx(unbroken, rel=1e-2)


def test_a_search_of_format_1_opens_and_continues(ray_cluster, tmp_path):
    kept = shutil.copytree(REPOSITORY / "tests/fixtures/format-1", tmp_path / "kept")
    search, moved = kept / "search", f"data.root={kept / 'rendering/data'}"
    scores = [max(score for _, score in t["curve"]) for t in json.loads((search / "search.json").read_text())["trials"]]
    assert raytrain_jobs.eval(search, moved).metrics["psnr"] == pytest.approx(max(scores), rel=1e-3)
    assert "trial-001" in raytrain_jobs.report(search, out=tmp_path / "page.html").out.read_text()
    trials = raytrain_jobs.tune(search / "job.yaml", moved, f"run.storage={kept}", "tune.trials=3").trials
    assert [trial["score"] for trial in trials[:2]] == scores
    assert (trials[2]["state"], trials[2]["step"]) == ("finished", 4)


@pytest.mark.slow
def test_a_population_of_0_6_0_opens_and_ends_as_it_did_unbroken(ray_cluster, tmp_path):
    search = shutil.copytree(REPOSITORY / "tests/fixtures/release-0.6.0/population", tmp_path / "population")
    data = shutil.copytree(REPOSITORY / "tests/fixtures/format-1/rendering/data", tmp_path / "data")
    unbroken, moved = json.loads((search / "unbroken.json").read_text()), f"data.root={data}"
    assert raytrain_jobs.eval(search, moved).metrics["psnr"] == pytest.approx(unbroken["trial-000"][1], rel=1e-3)
    result = raytrain_jobs.tune(search / "job.yaml", moved, f"run.storage={tmp_path}")
    assert [(one["step"], one["trial"]) for one in result.takeovers] == [(2, "trial-000"), (4, "trial-001")]
    for name, scores in unbroken.items():
        trial = search / "trials" / name
        assert [score for _, score in history(trial, "val", "psnr")] == pytest.approx(scores, rel=1e-3)
        assert status(trial)["starts"][-1]["step"] == 4
