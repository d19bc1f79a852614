"""What a step that logs nothing may cost: counted, never timed."""

import json
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.profiler import profile

import raytrain_jobs
from raytrain_jobs.engine.loop import _Loop
from tests.engine.gloo import rank_main
from tests.support import assert_same_weights

HOST_READS = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "nonzero",
    "unique",
    "bincount",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
}


class HostReads(TorchFunctionMode):
    """Calls that would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ in HOST_READS:
            self.calls[function.__name__] += 1
        return function(*arguments, **(options or {}))


def count_in_second_step():
    """Returns a patch of the loop, and the counts that it fills."""
    step, found = _Loop.step, {}

    def counted(loop, batches):
        if loop.progress.step != 1:
            return step(loop, batches)
        loaded = iter([next(batches) for _ in loop.stepper._mine])  # loading happens on the host
        with profile() as profiled, HostReads() as reads:
            signals = step(loop, loaded)
        found["reads"] = dict(reads.calls)
        found["collectives"] = dict(
            Counter(event.name for event in profiled.events() if event.name.startswith("c10d::"))
        )
        return signals

    return patch.object(_Loop, "step", counted), found


@pytest.mark.parametrize("name", ["segmentation", "counting", "nerf"])
def test_a_step_reads_from_the_device_once(tiny_job, name):
    # On so small a crop, counting takes the transport kernel that a GPU always takes.
    counting, found = count_in_second_step()
    with counting:
        raytrain_jobs.train(tiny_job(name), "train.steps=3", "train.ema=0.9", "train.clip_norm=1")
    assert found == {"reads": {"tolist": 1}, "collectives": {}}


def count_on_a_rank(values, rank, world_size, store):
    counting, found = count_in_second_step()
    with counting:
        rank_main(values, rank, world_size, store)
    (store.parent / f"counts-{rank}").write_text(json.dumps(found))


@pytest.mark.parametrize(
    ("exact", "collectives"),
    # DDP's two buckets and its map of used parameters; the small vector. In exact mode it goes with the gradient,
    # and each worker broadcasts its slice of the sum.
    [(False, {"c10d::allreduce_": 4}), (True, {"c10d::alltoall_base_": 1, "c10d::broadcast_": 2})],
)
def test_a_step_all_reduces_one_gradient_and_one_small_vector(train_on, tiny_job, tmp_path, exact, collectives):
    train_on(2, tiny_job("segmentation"), "train.steps=3", f"train.exact={exact}", main=count_on_a_rank)
    assert json.loads((tmp_path / "counts-0").read_text()) == {"reads": {"tolist": 1}, "collectives": collectives}


def test_the_cache_changes_no_weight(tiny_job):
    for name in ("segmentation", "counting"):
        assert_same_weights(
            raytrain_jobs.train(tiny_job(name)).run,
            raytrain_jobs.train(tiny_job(name), "name=b" + name, "run.cache_mb=0").run,
        )


def test_a_compiled_model_trains_to_the_same_weights(toy_job, monkeypatch):
    graphs, compile = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda model: compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
    )
    assert_same_weights(
        raytrain_jobs.train(toy_job, "train.compile=true").run, raytrain_jobs.train(toy_job, "name=eager").run, 1e-6
    )
    assert graphs
