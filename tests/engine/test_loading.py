"""Loader processes: what they share, what they keep open, and what they do for scoring."""

import multiprocessing
import os
import resource
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.data import bands
from raytrain_jobs.extend import Samples
from raytrain_jobs.tasks.rendering import pixels
from tests.engine.gloo import rank_main
from tests.person import write_person
from tests.toy import ToyTask


def noting(read, notes):
    def noted(path, *mode, **options):
        with notes.open("a") as file:
            file.write(f"{path}\n")
        return read(path, *mode, **options)

    return noted


def training_decodes(notes):
    return Counter(path for path in notes.read_text().splitlines() if "/train/" in path)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_eight_loader_processes_decode_each_view_once(tiny_job, tmp_path, monkeypatch):
    monkeypatch.setattr(pixels, "read_image", noting(pixels.read_image, tmp_path / "decoded"))
    # The 16 views take 0.6 MiB, so an eighth of the cache would hold three.
    raytrain_jobs.train(tiny_job("rendering"), "run.loader_processes=8", "run.cache_mb=1", "data.scale=3")
    assert list(training_decodes(tmp_path / "decoded").values()) == [1] * 16


def rank_main_with_notes(values, rank, world_size, store):
    bands.read_image = noting(bands.read_image, store.parent / "decoded")
    rank_main(values, rank, world_size, store)


def test_the_workers_of_a_node_decode_each_image_once(train_on, tiny_job, tmp_path):
    train_on(2, tiny_job("segmentation"), "train.steps=6", "run.loader_processes=1", main=rank_main_with_notes)
    decodes = training_decodes(tmp_path / "decoded")
    assert len(decodes) == 24
    assert {count for path, count in decodes.items() if "train-000" not in path} == {1}  # that one also checks `tally`


def test_more_posed_frames_train_than_files_may_be_open(tiny_job, tmp_path):
    write_person(tmp_path / "person", frames=40)
    job = read_job(tiny_job("body"), [f"data.root={tmp_path / 'person'}", "data.train_cameras=[0]", "train.steps=10"])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/dev/fd").iterdir())) + 80, limits[1]))
    try:
        assert raytrain_jobs.train(job, "run.loader_processes=1").step == 10
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def without_shared_memory():
    """In a loader process, no file may grow, so torch fails as it does in a full /dev/shm."""
    if multiprocessing.parent_process():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


class Cramped(ToyTask):
    def collate(self, samples):
        without_shared_memory()
        return super().collate(samples)


class CrampedWhenSending(ToyTask):
    def collate(self, samples):
        without_shared_memory()
        return {key: torch.stack([sample[key] for sample in samples]) for key in "xy"}


@pytest.mark.timeout(60)
@pytest.mark.parametrize("task", ["Cramped", "CrampedWhenSending"])
def test_a_full_dev_shm_is_named_with_its_fix_and_stops_no_scoring(toy_job, task):
    with pytest.raises(InputError, match=r"/dev/shm has [\d,]+ MiB.*--shm-size.*run\.loader_processes=0"):
        raytrain_jobs.train(toy_job, f"task={__name__}:{task}", "run.loader_processes=1")
    result = raytrain_jobs.train(toy_job, f"task={__name__}:{task}", "run.loader_processes=0")
    assert raytrain_jobs.eval(result.run, "run.loader_processes=2", weights="last").metrics == result.metrics


class Drawing(ToyTask):
    """It draws random numbers in loading and in scoring, and notes which process loads."""

    def scoring_samples(self, split):
        samples = super().scoring_samples(split)

        def load(index):
            (self.root / f"loaded-by-{os.getpid()}").touch()
            return samples.load(index) | {"noise": torch.rand(())}

        return Samples(samples.names, load)

    def evaluate(self, model, batch):
        result = self.step(model, batch | {"x": batch["x"] + batch["noise"] - torch.rand(())})
        return replace(result, loss_stats={"plain_number": 0.1})


def test_scoring_loads_ahead_with_the_same_draws_scores_and_checksums(toy_job, tmp_path):
    def loaders():
        found = list(tmp_path.glob("loaded-by-*"))
        for file in found:
            file.unlink()
        return len({file.name for file in found} - {f"loaded-by-{os.getpid()}"})

    def details(run):
        return [file.read_text() for file in Path(run).glob("validation/**/*.json")]

    job = read_job(toy_job, [f"task={__name__}:Drawing", "train.steps=3"])
    in_line = raytrain_jobs.train(job, "run.loader_processes=0")
    assert (loaders(), in_line.metrics["plain_number"]) == (0, pytest.approx(0.1, rel=1e-12))
    ahead = raytrain_jobs.train(job, "name=ahead", "run.loader_processes=2")
    assert (loaders(), ahead.metrics) == (2, in_line.metrics)
    assert details(ahead.run) == details(in_line.run) != []
    # `eval` takes as many as the run was told to, whatever the cores.
    assert (raytrain_jobs.eval(ahead.run, "run.cpus=8").metrics, loaders()) == (in_line.metrics, 2)
    assert (raytrain_jobs.eval(in_line.run, "run.cpus=8").metrics, loaders()) == (in_line.metrics, 0)


def test_a_validation_image_that_a_loader_process_cannot_read_is_named(trained, tiny_data, tmp_path):
    run, root = shutil.copytree(trained("counting"), tmp_path / "run"), tmp_path / "data"
    image = sorted(shutil.copytree(tiny_data("counting"), root).rglob("val*.*g"))[-1]
    image.write_bytes(image.read_bytes()[:900])
    others = set(multiprocessing.active_children())
    with pytest.raises(InputError, match=f"Cannot read the image .*{image.name}"):
        raytrain_jobs.eval(run, f"data.root={root}", "run.cpus=1", "run.loader_processes=2")
    assert set(multiprocessing.active_children()) <= others
