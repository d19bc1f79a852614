"""Users' .npy files. For a damaged header NumPy lets its parser's errors through, where readers expect ValueError."""

from collections.abc import Iterator
from contextlib import contextmanager
from tokenize import TokenError
from typing import IO

import numpy as np


@contextmanager
def npy_errors() -> Iterator[None]:
    try:
        yield
    except (TokenError, SyntaxError, MemoryError, OverflowError) as error:
        raise ValueError("it is damaged") from error


def load_array(file: IO[bytes]) -> np.ndarray:
    with npy_errors():
        return np.load(file)
