import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.gpu.stand_in import stand_in, why_unavailable


def _call(device, function, arguments):
    with device():
        return function(*arguments)


@pytest.fixture(scope="session")
def _process(_own_cache):
    if reason := why_unavailable():
        pytest.skip(reason)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, [1]) as process:
        yield process


@pytest.fixture
def on_stand_in(_process):
    """Calls a module's function on the stand-in GPU, in one process that all these tests share."""
    return lambda function, *arguments, device=stand_in: _process.submit(_call, device, function, arguments).result()
