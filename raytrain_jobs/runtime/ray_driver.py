"""Runs the loop under TorchTrainer, and watches over it."""

import logging
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.train import FailureConfig, RunConfig
from ray.train.torch import TorchTrainer
from ray.train.torch import config as torch_backend
from ray.train.v2._internal.execution.callback import ControllerCallback

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.section import seconds
from raytrain_jobs.engine.callbacks import Callback
from raytrain_jobs.errors import RunError, TransientError
from raytrain_jobs.events import Event, Notice, Started, Waiting
from raytrain_jobs.run_files import CHECKPOINTS
from raytrain_jobs.runtime import ray_cluster
from raytrain_jobs.runtime.faults import memory_advice
from raytrain_jobs.runtime.process import environment, in_background, stop_on_signals
from raytrain_jobs.runtime.ray_mailbox import BEAT_SECONDS, Fault, Lost, Mail, Watchdog, seal, start_mailbox
from raytrain_jobs.runtime.ray_probe import probe_nodes
from raytrain_jobs.runtime.ray_worker import BuildTask, train_under_our_driver
from raytrain_jobs.storage.folder import RunFolder, unique_stamp

log = logging.getLogger(__name__)

# Each report waits for the controller's next poll, which by default is 2 seconds away.
_QUICK_POLL = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1"}
_REMINDER_SECONDS = 45
_GRACEFUL_ABORT_SECONDS = 10


def train_on_ray(
    job: Job, build_task: BuildTask, run: RunFolder, show: Callable[[Event], None], callbacks: Sequence[Callback]
) -> None:
    """Runs the loop under a TorchTrainer, and shows its events until it ends."""
    with ray_cluster.ray_errors_explained(), ExitStack() as stack:
        scaling = ray_cluster.scaling_config(job.run, is_private=stack.enter_context(ray_cluster.ray_for(job)))
        probe_nodes(run, job.data.root)
        stack.enter_context(environment(_QUICK_POLL))
        stop = stack.enter_context(stop_on_signals())
        mailbox = start_mailbox()
        # Torch gives up later than the watchdog, which can name the rank.
        backend = stack.enter_context(torch_config(int(seconds(job.run.timeout)) + 60))
        trainer = TorchTrainer(
            lambda config: train_under_our_driver(build_task(config), run, mailbox, callbacks),
            train_loop_config=job.model_dump(),
            scaling_config=scaling,
            torch_config=backend,
            run_config=RunConfig(
                name=unique_stamp(),
                storage_path=run.path(CHECKPOINTS),
                storage_filesystem=run.filesystem,
                failure_config=FailureConfig(max_failures=job.run.retries),
                callbacks=[_ControllerLink(mailbox)],
            ),
        )
        _Supervisor(job, mailbox, show, stop).run(trainer)


class _ControllerLink(ControllerCallback):
    """Runs in Ray's controller. Off the main thread, Ray has no public way to abort a run."""

    def __init__(self, mailbox: ActorHandle) -> None:
        self._mailbox = mailbox

    def after_controller_start(self, train_run_context: object) -> None:
        self._mailbox.post.remote(Mail(controller=ray.put(ray.get_runtime_context().current_actor)))

    def after_controller_state_update(self, previous_state: object, current_state: Any) -> None:
        if type(current_state).__name__ in ("RestartingState", "ResizingState"):
            self._mailbox.post.remote(Mail(seal(Lost())))


