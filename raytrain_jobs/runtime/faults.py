"""Tells a lost machine, which is worth a restart, from a fault that would only happen again."""

import errno
import socket
import sysconfig
import traceback
from pathlib import Path

import torch

from raytrain_jobs.config.job import Job
from raytrain_jobs.errors import InputError, RunError, TransientError

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_NETWORK_DOWN = (errno.ESTALE, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENOTCONN)
_LIBRARIES = (str(Path(__file__).parent.parent), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
# Gloo and the data loader raise plain RuntimeErrors when another process goes away.
_LOST_PROCESS_SIGNS = ("/gloo/", "NCCL error", "killed by signal", "exited unexpectedly")
# CUDA's words for a GPU that has failed or is taken. An illegal address or a failed assertion is the job's own fault.
_FAILED_GPU_SIGNS = (
    "uncorrectable ecc",
    "nvlink",
    "busy or unavailable",
    "cuda error: unknown error",
    "cuda unknown error",
    "cuda driver error: unknown error",
)


def is_lost_machine(error: Exception) -> bool:
    if isinstance(error, OSError):
        return _is_network_fault(error)
    if isinstance(error, torch.distributed.DistError):
        return True
    said = str(error) if isinstance(error, RuntimeError) else ""
    return any(sign in said for sign in _LOST_PROCESS_SIGNS) or any(sign in said.lower() for sign in _FAILED_GPU_SIGNS)


def _is_network_fault(error: BaseException | None) -> bool:
    """Any other OSError, such as Pillow's for a broken file, would happen again. HTTP clients wrap the cause."""
    while error is not None:
        if isinstance(error, ConnectionError | TimeoutError | socket.gaierror):
            return True
        if isinstance(error, OSError) and error.errno in _NETWORK_DOWN:
            return True
        error = error.__cause__ or error.__context__
    return False


def _frames(error: BaseException) -> list[traceback.FrameSummary]:
    return [*traceback.extract_tb(error.__traceback__), *getattr(error, "remote_frames", ())]


def whole_traceback(error: BaseException) -> str:
    """With the frames of a loader process, if it came from one."""
    remote = traceback.format_list(getattr(error, "remote_frames", []))
    return "".join([*traceback.format_exception(error), *(["In the loader process:\n", *remote] if remote else [])])


def own_frame(error: BaseException) -> traceback.FrameSummary | None:
    """The last place in the user's own code that the error passed."""
    for frame in reversed(_frames(error)):
        if not frame.filename.startswith("<") and not any(map(Path(frame.filename).is_relative_to, _LIBRARIES)):
            return frame
    return None


def describe(error: Exception) -> str:
    place = own_frame(error) or _frames(error)[-1]
    said = f"{type(error).__name__}: {error} (at {Path(place.filename).name}, line {place.lineno})"
    return " ".join([said, *getattr(error, "__notes__", [])])


def memory_advice(job: Job, is_training: bool = True) -> str:
    sizes = [key for key in job.inference_keys if key in ("model.window", "model.chunk")]
    if not is_training:
        return f"add a lower {sizes[0]} to the command" if sizes else "use smaller inputs, or a machine with more"
    in_validation = f", or {sizes[0]} if it happened in validation" if sizes else ""
    advice = f"lower train.micro_batch_size (now {job.micro_batch_size}){in_validation}"
    return f"{advice}. A run that already has a checkpoint then needs --fresh"


def explain_fault(error: Exception, job: Job, is_training: bool = True) -> InputError | RunError:
    """The error to show for an exception in the loop."""
    if isinstance(error, InputError | RunError):
        return error
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return RunError(f"Out of memory; {memory_advice(job, is_training)}.")
    if isinstance(error, OSError) and error.errno in _DISK_FULL:
        return TransientError(
            f"The disk is full ({error}). The previous checkpoint is whole: free some space in run.storage "
            "and the temporary folder, and run the same command again."
        )
    return (TransientError if is_lost_machine(error) else RunError)(describe(error))
