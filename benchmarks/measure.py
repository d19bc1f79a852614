"""Interleaves contenders, and reports medians with their spread."""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import torch

RATE = "samples/s"
REPOSITORY = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "raytrain_jobs"]
"""It runs the package that lies in the working directory."""


@dataclass(frozen=True)
class Setting:
    folder: Path
    device: torch.device
    repeats: int
    camvid: Path | None
    lego: Path | None
    shanghaitech: Path | None = None


@dataclass(frozen=True)
class Result:
    name: str
    value: float | None
    """None where this machine cannot measure it."""
    target: float | None
    met: bool | None
    spread: list[float] = field(default_factory=list)
    detail: str = ""

    def __str__(self) -> str:
        value = "not measured" if self.value is None else f"{self.value:.3g}"
        spread = " ({:.3g} to {:.3g})".format(*self.spread) if self.spread else ""
        target = "" if self.met is None else f", target {self.target:g} {'met' if self.met else 'MISSED'}"
        return f"{self.name}: {value}{spread}{target}. {self.detail}"


def summary(
    name: str, values: Sequence[float], least: float | None = None, most: float | None = None, detail: str = ""
) -> Result:
    value = median(values)
    met = value >= least if least is not None else value <= most if most is not None else None
    return Result(
        name,
        value,
        most if least is None else least,
        met,
        [min(values), max(values)] if len(values) > 1 else [],
        detail,
    )


def ratio(name: str, above: Sequence[float], below: Sequence[float], unit: str, **bound: float) -> Result:
    """Each round gives one ratio, so that a slow moment of the machine hits both sides."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return summary(name, ratios, **bound, detail=f"{median(above):.4g} against {median(below):.4g} {unit}")


def interleave(contenders: dict[str, Callable], repeats: int) -> dict[str, list]:
    results = {name: [] for name in contenders}
    for number in range(repeats):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def now() -> float:
    """With the GPU's queue empty."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.time()


def peak_mib(command: list[str]) -> tuple[float, str]:
    """And the command's output. Linux starts a process's peak at its parent's, so a small process goes between."""
    between = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    between += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, end='')"
    output, _, peak = subprocess.check_output([sys.executable, "-c", between, *command], text=True).rpartition("\n")
    return int(peak) / (2**20 if sys.platform == "darwin" else 2**10), output


def release(commit: str, folder: Path) -> Path:
    """A folder that holds the package as it was. It needs the repository's history."""
    archive = folder / f"{commit}.tar"
    subprocess.run(["git", "archive", "-o", archive, commit, "raytrain_jobs"], cwd=REPOSITORY, check=True)
    shutil.unpack_archive(archive, folder / commit)
    return folder / commit
