"""`doctor`: checks a machine, or each node of a cluster, before hours are spent on it."""

import json
import logging
import math
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from raytrain_jobs.commands.code_packaging import code_files, libraries_imported, working_directory
from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.submit import job_to_send, read_additions, refuse_secrets, require_installed
from raytrain_jobs.commands.submitted import cause_of_failure
from raytrain_jobs.commands.training import check_settings
from raytrain_jobs.config.job import Job
from raytrain_jobs.config.loading import JobSource, check_job, read_job
from raytrain_jobs.config.section import flatten
from raytrain_jobs.config.text_files import dump_yaml
from raytrain_jobs.console.progress import progress_console, quietly
from raytrain_jobs.engine.capacity import Capacity, measure_capacity
from raytrain_jobs.engine.run_setup import resolve_job
from raytrain_jobs.engine.worker import local_device, torch_threads
from raytrain_jobs.errors import InputError, QueueTimeout, RunError, TransientError
from raytrain_jobs.run_files import JOB_FILE
from raytrain_jobs.runtime.faults import explain_fault
from raytrain_jobs.runtime.machine_checks import Check, check_machine
from raytrain_jobs.runtime.placement import Cluster, Placement, place
from raytrain_jobs.runtime.ray_features import require_features
from raytrain_jobs.runtime.requirements import Needs
from raytrain_jobs.storage.folder import RunFolder, unique_stamp
from raytrain_jobs.tasks import build_task

log = logging.getLogger(__name__)

_QUEUE_TIMEOUT = "1m"
_NO_JOB = {"task": "doctor", "data": {"root": "."}, "train": {"batch_size": 2**16, "micro_batch_size": 1}}
_Measure = Callable[[torch.device], Capacity | str]


@dataclass(frozen=True)
class DoctorResult:
    healthy: bool
    """No check is a failure."""
    checks: list[Check]
    """Each has `name`, `status` (ok, warning or failure), `found`, `fix` and `node`."""
    peak_memory_bytes: int | None = None
    """Of a job's training step on one worker."""
    largest_micro_batch_size: int | None = None


@command
def doctor(
    job: JobSource | None = None,
    *overrides: str,
    address: str | None = None,
    runtime_env: str | os.PathLike[str] | None = None,
) -> DoctorResult:
    """Checks this machine or a cluster's nodes. With a job, it also takes a few steps and measures their memory.

    Args:
        job: A job file, or its content as a dict.
        overrides: Changes to the job, each written `key=value`. Without a job, keys under `run`, such as `run.address`.
        address: A head's dashboard, as for `submit`, to check that cluster from outside it.
        runtime_env: With `address`, a YAML file of additions to Ray's runtime environment.
    """
    if isinstance(job, str) and "=" in job and not Path(job).exists():
        overrides, job = (str(job), *overrides), None
    with progress_console():
        values = read_job(_NO_JOB if job is None else job, overrides)
        for key in (key for key in flatten(read_job({}, overrides)) if job is None and not key.startswith("run.")):
            raise InputError(f"{key} has no effect without a job file; give one first, or only keys under run.")
        checked = check_job(Job, values) if job is None else build_task(values).job
        if address or (not checked.run.address and "://" in os.environ.get("RAY_ADDRESS", "")):
            return _from_outside(job, overrides, address, runtime_env)
        if runtime_env:
            raise InputError("--runtime-env has no effect without --address; remove it.")
        if job is not None:
            check_settings(checked)
        return _Examination(checked, values, has_task=job is not None).run()


