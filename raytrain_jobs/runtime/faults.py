"""Tells a lost machine, which is worth a restart, from a fault that would only happen again."""

import errno
import traceback
from pathlib import Path

import torch

from raytrain_jobs.config.job import Job
from raytrain_jobs.errors import InputError, PassingError, RunError

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
# Gloo and the data loader raise plain RuntimeErrors when another process goes away.
_LOST_PROCESS_SIGNS = ("/gloo/", "NCCL error", "killed by signal", "exited unexpectedly", "uncorrectable ECC")


def is_lost_machine(error: Exception) -> bool:
    if isinstance(error, OSError):  # storage and networks have bad moments
        lasting = isinstance(error, FileNotFoundError | PermissionError) or error.errno in _DISK_FULL
        return not lasting
    if isinstance(error, torch.distributed.DistError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _LOST_PROCESS_SIGNS)


def memory_advice(job: Job) -> str:
    sizes = [key for key in job.inference_keys if key in ("model.window", "model.chunk")]
    in_validation = f", or {sizes[0]} if it happened in validation" if sizes else ""
    return (
        f"lower train.micro_batch_size (now {job.micro_batch_size}){in_validation}. "
        "A run that already has a checkpoint then needs --fresh"
    )


def explain_fault(error: Exception, job: Job) -> InputError | RunError:
    """The error to show for an exception in the loop."""
    if isinstance(error, InputError | RunError):
        return error
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return RunError(f"Out of memory; {memory_advice(job)}.")
    if isinstance(error, OSError) and error.errno in _DISK_FULL:
        return PassingError(
            f"The disk is full ({error}). The previous checkpoint is whole: free some space in run.storage "
            "and the temporary folder, and run the same command again."
        )
    place = traceback.extract_tb(error.__traceback__)[-1]
    kind = PassingError if is_lost_machine(error) else RunError
    return kind(f"{type(error).__name__}: {error} (at {Path(place.filename).name}, line {place.lineno})")
