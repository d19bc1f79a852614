"""That the benchmarks run and measure what they say. No timing is asserted."""

import json
import subprocess
import sys
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmarks import baselines, jobs
from benchmarks.gpu import workloads
from benchmarks.gpu.__main__ import main as gpu_benchmark
from benchmarks.gpu.workloads import NAMES, Bench
from benchmarks.measure import Setting, peak_mib, ratio
from benchmarks.turns import Contender, Seat, race
from raytrain_jobs.data import bands
from raytrain_jobs.data.images import read_image
from raytrain_jobs.tasks import build_task
from tests.support import REPOSITORY, clean_environment, needs_no_gpu


def test_a_ratio_is_the_median_of_the_rounds_and_is_held_against_its_target():
    above, below = [2, 30, 12], [1, 10, 2]
    found = ratio("x", above, below, "s", least=3.5)
    assert (found.value, found.spread, found.target, found.met) == (3, [2, 6], 3.5, False)
    assert ratio("x", above, below, "s", most=3.5).met


def test_peak_memory_is_the_commands_own_and_not_its_parents():
    peak, output = peak_mib([sys.executable, "-c", "print(len(b'x' * 100 * 2**20))"])
    assert (peak, output) == (pytest.approx(115, abs=15), str(100 * 2**20))


@pytest.mark.slow
def test_the_baselines_get_the_cache_the_fused_optimiser_and_the_precision(tmp_path, monkeypatch):
    job = jobs.segmentation_job(
        Setting(tmp_path, torch.device("cpu"), 1, None, None), {"precision": "bf16", "steps": 7}
    )
    job["data"]["augment"]["crop"] = 32
    decoded, seen = [], set()
    monkeypatch.setattr(bands, "read_image", lambda path, exif: decoded.append(path) or read_image(path))

    def note_layer(layer, inputs, output):
        if isinstance(layer, torch.nn.Conv2d) and layer.in_channels == 3:
            seen.add((output.dtype, output.is_contiguous(memory_format=torch.channels_last)))

    with (
        register_module_forward_hook(note_layer),
        register_optimizer_step_pre_hook(lambda optimizer, *_: seen.add(("fused", optimizer.defaults["fused"]))),
    ):
        baselines.plain_segmentation(job, Seat(torch.device("cpu"), 0, 1))
    assert seen == {(torch.bfloat16, True), ("fused", True)}
    assert len(decoded) == jobs.IMAGES < 7 * jobs.BATCH


@pytest.mark.slow
def test_the_plain_counting_loop_gives_its_transport_the_heads_of_each_crop(tmp_path):
    job = jobs.counting_job(Setting(tmp_path, torch.device("cpu"), 1, None, None), {"steps": 1})
    job["data"]["augment"]["crop"] = 64
    with patch.object(baselines, "dense_transport", wraps=baselines.dense_transport) as transport:
        baselines.plain_counting(job, Seat(torch.device("cpu"), 0, 1))
    _, points = transport.call_args.args
    in_a_crop = pytest.approx(6000 * (64 / 512) ** 2, abs=45)
    assert [tuple(heads.shape) for heads in points] == [(in_a_crop, 2)] * jobs.BATCH


def write_steps(job, seat):
    for step in range(job["train"]["steps"]):
        jobs.before_step(job, step)
        with job["log"].open("a") as log:
            log.write(job["name"])


@pytest.mark.slow
def test_contenders_take_turns_in_alternating_order(tmp_path):
    log = tmp_path / "log"
    contenders = {name: Contender(write_steps, {"name": name, "log": log, "train": {"batch_size": 1}}) for name in "ab"}
    rates = race(Setting(tmp_path, torch.device("cpu"), 1, None, None), contenders, turn_steps=2)
    assert log.read_text() == "aabbbbaa" * 3
    assert [len(rounds) for rounds in rates.values()] == [5, 5]


@pytest.mark.slow
@pytest.mark.long
def test_the_loop_comparisons_need_no_ray(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['ray'] = None")
    # At their real size the races outlast the time limit on an older CPU.
    small = "from benchmarks import __main__, jobs, turns; jobs.BATCH, turns._ROUNDS_A_REPEAT = 2, 1; __main__.main()"
    command = [sys.executable, "-c", small, "--json", "--repeats", "1", "--only", "transport", "loops"]
    output = subprocess.check_output(command, env=clean_environment(PYTHONPATH=f"{tmp_path}:{REPOSITORY}"))
    results = {result["name"]: result for result in json.loads(output)["results"]}
    assert all({"value", "target", "met"} <= result.keys() for result in results.values())
    assert results["transport, 1500 points, relative gradient error"]["met"]
    assert results["counting against the plain loop"]["target"] == 1.3


@needs_no_gpu
def test_the_gpu_benchmark_fails_without_a_gpu(tmp_path, capsys):
    assert gpu_benchmark(["--out", str(tmp_path / "result.json")]) == 2
    assert "finds no GPU" in capsys.readouterr().err
    assert not (tmp_path / "result.json").exists()


@pytest.mark.parametrize("name", NAMES)
def test_the_gpu_benchmarks_full_sized_jobs_are_valid(tmp_path, name):
    with patch.multiple(jobs, IMAGES=1), patch.object(workloads, "_small_data", lambda folder, name: folder):
        job = build_task(Bench(tmp_path, False, nullcontext).full_job(name)).job
    assert (job.micro_batches, job.run.gpu) == (1, True)
