"""Continuing, refusing and surviving, in-process. The same under Ray is in tests/runtime."""

import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from unittest.mock import patch

import pyarrow.parquet as pq
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import raytrain_jobs
from raytrain_jobs import InputError, RunError, RunStopped
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.runtime.in_process import train_in_process
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.lock import locked
from raytrain_jobs.tasks import build_task
from tests.support import (
    REPOSITORY,
    assert_same_weights,
    before_step,
    checkpoints,
    history,
    status,
    train_until,
    weights,
)
from tests.toy import ToyTask, plan_faults

BUSY = (
    *("train.precision=fp16", "train.ema=0.9", "model.grow_at=7", "train.steps=16", "train.early_stopping=4"),
    *("train.validate_every=3", "run.log_every=4"),
)


def learning_history(run):
    timings = ("samples_per_second", "step_time", "data_time", "peak_memory_bytes")
    rows = pq.read_table(run / "metrics").to_pylist()
    return [(r["step"], r["split"], r["name"], r["value"]) for r in rows if r["name"] not in timings]


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "radam"])
@pytest.mark.parametrize("stops", [[2], [5], [7, 9], [8, 13]])
def test_a_stopped_run_ends_as_an_unbroken_one(toy_job, stops, optimizer):
    overrides = (*BUSY, f"optimizer={{name: {optimizer}, lr: 0.02}}")
    unbroken = raytrain_jobs.train(toy_job, *overrides, "name=unbroken").run
    for step in stops:
        train_until(step, toy_job, *overrides)
        assert (status(unbroken.with_name("toy"))["state"], status(unbroken.with_name("toy"))["step"]) == (
            "stopped",
            step,
        )
    resumed = raytrain_jobs.train(toy_job, *overrides).run
    assert_same_weights(resumed, unbroken)
    assert len(weights(resumed)["table"]) == 4
    assert status(resumed) == status(unbroken) | {"starts": [{"step": step, "workers": 1} for step in (0, *stops)]}
    assert learning_history(resumed) == learning_history(unbroken)


def test_early_stopping_remembers_its_count(toy_job):
    overrides = ("train.steps=400", "train.validate_every=2", "train.early_stopping=3", "optimizer.lr=0.3")
    unbroken = raytrain_jobs.train(toy_job, *overrides, "name=unbroken")
    train_until(unbroken.step - 1, toy_job, *overrides)
    assert raytrain_jobs.train(toy_job, *overrides).step == unbroken.step < 400


def test_sigterm_saves_at_the_next_step(toy_job, tmp_path):
    with before_step(3, lambda: os.kill(os.getpid(), signal.SIGTERM)), pytest.raises(RunStopped, match="same command"):
        raytrain_jobs.train(toy_job)
    assert [path.name[:13] for path in checkpoints(tmp_path / "runs" / "toy")] == ["step-00000004"]


