"""Random draws are a function of the seed and a position in the run, never of a worker."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch


class Purpose(IntEnum):
    """Stored runs depend on these numbers."""

    WEIGHTS = 0
    ORDER = 1
    SAMPLE = 2
    FORWARD = 3
    ADAPT = 4
    SCORING = 5


def derive_seed(seed: int, purpose: Purpose, *position: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=(purpose, *position)).generate_state(1)[0])


def seed_generators(seed: int, purpose: Purpose, *position: int, device: torch.device | None = None) -> None:
    derived = derive_seed(seed, purpose, *position)
    torch.default_generator.manual_seed(derived)
    np.random.seed(derived)
    random.seed(derived)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(derived)


@contextmanager
def restored_generators(device: torch.device) -> Iterator[None]:
    """Leaves the calling program's random state as it was."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
