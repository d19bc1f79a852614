import multiprocessing

import pytest

from raytrain_jobs.config.loading import read_job
from raytrain_jobs.engine.run_setup import open_run, resolve_job
from raytrain_jobs.storage.folder import RunFolder, unique_stamp
from raytrain_jobs.tasks import build_task
from tests.engine.gloo import rank_main


@pytest.fixture
def train_on(tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["tests.toy", "tests.support", "raytrain_jobs.tasks.segmentation.training", "torch._dynamo"]
    )

    def train_on(count, job, *overrides, main=rank_main):
        task = build_task(read_job(job, [f"name=on-{count}", *overrides]))
        run = RunFolder.at(task.job.run.storage).child(task.job.name)
        task = resolve_job(task)
        open_run(task, run)
        store = tmp_path / f"store-{unique_stamp()}"
        ranks = [context.Process(target=main, args=(task.job.model_dump(), r, count, store)) for r in range(count)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        assert [process.exitcode for process in ranks] == [0] * count
        return run.location

    return train_on