def test_repeated_steps_are_in_the_history_once(toy_job, tmp_path):
    overrides = ("run.checkpoint_every=4", "run.log_every=1", "train.validate_every=1")
    plan_faults(toy_job, ("raise", 8, 0))
    with pytest.raises(RunError, match="ZeroDivisionError: the toy task"):
        raytrain_jobs.train(toy_job, *overrides)
    run = tmp_path / "runs" / "toy"
    assert (status(run)["state"], history(run, "train", "loss")[-1][0]) == ("failed", 7)
    plan_faults(toy_job)
    raytrain_jobs.train(toy_job, *overrides)
    assert [step for step, _ in history(run, "train", "loss")] == list(range(1, 13))
    board = EventAccumulator(str(run / "logs" / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == list(range(1, 13))


@pytest.mark.parametrize("damage", ["truncate", "flip", "no manifest", "empty manifest"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(toy_job, damage, capsys):
    unbroken = raytrain_jobs.train(toy_job, "name=unbroken").run
    train_until(6, toy_job, "run.checkpoint_every=4")
    newest = checkpoints(unbroken.with_name("toy"))[-1]
    content = (newest / "state.safetensors").read_bytes()
    if damage == "truncate":
        (newest / "state.safetensors").write_bytes(content[:100])
    elif damage == "flip":
        (newest / "state.safetensors").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    elif damage == "no manifest":
        (newest / "manifest.json").unlink()
    else:
        (newest / "manifest.json").write_text("")
    capsys.readouterr()
    assert_same_weights(raytrain_jobs.train(toy_job).run, unbroken)
    said = capsys.readouterr().err
    assert f"{newest} is incomplete or damaged" in said
    assert "Continuing from step 4 " in said


def test_only_the_newest_checkpoints_stay(toy_job):
    run = raytrain_jobs.train(toy_job, "run.checkpoint_every=2", "run.keep_checkpoints=3").run
    assert [int(path.name.split("-")[1]) for path in checkpoints(run)] == [8, 10, 12]


def test_checkpoints_by_time(toy_job):
    run = raytrain_jobs.train(toy_job, "run.checkpoint_every=0.000001s", "run.keep_checkpoints=99").run
    assert len(checkpoints(run)) == 12


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ("optimizer.lr=0.5", "optimizer.lr was 0.02 and is now 0.5"),
        ("train.ema=0.5", "train.ema was unset and is now 0.5"),
        ("train.steps_per_epoch=3", "train.steps_per_epoch was unset and is now 3"),
        ("data.count=41", "the train split gained sample-40"),
        ("train.steps=8", "its length was 12 steps and is now 8"),
    ],
)
def test_a_changed_recipe_is_refused_with_the_difference(toy_job, change, difference):
    run = raytrain_jobs.train(toy_job).run
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match=rf"(?s){difference}.*another name.*--fresh"):
        raytrain_jobs.train(toy_job, change)
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_fresh_sets_the_old_run_aside(toy_job):
    first = raytrain_jobs.train(toy_job)
    second = raytrain_jobs.train(toy_job, "optimizer.lr=0.001", fresh=True)
    (aside,) = first.run.parent.glob("toy.*")
    assert raytrain_jobs.eval(aside, weights="last").metrics == first.metrics != second.metrics


def test_a_finished_run_reports_its_result_and_can_grow(toy_job, capsys):
    first = raytrain_jobs.train(toy_job)
    capsys.readouterr()
    assert raytrain_jobs.train(toy_job, "run.workers=2") == first
    assert "already finished" in capsys.readouterr().err
    assert raytrain_jobs.train(toy_job, "train.steps=24").step == 24
    said = capsys.readouterr().err
    assert "the rate at step 12 goes from 0 to 0.01" in said
    assert "Continuing from step 12 of 24" in said


def test_weights_without_a_checkpoint_are_kept_when_a_run_starts_over(toy_job):
    run = raytrain_jobs.train(toy_job).run
    old = (run / "weights" / "last.safetensors").read_bytes()
    shutil.rmtree(run / "checkpoints")
    raytrain_jobs.train(toy_job, "train.steps=14")
    assert [path.read_bytes() for path in run.glob("earlier/*/weights/last.safetensors")] == [old]


def test_a_run_and_its_data_may_move(toy_job, tmp_path):
    unbroken = raytrain_jobs.train(toy_job, "name=unbroken").run
    train_until(4, toy_job)
    (tmp_path / "elsewhere").mkdir()
    shutil.move(tmp_path / "runs" / "toy", tmp_path / "elsewhere" / "renamed")
    moved = (f"run.storage={tmp_path / 'elsewhere'}", "name=renamed", f"data.root={tmp_path / 'elsewhere'}")
    assert_same_weights(raytrain_jobs.train(toy_job, *moved).run, unbroken)


def test_auto_precision_is_settled_once(toy_job):
    train_until(3, toy_job, "train.precision=fp16")
    run = raytrain_jobs.train(toy_job, "train.precision=auto").run
    assert "precision: fp16" in " ".join((run / "job.yaml").read_text().split())
    other = raytrain_jobs.train(toy_job, "train.precision=auto", "name=other").run
    assert "precision: auto" not in " ".join((other / "job.yaml").read_text().split())


def test_exact_mode_pins_its_threads(toy_job):
    train_until(3, toy_job, "train.exact=true", "run.cpus=auto")
    assert status(raytrain_jobs.train(toy_job, "train.exact=true", "run.cpus=2").run)["environment"]["threads"] == 1
    assert status(raytrain_jobs.train(toy_job, "name=other", "run.cpus=2").run)["environment"]["threads"] == 2


def test_a_second_driver_is_refused(toy_job, tmp_path):
    with (
        locked(RunFolder.at(tmp_path / "runs" / "toy")),
        pytest.raises(InputError, match="being trained by another process"),
    ):
        raytrain_jobs.train(toy_job, fresh=True)


@pytest.mark.parametrize(("held", "asked"), [("toy", "alias"), ("alias", "toy"), ("alias", "second alias")])
def test_a_link_of_another_name_has_the_same_lock(toy_job, held, asked):
    run = raytrain_jobs.train(toy_job).run
    for name in ("alias", "second alias"):
        run.with_name(name).symlink_to("toy")
    with locked(RunFolder.at(run.with_name(held))), pytest.raises(InputError, match="being trained by another"):
        raytrain_jobs.train(toy_job, f"name={asked}", "train.steps=14")
    assert raytrain_jobs.train(toy_job, f"name={asked}", "train.steps=14").step == status(run)["step"] == 14


def test_a_trial_of_a_running_search_is_not_trained_beside_it(tmp_path):
    kept = shutil.copytree(REPOSITORY / "tests/fixtures/format-1", tmp_path / "kept")
    with locked(RunFolder.at(kept / "search")), pytest.raises(InputError, match="a trial of a search that is running"):
        raytrain_jobs.train(kept / "search/trials/trial-000/job.yaml", f"data.root={kept / 'rendering/data'}")


def test_a_start_without_a_checkpoint_does_not_move_the_weights_that_it_starts_from(toy_job, tmp_path):
    run = raytrain_jobs.train(toy_job).run
    shutil.rmtree(run / "checkpoints")
    (run / "run.json").write_text(json.dumps(status(run) | {"state": "failed"}))
    (tmp_path / "link").symlink_to(run)
    for fresh in (False, True):
        with pytest.raises(InputError, match="nothing has been moved"):
            raytrain_jobs.train(toy_job, f"model.init_from={tmp_path / 'link'}", fresh=fresh)
    assert raytrain_jobs.eval(run).samples == 5


@pytest.mark.parametrize("fresh", [False, True])
def test_a_folder_that_is_no_run_is_left_alone(toy_job, tmp_path, fresh):
    (tmp_path / "runs" / "toy" / "weights").mkdir(parents=True)
    with pytest.raises(InputError, match="is not a run folder"):
        raytrain_jobs.train(toy_job, fresh=fresh)


def test_a_run_from_a_later_release_is_refused(toy_job):
    run = raytrain_jobs.train(toy_job).run
    (run / "run.json").write_text(json.dumps(status(run) | {"format": 99}))
    with pytest.raises(InputError, match=r"format 99.*upgrade"):
        raytrain_jobs.train(toy_job)


@pytest.fixture
def small_disk():
    with tempfile.TemporaryDirectory() as folder:
        if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder], capture_output=True).returncode:
            pytest.skip("cannot mount a small file system")
        yield folder
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_stops_the_run_with_its_checkpoint_whole(toy_job, small_disk, capsys):
    unbroken = raytrain_jobs.train(toy_job, "name=unbroken").run
    overrides, filler = (f"run.storage={small_disk}", "run.checkpoint_every=3"), f"{small_disk}/filler"

    def fill():
        subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=4k", "count=1024"], capture_output=True)

    with before_step(6, fill), pytest.raises(RunError, match="The disk is full"):
        raytrain_jobs.train(toy_job, *overrides)
    os.remove(filler)  # noqa: PTH107
    assert_same_weights(raytrain_jobs.train(toy_job, *overrides).run, unbroken)
    assert "Continuing from step 3 " in capsys.readouterr().err


