"""Runs a task's `train_loop_per_worker` under TorchTrainer, and watches over it."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.v2._internal.execution.callback import ControllerCallback

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.section import seconds
from raytrain_jobs.engine.events import Event, Notice, Started, Waiting
from raytrain_jobs.errors import PassingError, RunError
from raytrain_jobs.runtime.background import in_background
from raytrain_jobs.runtime.faults import memory_advice
from raytrain_jobs.runtime.ray_liveness import Fault, Lost, Watchdog
from raytrain_jobs.runtime.ray_mailbox import BEAT_SECONDS, Mail, seal, start_mailbox
from raytrain_jobs.runtime.ray_probe import probe_nodes
from raytrain_jobs.runtime.ray_release import is_dead, release_abandoned_groups, withdraw_request
from raytrain_jobs.runtime.ray_rendezvous import torch_config
from raytrain_jobs.runtime.ray_resources import cpus_for_local_ray, scaling_config
from raytrain_jobs.runtime.ray_session import environment, existing_ray, local_ray
from raytrain_jobs.runtime.ray_worker import Launch, run_launched
from raytrain_jobs.runtime.stopping import stop_on_signals
from raytrain_jobs.storage.checkpoints import CHECKPOINTS
from raytrain_jobs.storage.folder import RunFolder, unique_stamp

log = logging.getLogger(__name__)

TrainLoop = Callable[[dict[str, Any]], None]
# Each report waits for the controller's next poll, which by default is 2 seconds away.
_QUICK_POLL = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1"}
_REMINDER_SECONDS = 45
_GRACEFUL_ABORT_SECONDS = 10


@contextmanager
def ray_for(job: Job) -> Iterator[bool]:
    """Uses the Ray that this process has joined, or the job's, or a private one. Yields whether it is private."""
    address = job.run.address or os.environ.get("RAY_ADDRESS") or "local"
    if ray.is_initialized():
        yield False
        return
    with local_ray(cpus_for_local_ray(job.run)) if address == "local" else existing_ray(address):
        yield address == "local"


@contextmanager
def ray_errors_explained() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        log.debug("Ray failed.", exc_info=True)
        raise PassingError(
            f"Ray itself failed ({type(error).__name__}). The same command continues the run."
        ) from error


def train_on_ray(job: Job, loop: TrainLoop, run: RunFolder, show: Callable[[Event], None]) -> None:
    with ray_errors_explained(), ExitStack() as stack:
        scaling = scaling_config(job.run, is_private=stack.enter_context(ray_for(job)))
        probe_nodes(run, job.data.root)
        stack.enter_context(environment(_QUICK_POLL))
        stop = stack.enter_context(stop_on_signals())
        mailbox = start_mailbox()
        # Torch gives up later than the watchdog, which can name the rank.
        backend = stack.enter_context(torch_config(int(seconds(job.run.timeout)) + 60))
        trainer = _trainer(job, loop, Launch(run, mailbox), scaling, backend)
        _Supervisor(job, mailbox, show, stop).run(trainer)


def _trainer(job: Job, loop: TrainLoop, launch: Launch, scaling: ScalingConfig, backend: TorchConfig) -> TorchTrainer:
    return TorchTrainer(
        lambda config: run_launched(loop, launch, config),
        train_loop_config=job.model_dump(),
        scaling_config=scaling,
        torch_config=backend,
        run_config=RunConfig(
            name=unique_stamp(),
            storage_path=launch.run.path(CHECKPOINTS),
            storage_filesystem=launch.run.filesystem,
            failure_config=FailureConfig(max_failures=job.run.retries),
            callbacks=[_ControllerLink(launch.mailbox)],
        ),
    )


class _ControllerLink(ControllerCallback):
    """Runs in Ray's controller. Off the main thread, Ray has no public way to abort a run."""

    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox

    def after_controller_start(self, train_run_context: Any) -> None:
        self._mailbox.post.remote(Mail(controller=ray.put(ray.get_runtime_context().current_actor)))

    def after_controller_state_update(self, previous_state: Any, current_state: Any) -> None:
        if type(current_state).__name__ in ("RestartingState", "ResizingState"):
            self._mailbox.post.remote(Mail(seal(Lost())))


class _Supervisor:
    def __init__(self, job: Job, mailbox: Any, show: Callable[[Event], None], stop: threading.Event) -> None:
        self._job, self._mailbox, self._show, self._stop = job, mailbox, show, stop
        self._watchdog = Watchdog()
        self._controller: Any = None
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
            raise PassingError(
                f"No progress within run.timeout ({settings.timeout}): {problem}. The same command continues the run."
            )
        if not self._watchdog.has_workers and idle > (self._reminders + 1) * _REMINDER_SECONDS:
            self._reminders += 1
            self._show(
                Notice(f"Waiting for the cluster to give {wanted}, for {settings.timeout} at most (run.timeout).")
            )

    def _release(self, fit: Future[Any], run_id: str) -> None:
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
            while not is_dead(self._controller._actor_id.hex()):
                time.sleep(BEAT_SECONDS)
            withdraw_request(run_id)
        release_abandoned_groups()
        ray.kill(self._mailbox)

    def _explain(self, error: BaseException) -> RunError:
        failures = getattr(error, "worker_failures", None)
        if not failures:
            return PassingError(f"Ray Train failed: {str(error).strip().splitlines()[-1]}")
        rank, failure = min(failures.items())
        return PassingError(
            f"A worker was lost, and run.retries ({self._job.run.retries}) are used up. Rank {rank} ended with "
            f"{type(failure).__name__}: {str(failure).strip().partition(chr(10))[0][:300]}\n"
            f"The same command continues the run. If the machine ran out of memory, {memory_advice(self._job)}."
        )