class _Supervisor:
    def __init__(self, job: Job, mailbox: ActorHandle, show: Callable[[Event], None], stop: threading.Event) -> None:
        self._job, self._mailbox, self._show, self._stop = job, mailbox, show, stop
        self._watchdog = Watchdog()
        self._controller: ActorHandle | None = None
        self._is_training = False
        self._reminders = 0

    def run(self, trainer: TorchTrainer) -> None:
        # On the main thread, `fit` would take over Ctrl-C and exit without saving.
        fit = in_background(trainer.fit)
        try:
            while not wait([fit], timeout=BEAT_SECONDS).done:
                self._read_mail()
                if self._stop.is_set() and not self._is_training:
                    return
                self._show(Waiting())
                self._check_progress()
            self._read_mail()
        finally:
            # On a thread, so that a further Ctrl-C ends only the waiting.
            in_background(lambda: self._release(fit, trainer.train_run_context.run_id)).result()
        if error := fit.exception():
            log.debug("Ray Train failed.", exc_info=error)
            raise self._explain(error) from error

    def _collect(self, stop: bool) -> Mail:
        mail: Mail = ray.get(self._mailbox.collect.remote(stop))
        if mail.controller:
            self._controller = ray.get(mail.controller)
        return mail

    def _read_mail(self) -> None:
        mail = self._collect(self._stop.is_set())
        self._watchdog.observe(mail.activities)
        for message in mail.messages():
            if isinstance(message, Fault):
                log.debug("A worker failed.\n%s", message.traceback)
                raise message.error
            if isinstance(message, Lost):
                self._is_training, self._reminders = False, 0
                self._watchdog.reset()
                self._show(Notice("The workers changed; restarting them from the newest checkpoint."))
            else:
                self._is_training |= isinstance(message, Started)
                self._show(message)

    def _check_progress(self) -> None:
        idle, settings = self._watchdog.idle_seconds, self._job.run
        wanted = f"{settings.worker_range[0]} workers"
        if idle > seconds(settings.timeout):
            problem = self._watchdog.culprits() if self._watchdog.has_workers else f"the cluster has not given {wanted}"
            again = "The same command continues the run."
            raise TransientError(f"No progress within run.timeout ({settings.timeout}): {problem}. {again}")
        if not self._watchdog.has_workers and idle > (self._reminders + 1) * _REMINDER_SECONDS:
            self._reminders += 1
            limit = f"for {settings.timeout} at most (run.timeout)"
            self._show(Notice(f"Waiting for the cluster to give {wanted}, {limit}."))

    def _release(self, fit: Future[object], run_id: str) -> None:
        """Ends the run if it is still going, and returns once the cluster has everything back."""
        with suppress(ray.exceptions.RayActorError):
            while not fit.done() and self._controller is None and ray.is_initialized():
                self._collect(stop=True)
                wait([fit], timeout=BEAT_SECONDS)
        if self._controller is not None and not fit.done():
            self._controller.abort.remote()
            wait([fit], timeout=_GRACEFUL_ABORT_SECONDS)
        if not ray.is_initialized():  # the caller has left it, and a further call would start another
            return
        if self._controller is not None and not (fit.done() and fit.exception() is None):
            ray.kill(self._controller)
            while not ray_cluster.is_dead(self._controller._actor_id.hex()):
                time.sleep(BEAT_SECONDS)
            ray_cluster.withdraw_request(run_id)
        ray_cluster.release_abandoned_groups()
        ray.kill(self._mailbox)

    def _explain(self, error: BaseException) -> RunError:
        failures = getattr(error, "worker_failures", None)
        if not failures:
            return TransientError(f"Ray Train failed: {str(error).strip().splitlines()[-1]}")
        rank, failure = min(failures.items())
        return TransientError(
            f"A worker was lost, and run.retries ({self._job.run.retries}) are used up. Rank {rank} ended with "
            f"{type(failure).__name__}: {str(failure).strip().partition(chr(10))[0][:300]}\n"
            f"The same command continues the run. If the machine ran out of memory, {memory_advice(self._job)}."
        )


class _FileBackend(torch_backend._TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        store = Path(backend_config.directory, unique_stamp())
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        size = len(worker_group)
        worker_group.execute(torch_backend._set_torch_distributed_env_vars)
        setup, rest = torch_backend._setup_torch_process_group, (size, f"file://{store}", backend_config.timeout_s)
        ray.get([worker_group.execute_single_async(rank, setup, backend, rank, *rest) for rank in range(size)])


class _FileConfig(torch_backend.TorchConfig):
    def __init__(self, directory: str, timeout_s: int) -> None:
        super().__init__(timeout_s=timeout_s)
        self.directory = directory

    @property
    def backend_cls(self) -> type:
        return _FileBackend


@contextmanager
def torch_config(timeout_seconds: int) -> Iterator[torch_backend.TorchConfig]:
    """On loopback, workers meet through a file: torch's TCP store listens everywhere, and looks clients up in DNS."""
    if ray.util.get_node_ip_address() not in ("127.0.0.1", "::1"):
        yield torch_backend.TorchConfig(timeout_s=timeout_seconds)
        return
    with tempfile.TemporaryDirectory(prefix="raytrain-jobs-") as directory:
        yield _FileConfig(directory, timeout_seconds)
