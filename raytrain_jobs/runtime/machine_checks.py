"""What `doctor` checks on one machine. It needs no Ray."""

import os
import platform
import resource
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from raytrain_jobs.config.job import Job, local_cores
from raytrain_jobs.data.cache import cache_folder
from raytrain_jobs.engine.loading import loader_processes
from raytrain_jobs.engine.worker import native_precision
from raytrain_jobs.errors import InputError
from raytrain_jobs.runtime import node_survey
from raytrain_jobs.runtime.requirements import Installed, Needs, install_command
from raytrain_jobs.storage.folder import RunFolder

_GIB = 2**30
_LEAST_DRIVER = {11: 450, 12: 525, 13: 580}
"""By CUDA's major version."""
_LEAST_SHARED_MEMORY = _GIB // 2
_LEAST_DISK, _AMPLE_DISK = _GIB, 10 * _GIB
_LEAST_OPEN_FILES, _AMPLE_OPEN_FILES = 1024, 8192
_SHOWN_LIBRARIES = ("ray", "torch", "torchvision", "numpy")
_OTHER_TORCH = "install a build of torch for this GPU and driver, from https://pytorch.org/get-started/locally/"
_SEE_GPUS = (
    "in a container, pass the GPUs in (docker run --gpus all, NVIDIA_VISIBLE_DEVICES=all, or a limit of "
    "nvidia.com/gpu); on GKE add /usr/local/nvidia/lib64 to LD_LIBRARY_PATH; else install NVIDIA's driver"
)


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "failure"]
    found: str
    fix: str | None = None
    node: str | None = None
    """None for what concerns all nodes."""


class _Card(NamedTuple):
    name: str
    driver: str
    capability: str


def check_machine(job: Job, needs: Needs | None, node: str, is_shared: bool, expects_gpus: bool) -> list[Check]:
    """On a shared node it opens no GPU, which would take memory from other people's jobs."""
    gpus = list(_gpus(job, expects_gpus, is_shared))
    on_gpu = job.run.gpu is not False and torch.cuda.is_available() and all(gpu.status == "ok" for gpu in gpus)
    device = torch.device("cuda" if on_gpu else "cpu")
    checks = [_versions(needs), *gpus, _bf16(job, device), _shared_memory(job, device), _open_files(), *_disks(job)]
    return [replace(check, node=node) for check in checks]


def _versions(needs: Needs | None) -> Check:
    names = [*_SHOWN_LIBRARIES, *(needs.distributions if needs else ())]
    here = Installed(**node_survey.installed(names, needs.modules if needs else []))
    problems, wanted = needs.lacking(here) if needs else ([], [])
    if problems:
        return Check("versions", "failure", "; ".join(problems), install_command(wanted))
    shown = (f"{name} {here.versions[name]}" for name in _SHOWN_LIBRARIES if name in here.versions)
    return Check("versions", "ok", ", ".join([f"Python {here.python}", *shown]))


