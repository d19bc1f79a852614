"""One start of a run, in processes that can be killed: a driver, and without Ray also its other ranks."""

import multiprocessing
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch.distributed as dist

import raytrain_jobs
from raytrain_jobs.console.progress import TrainingDisplay
from raytrain_jobs.engine.worker import Worker
from raytrain_jobs.events import Saved, Started
from raytrain_jobs.runtime import in_process
from raytrain_jobs.storage import lock
from raytrain_jobs.storage.folder import RunFolder, unique_stamp
from raytrain_jobs.tasks import build_task

_CONTEXT = multiprocessing.get_context("forkserver")
_PARTS = ("counting.training", "rendering.training", "rendering.splats.training", "segmentation.training")
_CONTEXT.set_forkserver_preload(
    [
        *(__name__, "tests.support", "torch._dynamo", "open_clip", "rasterio", "segmentation_models_pytorch"),
        *("raytrain_jobs.commands.training", "raytrain_jobs.runtime.ray_driver"),
        *(f"raytrain_jobs.tasks.{part}" for part in _PARTS),
    ]
)
_WRITES = os.O_WRONLY | os.O_RDWR


class Start:
    """With `dies_at_write`, the driver kills itself just before it changes a file for that many-th time."""

    def __init__(self, job: dict[str, Any], ranks: int, log: Path, dies_at_write: int | None = None) -> None:
        self._job, self._ranks, self._log, self._dies_at_write = job, ranks, log, dies_at_write
        self._meeting = log.with_name(f"gloo-{unique_stamp()}")
        self.times_started, self.first_step, self.announced = (_CONTEXT.RawValue("i") for _ in range(3))
        self._doing = _CONTEXT.RawArray("c", 16)
        processes = [_CONTEXT.Process(target=self._main, args=(rank,)) for rank in range(ranks)]
        for process in processes:
            process.start()
        self.driver, self.processes = processes[0], processes

    @property
    def moment(self) -> str:
        """The first word of what the driver's own loop is doing, if it has one."""
        return self._doing.value.decode() or ("on Ray" if self.times_started.value else "starting")

    def workers(self) -> list[int]:
        if not self._job["run"]["workers"]:
            return [process.pid for process in self.processes[1:]]
        return sorted(one.pid for one in psutil.Process().children(True) if "ray::RayTrainWorker" in _title(one))

    def end(self, seconds: float) -> int | None:
        """The driver's exit code, or None if it hangs."""
        self.driver.join(seconds)
        code = self.driver.exitcode
        for process in self.processes:
            process.kill()
            process.join()
        return code

    def wait_until_started(self, times: int) -> None:
        deadline = time.monotonic() + 120
        while self.driver.is_alive() and self.times_started.value < times and time.monotonic() < deadline:
            time.sleep(0.005)

    def wait_until_densifying(self) -> None:
        """Any other step is prepared in far less than a millisecond."""
        times_seen = 0
        while self.driver.is_alive() and times_seen < 3:
            time.sleep(0.0005)
            times_seen = times_seen + 1 if self.moment == "preparing" else 0

    def _main(self, rank: int) -> None:
        os.setsid()  # by which its descendants are found
        for stream in (1, 2):
            os.dup2(os.open(self._log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        if self._ranks > 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
            dist.init_process_group("gloo", self._meeting.as_uri(), timedelta(seconds=20), self._ranks, rank)
        in_process.InProcessWorker.rank, in_process.InProcessWorker.world_size = rank, self._ranks
        if rank == 0:
            return self._drive()
        dist.broadcast_object_list(received := [None], src=0)
        task = build_task(received[0])
        run = RunFolder.at(task.job.run.storage).child(task.job.name).with_retries(60)
        return in_process.train_in_process(task, run, lambda event: None, (), multiprocessing.Event())

    def _drive(self) -> None:
        train, show, mark = in_process.train, TrainingDisplay.show, Worker.mark

        def with_other_ranks(task: Any, *more: Any) -> None:
            if self._ranks > 1:
                dist.broadcast_object_list([task.job.model_dump()], src=0)
            train(task, *more)

        def noting_events(display: TrainingDisplay, event: Any) -> None:
            if isinstance(event, Started):
                self.first_step.value = self.first_step.value if self.times_started.value else event.step
                self.times_started.value += 1
            if isinstance(event, Saved):
                self.announced.value = event.step
            show(display, event)

        def noting_marks(worker: Worker, doing: str | None) -> None:
            self._doing.value = doing.split()[0].encode()[:15] if doing else self._doing.value
            mark(worker, doing)

        if self._dies_at_write:
            sys.addaudithook(self._count_write)
        with (
            patch.object(in_process, "train", with_other_ranks),
            patch.object(TrainingDisplay, "show", noting_events),
            patch.object(Worker, "mark", noting_marks),
            patch.object(lock, "RENEW_SECONDS", 0.1),  # taking a lease over waits for twice that
        ):
            try:
                raytrain_jobs.train(self._job, take_over=True)
            except (raytrain_jobs.InputError, raytrain_jobs.RunError) as error:
                print(f"{type(error).__name__}: {error}", file=sys.stderr)
                sys.exit(error.exit_code)

    def _count_write(self, event: str, arguments: tuple) -> None:
        if event in ("os.rename", "os.remove", "os.rmdir") or (event == "open" and arguments[2] & _WRITES):
            self._dies_at_write -= 1
            if not self._dies_at_write:
                os.kill(os.getpid(), signal.SIGKILL)


def _title(process: psutil.Process) -> str:
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""
