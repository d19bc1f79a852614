"""`run.workers: 0`: the same loop in the calling process, without Ray."""

import logging
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from raytrain_jobs.config.job import RunSection
from raytrain_jobs.engine.callbacks import Callback
from raytrain_jobs.engine.loop import train
from raytrain_jobs.engine.task import TaskParts
from raytrain_jobs.engine.worker import Worker, local_device
from raytrain_jobs.events import Event, Waiting
from raytrain_jobs.run_files import CHECKPOINTS
from raytrain_jobs.runtime.faults import explain_fault, whole_traceback
from raytrain_jobs.runtime.process import stop_on_signals
from raytrain_jobs.storage.folder import RunFolder, unique_stamp

log = logging.getLogger(__name__)


class InProcessWorker(Worker):
    def __init__(self, settings: RunSection, run: RunFolder, show: Callable[[Event], None], stop: threading.Event):
        self.device = local_device(settings.gpu)
        self.cpus = settings.local_cpus
        self._run, self._show, self._stop, self._start = run, show, stop, unique_stamp()

    def emit(self, event: Event) -> None:
        self._show(event)

    def report(self, metrics: dict[str, float], checkpoint_name: str, files: Path | None) -> None:
        for file in files.iterdir() if files else ():
            self._run.write(f"{CHECKPOINTS}/{self._start}/{checkpoint_name}/{file.name}", file.read_bytes())

    def should_stop(self) -> bool:
        self._show(Waiting())
        return self._stop.is_set()


def train_in_process(
    task: TaskParts, run: RunFolder, show: Callable[[Event], None], hooks: Sequence[Callback], stop: threading.Event
) -> None:
    with stop_on_signals(stop):
        try:
            train(task, InProcessWorker(task.job.run, run, show, stop), run, hooks)
        except Exception as error:
            log.debug("The loop failed.\n%s", whole_traceback(error))
            explained = explain_fault(error, task.job)
            if explained is error:
                raise
            raise explained from error
