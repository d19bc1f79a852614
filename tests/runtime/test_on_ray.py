"""Real workers and real faults, on the Ray that the tests share."""

import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load

import raytrain_jobs
from raytrain_jobs import InputError, RunError, RunStopped
from raytrain_jobs.cli import main
from raytrain_jobs.config.text_files import dump_yaml
from raytrain_jobs.runtime import ray_compat, ray_driver
from raytrain_jobs.runtime.ray_mailbox import Watchdog
from tests.runtime.leaks import held, live_actors, require_all_back
from tests.runtime.ray_internals import autoscaler_requests, move_everything, pretend_autoscaler
from tests.support import (
    REPOSITORY,
    assert_same_weights,
    checkpoints,
    history,
    needs_no_gpu,
    slow,
    status,
    train_until,
    wait_for,
    weights,
)
from tests.toy import happened, plan_faults

pytestmark = pytest.mark.usefixtures("ray_cluster")
OF_THE_CLUSTER = {"_AutoscalingCoordinatorActor", "_StatsActor", "ActorLocationTracker", "PlacementGroupCleaner"}
"""The last is detached and holds nothing. Ray leaves it if a run ends while it starts, and has no way to end it."""


@pytest.mark.parametrize(
    ("name", "workers"),
    [
        slow("counting", 1),
        ("rendering", 2),
        pytest.param("segmentation", 3, marks=[pytest.mark.slow, pytest.mark.long]),
    ],
)
def test_exact_mode_continues_an_in_process_run_to_the_same_bits(tiny_job, name, workers):
    unbroken = raytrain_jobs.train(tiny_job(name), "train.exact=true", "name=unbroken")
    train_until(2, tiny_job(name), "train.exact=true")
    on_ray = raytrain_jobs.train(tiny_job(name), "train.exact=true", f"run.workers={workers}", "run.cpus=auto")
    assert_same_weights(on_ray.run, unbroken.run)
    assert on_ray.metrics == pytest.approx(unbroken.metrics, rel=1e-12)


def test_killed_workers_restart_by_themselves_also_during_a_save(toy_job, capsys):
    overrides = ("model.grow_at=6", "run.checkpoint_every=4", "run.log_every=1", "train.exact=true")
    unbroken = raytrain_jobs.train(toy_job, *overrides, "name=unbroken").run
    plan_faults(toy_job, ("kill", 7, 1), ("kill_in_save", 8, 0))
    capsys.readouterr()
    run = raytrain_jobs.train(toy_job, *overrides, "run.workers=auto", "run.queue_timeout=1s").run  # none is needed
    said = capsys.readouterr().err
    assert happened(toy_job) == ["kill-7", "kill_in_save-8"]
    assert (said.count("restarting them"), said.count("Saved step 8."), said.count("incomplete")) == (2, 1, 1)
    # Each start lasts only moments, and what it has said must still arrive.
    assert (said.count("Training for"), said.count("Saved step 4."), said.count("Continuing from step 4")) == (1, 1, 2)
    assert [start["workers"] for start in status(run)["starts"]] == [2, 2, 2]  # of 3 cores, for 2 micro-batches
    assert_same_weights(run, unbroken)
    assert history(run, "train", "loss") == history(unbroken, "train", "loss")
    assert [int(path.name.split("-")[1]) for path in checkpoints(run)] == [8, 12]


@pytest.mark.slow
def test_a_worker_that_is_busy_while_ray_takes_the_group_down_does_not_end_the_run(toy_job):
    plan_faults(toy_job, ("outlast_group", 3, 0), ("pause", 3, 1))

    def end_the_other():
        wait_for(lambda: len(happened(toy_job)) == 2)
        os.kill(int(wait_for(Path(toy_job["data"]["root"], "happened-pause-3").read_text)), signal.SIGKILL)

    threading.Thread(target=end_the_other, daemon=True).start()
    assert [start["step"] for start in status(raytrain_jobs.train(toy_job, "run.workers=2").run)["starts"]] == [0, 0]


@pytest.mark.slow
def test_a_worker_that_gets_sigterm_while_it_waits_for_ray_is_restarted(toy_job):
    plan_faults(toy_job, ("terminate_in_a_call", 3, 0))
    assert len(status(raytrain_jobs.train(toy_job, "run.workers=1", "run.timeout=60s").run)["starts"]) == 2


