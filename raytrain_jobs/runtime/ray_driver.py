"""Runs the loop under TorchTrainer, and watches over it."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from functools import partial

import ray
from ray.actor import ActorHandle
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from raytrain_jobs.config.job import Job
from raytrain_jobs.config.section import seconds
from raytrain_jobs.engine.background import in_background
from raytrain_jobs.engine.callbacks import Callback
from raytrain_jobs.errors import RunError, TransientError
from raytrain_jobs.events import Event, Notice, Restarted, Started, Waiting
from raytrain_jobs.run_files import CHECKPOINTS
from raytrain_jobs.runtime import ray_compat
from raytrain_jobs.runtime.faults import memory_advice
from raytrain_jobs.runtime.placement import Placement, place
from raytrain_jobs.runtime.process import environment, stop_on_signals
from raytrain_jobs.runtime.ray_backend import FailureNews, torch_config
from raytrain_jobs.runtime.ray_cluster import ray_errors_explained, ray_for
from raytrain_jobs.runtime.ray_features import require_features, warn_without_preemption_notices
from raytrain_jobs.runtime.ray_mailbox import BEAT_SECONDS, Fault, Mail, Watchdog, Workers, introduce, start_mailbox
from raytrain_jobs.runtime.ray_metrics import RunMetrics
from raytrain_jobs.runtime.ray_probe import probe_nodes
from raytrain_jobs.runtime.ray_queue import Queue
from raytrain_jobs.runtime.ray_worker import BuildTask, train_under_our_driver
from raytrain_jobs.storage.folder import RunFolder, cut_to_bytes, unique_stamp

log = logging.getLogger(__name__)

# Each report waits for the controller's next poll, by default 2 seconds away. Ten polls a second take 3% of a core.
_POLL, _POLL_SECONDS = "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.4"
_TRAIN_PAGE = "RAY_TRAIN_ENABLE_STATE_TRACKING"
_GRACEFUL_ABORT_SECONDS = 10
_CONTROLLER_START_SECONDS = 120


def train_on_ray(
    job: Job,
    build_task: BuildTask,
    run: RunFolder,
    show: Callable[[Event], None],
    callbacks: Sequence[Callback],
    stop: threading.Event,
) -> None:
    """Runs the loop under a TorchTrainer, and shows its events until it ends. A signal sets `stop` too."""
    require_features(job.run, ray.__version__)
    with ray_errors_explained(), ExitStack() as stack:
        cluster = stack.enter_context(ray_for(job.run))
        placement = place(job, cluster)
        if len(cluster.live) > 1 or cluster.planned:
            warn_without_preemption_notices(ray.__version__)
        probe_nodes(run, job.data.root, placement)
        # The page costs a process, and a private Ray has no dashboard.
        defaults = {_TRAIN_PAGE: "0" if cluster.is_private else "1", _POLL: _POLL_SECONDS}
        stack.enter_context(environment({name: os.environ.get(name, value) for name, value in defaults.items()}))
        stack.enter_context(stop_on_signals(stop))
        mailbox = start_mailbox()
        link = ray_compat.controller_link(partial(introduce, mailbox))
        # Torch gives up later than the watchdog, which can name the rank.
        backend = stack.enter_context(torch_config(int(seconds(job.run.timeout)) + 60, placement.backend, mailbox))
        trainer = TorchTrainer(
            lambda config: train_under_our_driver(build_task(config), run, mailbox, callbacks),
            train_loop_config=job.model_dump(),
            scaling_config=scaling_config(placement),
            torch_config=backend,
            run_config=RunConfig(
                name=f"{cut_to_bytes(run.title, 100).replace('/', '-')}-{unique_stamp()}",
                storage_path=run.path(CHECKPOINTS),
                storage_filesystem=run.filesystem,
                failure_config=FailureConfig(max_failures=job.run.retries),
                callbacks=[FailureNews(mailbox), *filter(None, [link])],
            ),
        )
        metrics = RunMetrics(run.title)

        def show_and_export(event: Event) -> None:
            metrics.observe(event)
            show(event)

        _Supervisor(job, placement, mailbox, show_and_export, stop, is_linked=link is not None).run(trainer)


def scaling_config(placement: Placement) -> ScalingConfig:
    settings, least, most = placement.settings, placement.least, placement.most
    return ScalingConfig(
        num_workers=least if least == most else (least, most),
        use_gpu=placement.use_gpu,
        resources_per_worker=placement.resources,
        accelerator_type=settings.accelerator_type,
        label_selector=settings.label_selector or None,
        placement_strategy=settings.placement_strategy,
    )


class _Supervisor:
    def __init__(
        self,
        job: Job,
        placement: Placement,
        mailbox: ActorHandle,
        show: Callable[[Event], None],
        stop: threading.Event,
        is_linked: bool,
    ) -> None:
        self._job, self._mailbox, self._show, self._stop, self._is_linked = job, mailbox, show, stop, is_linked
        self._watchdog, self._queue = Watchdog(), Queue(placement, show)
        self._controller: ray_compat.Controller | None = None
        self._news: Workers | None = None
        self._is_training = self._has_machines = self._has_failed = False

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
            in_background(lambda: self._release(fit)).result()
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
            if isinstance(message, Workers):
                self._follow(message)
            else:
                self._is_training |= isinstance(message, Started)
                self._show(message)

    def _follow(self, news: Workers) -> None:
        if news is Workers.STARTED:
            if self._news is not None:
                self._show(Restarted("The workers changed; restarting them from the newest checkpoint."))
            self._has_machines, self._has_failed = True, False
            self._watchdog.reset()
        elif news is Workers.FAILED and not self._has_failed:
            self._has_failed = True
            self._show(Notice("A worker was lost."))
        elif news is Workers.SHUT_DOWN and self._news is not Workers.RETURNED:
            self._is_training = self._has_machines = False
            self._watchdog.reset()
        self._news = news

    def _is_queued(self) -> bool:
        if self._has_machines:
            return False
        if self._controller is None:
            return not self._is_linked
        return not ray_compat.has_machines(self._controller)

    def _check_progress(self) -> None:
        if self._is_queued():
            self._watchdog.reset()
            self._queue.wait()
            return
        self._queue.leave()
        limit = seconds(self._job.run.timeout)
        if self._watchdog.idle_seconds > limit:
            problem = self._watchdog.culprits() if self._watchdog.has_workers else "Ray has not started the workers"
            again = "The same command continues the run."
            raise TransientError(f"No progress within run.timeout ({self._job.run.timeout}): {problem}. {again}")

    def _release(self, fit: Future[object]) -> None:
        """Ends the run if it is still going, and returns once the cluster has everything back."""
        deadline = time.monotonic() + _CONTROLLER_START_SECONDS * self._is_linked
        with suppress(ray.exceptions.RayActorError):
            while not fit.done() and self._controller is None and ray.is_initialized() and time.monotonic() < deadline:
                self._collect(stop=True)
                wait([fit], timeout=BEAT_SECONDS)
        if self._controller is not None and self._has_machines and not fit.done():  # in the queue it does not listen
            self._controller.abort()
            wait([fit], timeout=_GRACEFUL_ABORT_SECONDS)
        if not ray.is_initialized():  # the caller has left it, and a further call would start another
            return
        if self._controller is not None and not (fit.done() and fit.exception() is None):
            ray.kill(self._controller.handle)
            while not ray_compat.is_dead(self._controller):
                time.sleep(BEAT_SECONDS)
            ray_compat.withdraw_request(self._controller)
        ray_compat.release_abandoned_groups()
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