def _gpus(job: Job, expects_gpus: bool, is_shared: bool) -> Iterator[Check]:
    severity: Literal["warning", "failure"] = "warning" if job.run.gpu is False else "failure"
    try:
        cards = _cards()
    except (subprocess.SubprocessError, OSError) as error:
        said = (getattr(error, "stdout", None) or str(error)).strip().splitlines()[0]
        # Images for GPU machines also run on others, where their nvidia-smi finds no driver.
        severity = severity if expects_gpus or "mismatch" in said else "warning"
        fix = "if this machine has a GPU, reboot it after a driver update, or reinstall NVIDIA's driver"
        yield Check("driver", severity, f"nvidia-smi fails: {said}", fix)
        return
    if cards:
        problem = _driver_problem(cards)
        found = f"{cards[0].driver}, for torch's CUDA {torch.version.cuda}"
        yield Check("driver", severity, *problem) if problem else Check("driver", "ok", found)
        if problem:
            return
    if torch.cuda.is_available():
        yield _usable_gpus(severity, is_shared)
    elif cards and (hidden := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
        found = f"CUDA_VISIBLE_DEVICES is {hidden!r}, which hides {len(cards)} {cards[0].name}"
        yield Check("GPUs", severity if expects_gpus else "warning", found, "unset it, to train on them")
    elif cards:
        found = f"the driver has {len(cards)} {cards[0].name}, but torch finds none"
        yield Check("GPUs", severity, found, f"check CUDA_VISIBLE_DEVICES; {_SEE_GPUS}")
    elif expects_gpus:
        yield Check("GPUs", severity, "a GPU is expected here, but there is no NVIDIA driver", _SEE_GPUS)
    else:
        yield Check("GPUs", "ok", f"none; training uses its {local_cores()} cores")


def _cards() -> list[_Card]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    lines = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines()
    return [_Card(*(part.strip() for part in line.rsplit(",", 2))) for line in lines if line.count(",") >= 2]


def _driver_problem(cards: list[_Card]) -> tuple[str, str] | None:
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA, so it cannot use the {cards[0].name}", _OTHER_TORCH
    built = [int("".join(filter(str.isdigit, name))) for name in torch.cuda.get_arch_list()]
    for card in cards:
        if built and card.capability.replace(".", "").isdigit() and int(card.capability.replace(".", "")) < min(built):
            least = f"this torch needs {min(built) / 10}"
            return f"the {card.name} has compute capability {card.capability}, and {least}", _OTHER_TORCH
    needed = _LEAST_DRIVER.get(int(torch.version.cuda.partition(".")[0]), 0)
    # With NVIDIA's forward compatibility package, an older driver does work.
    if int(cards[0].driver.partition(".")[0]) < needed and not torch.cuda.is_available():
        found = f"the driver is {cards[0].driver}, and torch's CUDA {torch.version.cuda} needs {needed} or later"
        return found, f"update the driver, or {_OTHER_TORCH}"
    return None


def _usable_gpus(severity: Literal["warning", "failure"], is_shared: bool) -> Check:
    count = torch.cuda.device_count()
    for index in () if is_shared else range(count):
        try:
            ones = torch.ones(8, 8, device=torch.device("cuda", index))
            (ones @ ones).cpu()
        except RuntimeError as error:
            fix = "see what holds it with nvidia-smi, or leave it out of CUDA_VISIBLE_DEVICES"
            return Check("GPUs", severity, f"GPU {index} cannot compute: {str(error).splitlines()[0]}", fix)
    return Check("GPUs", "ok", f"{count} {torch.cuda.get_device_name(0)}")


def _bf16(job: Job, device: torch.device) -> Check:
    native, kind = native_precision(device), "GPU" if device.type == "cuda" else f"{platform.machine()} CPU"
    if native == "bf16":
        return Check("bf16", "ok", f"this {kind} has it")
    if job.train.precision == "bf16":
        found = f"train.precision is bf16, which this {kind} only emulates, slowly"
        return Check("bf16", "warning", found, f"set train.precision=auto, which is {native} here")
    return Check("bf16", "ok", f"this {kind} lacks it, so train.precision: auto is {native}")


def _shared_memory(job: Job, device: torch.device) -> Check:
    if not Path("/dev/shm").is_dir():
        return Check("/dev/shm", "ok", "this system needs none")
    free = shutil.disk_usage("/dev/shm").free
    if free >= _LEAST_SHARED_MEMORY:
        return Check("/dev/shm", "ok", f"{free / _GIB:.1f} GiB free")
    is_used = device.type == "cuda" or loader_processes(job, device, job.run.local_cpus)
    found = f"{free / 2**20:.0f} MiB free, too little for loader processes, NCCL and Ray's object store"
    fix = "enlarge it: docker run --shm-size=8g, or on Kubernetes mount an emptyDir with medium: Memory there"
    return Check("/dev/shm", "failure" if is_used else "warning", found, fix)


def _open_files() -> Check:
    """Ray raises the soft limit to the hard one, and a run in this process does not."""
    soft, hard = (2**20 if limit < 0 else limit for limit in resource.getrlimit(resource.RLIMIT_NOFILE))
    found, beyond = f"the limit is {soft}, and can be raised to {hard}", "docker run --ulimit nofile=65536:65536"
    if hard < _AMPLE_OPEN_FILES:
        fix = f"raise the hard limit: in /etc/security/limits.conf, or with {beyond}"
        return Check("open files", "failure" if hard < _LEAST_OPEN_FILES else "warning", found, fix)
    if soft < _LEAST_OPEN_FILES:
        return Check("open files", "warning", found, f"run `ulimit -n {_AMPLE_OPEN_FILES}` first")
    return Check("open files", "ok", found)


def _disks(job: Job) -> Iterator[Check]:
    places = {"the temporary folder": (Path(tempfile.gettempdir()), "TMPDIR")}
    try:
        places["the cache"] = (cache_folder(), "RAYTRAIN_JOBS_CACHE")
    except (InputError, OSError) as error:
        yield Check(
            "disk", "failure", f"the cache cannot be used: {error}", "set RAYTRAIN_JOBS_CACHE to another folder"
        )
    if (storage := RunFolder.at(job.run.storage)).is_local:
        root = Path(storage.root)
        places["the runs"] = (next(at for at in (root, *root.parents) if os.path.exists(at)), "run.storage")  # noqa: PTH110
    free = {use: shutil.disk_usage(path).free for use, (path, _) in places.items()}
    for use in (short := [use for use in places if free[use] < _AMPLE_DISK]):
        path, setting = places[use]
        found, fix = (
            f"{free[use] / _GIB:.1f} GiB free for {use}, in {path}",
            f"free some, or set {setting} to another disk",
        )
        yield Check("disk", "failure" if free[use] < _LEAST_DISK else "warning", found, fix)
    if not short:
        yield Check("disk", "ok", f"{min(free.values()) / _GIB:.0f} GiB free")
