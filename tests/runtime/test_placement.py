"""Fitting a job's workers to machines that these tests do not have."""

import os

import pytest

from raytrain_jobs import InputError
from raytrain_jobs.config.job import local_cores
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.runtime.placement import Cluster, Node, place
from raytrain_jobs.tasks import build_task
from tests.support import REPOSITORY, write

GIB = 2**30
POOLS = Cluster(
    [
        Node({"memory": 8 * GIB}, {"pool": "head"}),
        Node({"CPU": 16, "memory": 32 * GIB, "licence": 2}, {"pool": "cpu"}),
        Node({"CPU": 8, "GPU": 2, "memory": 16 * GIB, "accelerator_type:L4": 1}, {"pool": "l4", "a.io/spot": "yes"}),
        Node({"CPU": 32, "GPU": 4, "memory": 64 * GIB, "accelerator_type:A100": 1}, {"pool": "a100"}),
    ]
)


def job_with(*overrides):
    values = {"task": "segmentation", "data": {"root": "."}, "train": {"batch_size": 32, "micro_batch_size": 1}}
    return build_task(read_job(values, overrides)).job


def machine(monkeypatch, cores, gpus):
    monkeypatch.setattr("raytrain_jobs.runtime.placement.local_cores", lambda: cores)
    return Cluster([Node({"CPU": cores, "GPU": gpus}, {})], is_private=True)


@pytest.mark.parametrize("recipe", sorted(REPOSITORY.glob("jobs/*/*.yaml")), ids=lambda path: path.stem)
@pytest.mark.parametrize(("cores", "gpus"), [(4, 0), (8, 1), (64, 8)])
def test_each_recipe_takes_what_a_machine_has(recipe, cores, gpus, monkeypatch):
    job = build_task(read_job(recipe)).job
    placement = place(job, machine(monkeypatch, cores, gpus))
    workers = 1 if recipe.stem.endswith("search") else min(gpus or cores, job.micro_batches)
    assert (placement.least, placement.most, placement.use_gpu) == (workers, workers, gpus > 0)
    assert placement.cpus == cores // workers


def test_more_workers_than_this_machine_has_gpus_are_fewer_unless_gpus_were_demanded(monkeypatch, caplog):
    one_gpu = machine(monkeypatch, 8, 1)
    assert place(job_with("run.workers=2"), one_gpu).least == 1
    assert "run.workers is 2, but this machine's GPUs hold 1, so the run uses 1" in caplog.text
    shared = place(job_with("run.workers=2", "run.gpu_share=0.5"), one_gpu)
    assert (shared.least, shared.resources, shared.backend) == (2, {"CPU": 4, "GPU": 0.5}, "gloo")
    with pytest.raises(InputError, match="the cluster can hold 1 such"):
        place(job_with("run.workers=2", "run.gpu=true"), one_gpu)


@pytest.mark.parametrize(
    ("overrides", "workers", "use_gpu"),
    [
        ((), 6, True),
        (("run.gpu=false",), 32, False),
        (("run.gpu=false", "run.cpus=8"), 7, False),
        (("run.accelerator_type=A100",), 4, True),
        (("run.gpu_share=0.4",), 12, True),  # two on each GPU, not 6 / 0.4
        (("run.label_selector.pool=cpu",), 16, False),
        (("run.label_selector.a.io/spot='yes'",), 2, True),
        (("run.label_selector.a.io/spot='!yes'",), 4, True),
        (("run.label_selector.pool='in(l4, a100)'",), 6, True),
        (("run.label_selector.pool='!in(l4,a100)'",), 16, False),
        (("run.resources.licence=0.5",), 4, False),
        (("run.memory_mb=16384",), 5, True),
        (("run.placement_strategy=STRICT_PACK",), 4, True),
        (("run.placement_strategy=STRICT_SPREAD",), 2, True),
        (("model.norm=sync",), 4, True),  # which divides the 32 micro-batches
    ],
)
def test_auto_takes_what_the_placement_keys_leave(overrides, workers, use_gpu):
    placement = place(job_with("run.workers=auto", *overrides), POOLS)
    assert (placement.least, placement.use_gpu) == (workers, use_gpu)