@pytest.mark.slow
def test_ctrl_c_saves_and_a_damaged_ray_index_does_no_harm(toy_job, tmp_path, capsys):
    overrides = ("train.steps=400", "train.exact=true", "train.validate_every=400")
    unbroken = raytrain_jobs.train(toy_job, *overrides, "name=unbroken").run
    plan_faults(toy_job, ("pause", 6, 0))

    def press_ctrl_c():
        wait_for(lambda: happened(toy_job))
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(2)
        (tmp_path / "go-6").touch()

    threading.Thread(target=press_ctrl_c, daemon=True).start()
    with pytest.raises(RunStopped, match="The same command continues"):
        raytrain_jobs.train(toy_job, *overrides, "run.workers=2")
    run = tmp_path / "runs" / "toy"
    assert (status(run)["state"], status(run)["step"]) == ("stopped", 6)
    assert "TrainController" not in capsys.readouterr().err
    (index,) = run.glob("checkpoints/*/checkpoint_manager_snapshot.json")
    index.write_text("")
    assert_same_weights(raytrain_jobs.train(toy_job, *overrides, "run.workers=1").run, unbroken)
    assert "Continuing from step 6 " in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_on_google_cloud_storage_outlives_a_killed_worker(toy_job, gcs_bucket):
    overrides = ("run.checkpoint_every=3", "train.exact=true")
    unbroken = raytrain_jobs.train(toy_job, *overrides).run
    plan_faults(toy_job, ("kill", 8, 0))
    waits = "train.validate_every=7"  # a validation waits for the upload before it
    raytrain_jobs.train(toy_job, *overrides, waits, "run.workers=1", f"run.storage={gcs_bucket.uri}")
    starts = [start["step"] for start in json.loads(gcs_bucket.read("toy/run.json"))["starts"]]
    assert starts == [0, 6]
    torch.testing.assert_close(load(gcs_bucket.read("toy/weights/last.safetensors")), weights(unbroken), rtol=0, atol=0)
    assert sum(key.endswith("/manifest.json") for key in gcs_bucket.objects()) == 2


@pytest.fixture
def slow_abort(monkeypatch):
    """Ray's controller stops its cleaner, and then takes far longer than the driver waits."""

    link = ray_compat.controller_link

    def slow_link(tell):
        type(callback := link(tell)).before_controller_abort = lambda self: time.sleep(300)
        return callback

    monkeypatch.setattr(ray_compat, "controller_link", slow_link)
    monkeypatch.setattr(ray_driver, "_GRACEFUL_ABORT_SECONDS", 3, raising=False)


def test_a_fault_of_the_job_is_shown_once_and_frees_the_workers_however_slow_ray_is(
    toy_job, tmp_path, capsys, slow_abort
):
    plan_faults(toy_job, ("raise", 3, 1), ("hang", 3, 0))
    (tmp_path / "job.yaml").write_text(dump_yaml(toy_job))
    with pytest.raises(SystemExit, match="1"):
        main(["train", str(tmp_path / "job.yaml"), "run.workers=2"])
    assert not held()[0]
    said = capsys.readouterr().err
    assert said.count("ZeroDivisionError: the toy task divided by zero") == 1
    # This Ray is the caller's, and may forward its controller's log after the command has ended.
    assert [line for line in said.splitlines() if "Traceback" in line and "(TrainController" not in line] == []
    assert len((tmp_path / "happened-raise-3").read_text().split()) == 1
    wait_for(lambda: not psutil.pid_exists(int((tmp_path / "happened-hang-3").read_text())), 30)


@pytest.mark.slow
def test_a_stop_while_the_workers_start_frees_them_also_if_ctrl_c_is_pressed_again(toy_job, slow_abort):
    def press_ctrl_c():
        wait_for(lambda: held()[0])
        os.kill(os.getpid(), signal.SIGINT)
        if not has_stopped.wait(1.5):  # or it would stop the next test
            os.kill(os.getpid(), signal.SIGINT)

    has_stopped = threading.Event()
    threading.Thread(target=press_ctrl_c, daemon=True).start()
    with pytest.raises(RunStopped):
        raytrain_jobs.train(toy_job, "run.workers=2")
    has_stopped.set()
    require_all_back()
    wait_for(lambda: not autoscaler_requests(), 30)
    wait_for(lambda: {actor.class_name for actor in live_actors()} <= OF_THE_CLUSTER, 30)