def test_a_stop_cuts_a_validation_short_and_the_next_start_makes_it_up(toy_job, tmp_path):
    unbroken, scored = raytrain_jobs.train(toy_job, "name=unbroken", "train.validate_every=12").run, []

    def interrupted(self, model, batch):
        scored.append(batch)
        os.kill(os.getpid(), signal.SIGTERM)
        return self.step(model, batch)

    with patch.object(ToyTask, "evaluate", interrupted), pytest.raises(RunStopped):
        raytrain_jobs.train(toy_job, "train.validate_every=12")
    assert (len(scored), status(tmp_path / "runs" / "toy")["step"]) == (1, 12)
    assert learning_history(raytrain_jobs.train(toy_job, "train.validate_every=12").run) == learning_history(unbroken)


def test_loader_processes_outlive_a_sigterm_to_the_whole_group(toy_job):
    def signal_all():
        for process in [*multiprocessing.active_children(), multiprocessing.current_process()]:
            os.kill(process.pid, signal.SIGTERM)
        time.sleep(0.5)

    with before_step(3, signal_all), pytest.raises(RunStopped):
        raytrain_jobs.train(toy_job, "run.loader_processes=1")


def test_a_lengthening_that_never_trained_does_not_bind(toy_job):
    first = raytrain_jobs.train(toy_job)
    plan_faults(toy_job, ("raise", 13, 0))
    with pytest.raises(RunError):
        raytrain_jobs.train(toy_job, "train.steps=2000")
    assert raytrain_jobs.train(toy_job) == first


def test_a_worker_that_finds_other_samples_than_the_driver_refuses(toy_job):
    run = raytrain_jobs.train(toy_job).run
    with pytest.raises(InputError, match="the train split gained sample-40"):
        train_in_process(
            build_task(read_job(run / "job.yaml", ["data.count=41"])), RunFolder.at(run), print, (), threading.Event()
        )


def test_weights_that_overflow_are_not_saved(toy_job, tmp_path):
    with pytest.raises(RunError, match="The weights overflowed by step 1"):
        raytrain_jobs.train(
            toy_job, "optimizer={name: sgd, lr: 1.0e38}", "model.loss_scale=100", "run.checkpoint_every=1"
        )
    assert not checkpoints(tmp_path / "runs" / "toy")