def _from_outside(
    job: JobSource | None, overrides: tuple[str, ...], address: str | None, runtime_env: str | os.PathLike[str] | None
) -> DoctorResult:
    """The same command, sent as `submit` would send the job."""
    from raytrain_jobs.runtime.ray_jobs import Jobs, check_runtime_env, job_server

    if job is None:
        values, checked = dict[str, Any](), check_job(Job, read_job(_NO_JOB, overrides))
        refuse_secrets(read_job({}, overrides), "the overrides")
    else:
        values, checked = job_to_send(job, overrides)
    check_runtime_env(additions := read_additions(Path(runtime_env).expanduser()) if runtime_env else {})
    jobs, files = Jobs(job_server(address)), code_files(values)
    try:
        require_installed(jobs, checked, Needs.of(checked, modules=sorted(libraries_imported(files))), additions)
    except InputError as error:
        return DoctorResult(False, [_failure("versions", error)])
    log.info("Checking the cluster's nodes.")
    with working_directory(files) as staging:
        (staging / JOB_FILE).write_text(dump_yaml(values), "utf-8")
        given = overrides if job is None else (JOB_FILE,)
        entrypoint = shlex.join(["python", "-m", "raytrain_jobs", "doctor", *given, "--json"])
        with jobs.helper_job("doctor", entrypoint, additions | {"working_dir": str(staging)}) as helper:
            ending, lines = jobs.wait(helper), jobs.log(helper).splitlines()
    for answer in (json.loads(line) for line in lines if line.startswith('{"healthy"')):
        return DoctorResult(**answer | {"checks": [Check(**check) for check in answer["checks"]]})
    raise RunError(f"The checks failed on the cluster: {cause_of_failure(ending)}")


def _failure(name: str, error: Exception) -> Check:
    """Our messages end with their fix."""
    text = str(error).removesuffix(".")
    found, _, fix = text.rpartition("; ") if "\n" not in text else text.partition("\nIn the nodes' image, ")
    return Check(name, "failure", found, fix) if found and fix else Check(name, "failure", text)