@pytest.mark.slow
def test_a_stuck_worker_is_named(toy_job, monkeypatch, tmp_path):
    plan_faults(toy_job, ("hang", 3, 1))
    # The time limit also covers starting the workers, so the test lets time fly only once one hangs.
    idle = Watchdog.idle_seconds.fget
    monkeypatch.setattr(Watchdog, "idle_seconds", property(lambda self: idle(self) * (100 if happened(toy_job) else 1)))
    with pytest.raises(RunError, match=r"run.timeout \(5m\): rank 1 is stuck preparing step 3\. "):
        raytrain_jobs.train(toy_job, "run.workers=2", "run.timeout=5m")
    stuck = int((tmp_path / "happened-hang-3").read_text())
    wait_for(lambda: not psutil.pid_exists(stuck), 30)


@pytest.mark.parametrize(
    ("overrides", "sentence"),
    [
        (("run.workers=4",), "run.workers is 4, each with 1 CPU, but the cluster can hold 3"),
        (("run.workers=1", "run.cpus=4"), "each with 4 CPU, but the cluster can hold 0"),
        pytest.param(("run.workers=1", "run.gpu=true"), "no node has a GPU; set run.gpu=auto", marks=needs_no_gpu),
    ],
)
@pytest.mark.slow
@pytest.mark.long
def test_what_the_cluster_can_never_give_is_refused_at_once(toy_job, overrides, sentence):
    with pytest.raises(InputError, match=sentence):
        raytrain_jobs.train(toy_job, "train.micro_batch_size=2", *overrides)


@pytest.mark.slow
def test_machines_that_an_autoscaler_could_add_are_waited_for_visibly(toy_job, monkeypatch, capsys):
    pretend_autoscaler(monkeypatch, {"CPU": 16}, most=2)
    with pytest.raises(
        RunError, match=r"run.queue_timeout \(6s\), the cluster has not given 2 workers, each with 16 CPU"
    ):
        raytrain_jobs.train(toy_job, "run.workers=2", "run.cpus=16", "run.queue_timeout=6s")
    assert "give 2 workers, each with 16 CPU. Free on all its nodes: 3 of 3 CPU." in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_restarts_and_ends_on_a_ray_that_has_moved_all_its_private_parts(toy_job, monkeypatch):
    overrides = ("run.checkpoint_every=4", "train.exact=true")
    unbroken = raytrain_jobs.train(toy_job, *overrides, "name=unbroken").run
    plan_faults(toy_job, ("kill", 7, 0))
    move_everything(monkeypatch)
    assert_same_weights(raytrain_jobs.train(toy_job, *overrides, "run.workers=1").run, unbroken)
    assert happened(toy_job) == ["kill-7"]


@pytest.mark.slow
@pytest.mark.long
def test_the_drill_exits_1_for_unseeded_random_numbers(toy_job, tmp_path, capsys):
    (tmp_path / "job.yaml").write_text(dump_yaml(toy_job))
    with pytest.raises(SystemExit, match="1"):
        main(["drill", str(tmp_path / "job.yaml"), "data.unseeded=true", "train.micro_batch_size=8"])
    assert "The weights differ: body.0.weight" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.long
def test_the_drill_passes_a_task_whose_module_lies_beside_its_job_file(tiny_job, tmp_path):
    shutil.copy(REPOSITORY / "jobs/custom/classify.py", tmp_path / "beside.py")
    (tmp_path / "job.yaml").write_text(dump_yaml(tiny_job("custom") | {"task": "beside:Classify"}))
    result = raytrain_jobs.drill(tmp_path / "job.yaml", "train.micro_batch_size=8")
    assert (result.identical, result.workers, result.steps) == (True, [1, 0], 12)
    assert 0 < result.recovery_seconds < 120
    assert not list((tmp_path / "runs").glob("[!.]*"))


@pytest.mark.slow
@pytest.mark.long
def test_the_drill_passes_on_splats_across_densification(ray_cluster, tiny_job):
    result = raytrain_jobs.drill(tiny_job("splats"), "run.workers=2")  # which densify after steps 3, 6 and 9
    assert (result.identical, result.workers, result.steps) == (True, [2, 1], 12)
