"""The loop on plain Gloo processes, which start far sooner than Ray's workers."""

import os
import sys
import threading
from datetime import timedelta

import torch.distributed as dist

from raytrain_jobs.engine.loop import train
from raytrain_jobs.runtime.in_process import InProcessWorker
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.tasks import build_task


def rank_main(values, rank, world_size, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), world_size, rank)
    task = build_task(values)
    run = RunFolder.at(task.job.run.storage).child(task.job.name)
    worker = InProcessWorker(task.job.run, run, lambda event: None, threading.Event())
    worker.rank, worker.world_size = rank, world_size
    train(task, worker, run)