@pytest.mark.parametrize(
    ("overrides", "sentence", "fix"),
    [
        (("run.accelerator_type=H100",), "H100, which no node has; use A100 or L4", "run.accelerator_type=none"),
        (("run.resources.license=1",), "run.resources has license, which no node has", "run.resources={}"),
        (
            ("run.label_selector.pool=t4",),
            "pool is t4, but the nodes have a100, cpu, head, l4",
            "run.label_selector={}",
        ),
        (("run.label_selector.zone=a",), "no node has that label", "run.label_selector={}"),
        (("run.workers=5", "run.placement_strategy=STRICT_PACK"), "one node.*hold 4", "run.placement_strategy=PACK"),
        (("run.workers=7",), r"each with 1 CPU and a GPU, but the cluster can hold 6", "run.gpu=false"),
        (("run.memory_mb=100000",), r"100000 MiB of memory.*hold 0.*lower .*run\.memory_mb", None),
    ],
)
def test_what_no_node_has_is_named_with_a_fix_that_works(overrides, sentence, fix):
    with pytest.raises(InputError, match=sentence) as refusal:
        place(job_with(*overrides), POOLS)
    if fix:
        assert fix in str(refusal.value)
        assert place(job_with(*overrides, fix), POOLS).least >= 1


def test_nodes_that_may_yet_come_are_waited_for():
    head, wanted = [Node({"memory": GIB}, {})], ("run.workers=4", "run.label_selector.pool=gpu")
    growing = place(job_with(*wanted), Cluster(head, planned=[Node({"CPU": 8, "GPU": 1}, None, count=4)]))
    assert (growing.least, growing.resources) == (4, {"CPU": 8, "GPU": 1})
    assert place(job_with(*wanted), Cluster(head, planned=None)).least == 4
    with pytest.raises(InputError, match="can hold 3"):
        place(job_with(*wanted), Cluster(head, planned=[Node({"CPU": 8, "GPU": 1}, None, count=3)]))


def test_a_live_pool_without_gpus_is_not_taken_for_one_that_may_come():
    cluster = Cluster([Node({"CPU": 4}, {"pool": "cpu"})], planned=[Node({"CPU": 8, "GPU": 1}, None, count=4)])
    assert not place(job_with("run.label_selector.pool=cpu"), cluster).use_gpu
    assert place(job_with(), cluster).use_gpu


def test_a_share_of_a_gpu_that_is_not_there_is_refused_with_a_fix_that_works(monkeypatch):
    wanted, laptop = ("run.gpu=true", "run.gpu_share=0.5"), machine(monkeypatch, 4, 0)
    with pytest.raises(InputError, match=r"no node has a GPU; set run\.gpu=auto"):
        place(job_with(*wanted), laptop)
    assert not place(job_with(*wanted, "run.gpu=auto"), laptop).use_gpu


def test_auto_says_when_it_leaves_gpus_idle(monkeypatch, caplog):
    assert place(job_with("run.workers=auto"), machine(monkeypatch, 64, 8)).least == 8
    assert not caplog.text
    assert place(job_with("run.workers=auto", "train.micro_batch_size=16"), machine(monkeypatch, 64, 8)).least == 2
    assert "room for 8 workers on GPUs, but a step has 2 micro-batches, so the run uses 2" in caplog.text


def test_trials_share_the_cores_and_the_gpus_out():
    placement = place(job_with("run.gpu_share=0.25", "run.accelerator_type=A100"), POOLS, runs_at_once=100)
    assert (placement.cpus, placement.groups(POOLS)) == (2, 16)
    assert placement.bundle == {"CPU": 2, "GPU": 0.25, "accelerator_type:A100": 0.001}


@pytest.mark.parametrize(
    ("overrides", "sentence"),
    [
        (("run.gpu=false", "run.gpu_share=0.5"), "run.gpu_share is 0.5, but has no effect when run.gpu is false"),
        (("run.workers=[1, 4]", "run.placement_strategy=STRICT_PACK"), "cannot start an elastic run.workers; use PACK"),
        (("run.resources.GPU=2",), "has GPU, which is no custom resource; use run.gpu_share"),
        (("run.resources.licence=1.5",), "only whole numbers"),
        (("run.label_selector={my pool: a}",), "has 'my pool'; use a label's name"),
        (("run.label_selector.pool=a b",), r"run.label_selector.pool is 'a b'; write it as"),
    ],
)
def test_keys_that_ray_would_choke_on_are_refused(overrides, sentence):
    with pytest.raises(InputError, match=sentence):
        job_with(*overrides)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_container_has_the_cores_of_its_quota(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64)), raising=False)
    for name, text in files.items():
        write(tmp_path / name, text)
    assert local_cores(tmp_path) == cores
