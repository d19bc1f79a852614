import json
import re
import shutil
import time
from collections import Counter

import pytest
import torch.distributed as dist

import raytrain_jobs
from raytrain_jobs.engine.profiling import steps_to_trace
from raytrain_jobs.extend import Samples
from tests.support import REPOSITORY, assert_same_weights, train_until
from tests.toy import ToyTask


@pytest.mark.parametrize(
    ("choice", "done", "total", "steps"),
    [
        (True, 0, 100, [11, 12, 13, 14, 15]),
        (True, 40, 100, [51, 52, 53, 54, 55]),
        (True, 0, 8, [4, 5, 6, 7, 8]),
        (True, 6, 8, [7, 8]),
        ([3, 9], 4, 7, [5, 6, 7]),
        ([3, 4], 4, 7, []),
    ],
)
def test_which_steps_are_traced(choice, done, total, steps):
    assert list(steps_to_trace(choice, done, total)) == steps


def traced(file):
    return Counter(event.get("name") for event in json.loads(file.read_text())["traceEvents"])


def test_the_trace_holds_the_chosen_steps_and_changes_no_weight(toy_job, capsys):
    run = raytrain_jobs.train(toy_job, "run.profile=[4,6]").run
    (file,) = (run / "profile").iterdir()
    names = traced(file)
    assert (names["Optimizer.step#Adam.step"], names["data"], names["validation"]) == (3, 6, 1)
    assert file.name == "steps-4-6.pt.trace.json" and file.name in capsys.readouterr().err.replace("\n", "")
    plain = raytrain_jobs.train(toy_job, "name=plain").run
    assert_same_weights(run, plain)
    assert not (plain / "profile").exists()


def test_a_stop_keeps_the_steps_traced_so_far_and_steps_that_are_past_are_named(toy_job, tmp_path, capsys):
    train_until(5, toy_job, "run.profile=[4,9]")
    assert traced(tmp_path / "runs/toy/profile/steps-4-5.pt.trace.json")["Optimizer.step#Adam.step"] == 2
    raytrain_jobs.train(toy_job, "run.profile=[2,3]")
    assert "run.profile is [2, 3], but the run is at step 5 of 12" in capsys.readouterr().err


class SlowData(ToyTask):
    def training_samples(self):
        samples = super().training_samples()
        load = self.remembered(lambda index: time.sleep(0.015) or samples.load(index))
        return Samples(samples.names, load, cache=load)


class SlowRank(ToyTask):
    def step(self, model, batch):
        time.sleep(0.2 * model.training * dist.get_rank())
        return super().step(model, batch)


def timing(run):
    return json.loads((run / "timing.json").read_text())


def test_a_run_that_waits_for_data_says_so_and_its_report_shows_it(toy_job, capsys):
    job = toy_job | {"task": f"{__name__}:SlowData"}
    starved = raytrain_jobs.train(job, "run.cache_mb=0")
    said = " ".join(capsys.readouterr().err.split())
    assert re.findall(r"waited for data \d+% of the time; raise run.cache_mb.*?run.loader_processes \(now 0\)", said)
    seconds = timing(starved.run)
    assert seconds["steps"] == 11 and seconds["data"] >= 11 * 8 * 0.015
    assert min(seconds["compute"], seconds["validation"], seconds["saving"]) > seconds["gradient_sync"] == 0
    share = round(100 * seconds["data"] / (sum(seconds.values()) - 11))
    page = starved.report.read_text()
    assert re.search(rf"<td>data</td>.*</i>{share}%</td>", page) and "more than a fifth of the time" in page

    fed = raytrain_jobs.train(job, "name=fed", "data.count=8")
    assert "waited for data" not in capsys.readouterr().err + fed.report.read_text()


def test_the_times_of_all_starts_add_up(toy_job):
    train_until(5, toy_job)
    assert timing(raytrain_jobs.train(toy_job).run)["steps"] == 4 + 6


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.slow
def test_waiting_for_a_slower_worker_counts_as_gradient_sync(train_on, toy_job, exact):
    seconds = timing(train_on(2, toy_job, f"task={__name__}:SlowRank", "train.steps=4", f"train.exact={exact}"))
    assert seconds["gradient_sync"] > 3 * 0.2 / 2


def test_a_run_without_timings_or_with_damaged_ones_still_reports(tmp_path):
    run = shutil.copytree(REPOSITORY / "tests/fixtures/format-1/counting/run", tmp_path / "run")
    for _ in range(2):
        page = raytrain_jobs.report(run, out=tmp_path / "page.html").out.read_text()
        assert "Throughput" in page and "time goes" not in page
        (run / "timing.json").write_text('{"steps": ')