class _Examination:
    def __init__(self, job: Job, values: dict[str, Any], has_task: bool) -> None:
        self._given = set(values.get("run") or ())
        self._job, self._has_task = (
            job.with_values({"run.queue_timeout": job.run.queue_timeout or _QUEUE_TIMEOUT}),
            has_task,
        )
        self._checks: list[Check] = []
        self._capacity: Capacity | None = None
        self._needs: Needs | None = None
        with suppress(InputError):  # a package that was sent has no list of its needs; the sender has checked them
            self._needs = Needs.of(job, modules=sorted(libraries_imported(code_files(values))))

    def run(self) -> DoctorResult:
        settings = self._job.run
        # Without a job, the default storage is a folder wherever this runs, which no cluster shares.
        with self._marker() as marker:
            marker = marker if self._has_task or "storage" in self._given else None
            measure = self._measurement() if self._has_task else None
            if settings.workers == 0 or not find_spec("ray"):
                self._check_this_machine(measure)
            else:
                self._check_with_ray(marker, measure)
        healthy, capacity = all(check.status != "failure" for check in self._checks), self._capacity
        sizes = (capacity.peak_memory_bytes, capacity.largest_micro_batch_size) if capacity else ()
        return DoctorResult(healthy, self._checks, *sizes)

    @contextmanager
    def _marker(self) -> Iterator[str | None]:
        """A file in `run.storage`, for the other nodes to look for. None if it cannot be written."""
        name, storage = f".doctor-{unique_stamp()}", RunFolder.at(self._job.run.storage)
        root = Path(storage.root)
        made = [at for at in (root, *root.parents) if not os.path.lexists(at)] if storage.is_local else []
        try:
            storage.write(name, b"doctor")
            storage.read(name)
        except (OSError, InputError) as error:
            found = f"run.storage is {storage.location}, which cannot be written ({error})"
            self._checks.append(Check("storage", "failure", found, "give this user access to it, or choose another"))
            yield None
            return
        self._checks.append(Check("storage", "ok", f"{storage.location} can be written and read"))
        try:
            yield name
        finally:
            storage.delete(name)
            for folder in made:
                with suppress(OSError):  # a run has begun there meanwhile
                    folder.rmdir()

    def _measurement(self) -> _Measure | None:
        try:
            task = resolve_job(build_task(self._job.model_dump()))
        except InputError as error:
            self._checks.append(Check("data", "failure", str(error), "`raytrain-jobs check` lists every fault"))
            return None
        counts = (len(task.data.training_samples().names), len(task.data.scoring_samples("val").names))
        self._checks.append(Check("data", "ok", "{:,} training and {:,} validation samples".format(*counts)))
        values = task.job.model_dump()

        def measure(device: torch.device) -> Capacity | str:
            task = build_task(values)
            try:
                return measure_capacity(task, device)
            except Exception as error:  # as a value, since it may cross Ray
                return str(explain_fault(error, task.job))

        return measure

    def _check_this_machine(self, measure: _Measure | None) -> None:
        settings = self._job.run
        self._checks += check_machine(self._job, self._needs, "this machine", False, expects_gpus=settings.gpu is True)
        if measure and self._gpus_work:
            log.info("Taking a few steps.")
            with torch_threads(settings.local_cpus):
                self._note(measure(local_device(settings.gpu)))
            torch.cuda.empty_cache()

    @property
    def _gpus_work(self) -> bool:
        return not any(check.name in ("driver", "GPUs") and check.status == "failure" for check in self._checks)

    def _check_with_ray(self, marker: str | None, measure: _Measure | None) -> None:
        from raytrain_jobs.runtime.ray_cluster import is_private, ray_errors_explained, ray_for
        from raytrain_jobs.runtime.ray_doctor import check_nodes, workers_for

        job = self._job
        if is_here := is_private(job.run):
            self._check_this_machine(measure)
            if any(check.status == "failure" and check.name not in ("data", "storage") for check in self._checks):
                self._checks.append(Check("all-reduce", "warning", "it was not tried", "mend the failures first"))
                return
        log.info("Starting workers.")
        try:
            require_features(job.run, version("ray"))
            with ExitStack() as stack:
                stack.enter_context(quietly())
                stack.enter_context(ray_errors_explained())
                cluster = stack.enter_context(ray_for(job.run))
                if not is_here:
                    any_worker = Placement(job.run, use_gpu=False)
                    self._checks += check_nodes(
                        job, self._needs, any_worker, marker, job.data.root if measure else None
                    )
                if self._gpus_work:
                    workers = stack.enter_context(workers_for(self._placement(cluster)))
                    self._checks.append(workers.check_all_reduce())
                    if measure and not is_here:
                        log.info("Taking a few steps.")
                        self._note(workers.on_first(measure))
        except InputError as error:
            self._checks.append(_failure("Ray", error))
        except QueueTimeout as error:
            self._checks.append(Check("all-reduce", "warning", f"it was not tried. {error.problem}", "try again later"))
        except TransientError as error:
            self._checks.append(
                Check("Ray", "failure", str(error.__cause__).strip()[-300:], "see Ray's logs on the head")
            )

    def _placement(self, cluster: Cluster) -> Placement:
        """The job's workers. With no word on them, one on each GPU, or else on each node, or else two."""
        job = self._job
        if self._has_task or "workers" in self._given:
            return place(job, cluster)
        job = job.with_values({"run.workers": "auto", "run.cpus": 1 if job.run.cpus == "auto" else job.run.cpus})
        if (everything := place(job, cluster)).use_gpu:
            return everything
        spread = place(job.with_values({"run.placement_strategy": "STRICT_SPREAD"}), cluster)
        return (
            spread if spread.least > 1 else place(job.with_values({"run.workers": min(2, everything.least)}), cluster)
        )

    def _note(self, capacity: Capacity | str) -> None:
        if isinstance(capacity, str):
            self._checks.append(Check("steps", "failure", capacity, "mend that; `train` would end the same way"))
            return
        self._capacity, size, largest = capacity, self._job.micro_batch_size, capacity.largest_micro_batch_size
        fits = (
            f"the largest that fits is {largest}{', by an estimate' * capacity.is_estimate}" if largest else "none fits"
        )
        if largest and (left := math.ceil(self._job.train.batch_size / largest)) < self._job.micro_batches:
            fits += f", which leaves work for {left} worker{'s' * (left > 1)} at most"
        if capacity.peak_memory_bytes is None:
            fix = f"set train.micro_batch_size={largest}" if largest else "use smaller crops or a smaller model"
            self._checks.append(Check("steps", "failure", f"a micro-batch of {size} does not fit; {fits}", fix))
        else:
            took = f"a step takes {capacity.step_seconds:.2g} s on one worker"
            found = (
                f"{took}, and {math.ceil(capacity.peak_memory_bytes / 2**20):,} MiB at a micro-batch of {size}; {fits}"
            )
            self._checks.append(Check("steps", "ok", found))
