"""The posed vertices of a person, and the pickled arrays that data sets keep them in."""

import io
import pickle
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from raytrain_jobs.data.arrays import load_array, npy_errors
from raytrain_jobs.data.listing import entries
from raytrain_jobs.errors import InputError, explained
from raytrain_jobs.tasks.rendering.views import Pose

_ALLOWED: dict[str, tuple[str, ...]]
_ALLOWED = {"numpy": ("ndarray", "dtype"), "numpy._core.multiarray": ("_reconstruct", "scalar")}
_ALLOWED |= {"numpy._core.numeric": ("_frombuffer",), "_codecs": ("encode",)}  # as protocols 5 and 2 store bytes
_MALFORMED: tuple[type[Exception], ...]
_MALFORMED = (OSError, EOFError, LookupError, TypeError, ValueError, AttributeError, pickle.UnpicklingError)
_MALFORMED += (MemoryError, OverflowError)  # a damaged pickle may claim any length


class ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")  # NumPy 1's name
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it holds {module}.{name}, and only NumPy arrays are loaded")
        return super().find_class(module, name)


def reading(path: Path) -> AbstractContextManager[None]:
    return explained(_MALFORMED, f"Cannot read {path}", "save it as the data set does")


def load_pickled(path: Path) -> Any:
    """`numpy.load` would run whatever code the file names."""
    with reading(path), npy_errors(), path.open("rb") as file:
        major, _ = np.lib.format.read_magic(file)
        (np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0)(file)
        return ArraysOnly(file, encoding="latin1").load().item()


def posed(frame: int, vertices: Any, turn: Any, shift: Any) -> Pose:
    """`turn`, an axis times an angle, and `shift` take the body's own coordinates to the world's."""
    vertices, turn, shift = (np.array(values, np.float64) for values in (vertices, turn, shift))
    if vertices.size < 6 or not all(np.isfinite(values).all() for values in (vertices, turn, shift)):
        raise ValueError("it needs finite vertices, Rh and Th")
    rotation = Rotation.from_rotvec(turn.reshape(3)).as_matrix()
    return Pose.from_arrays(frame, vertices.reshape(-1, 3), rotation, shift.reshape(3))


class Motion:
    """A folder's vertices/N.npy, with params/N.npy as in ZJU-MoCap, or with one params.npy as in People-Snapshot."""

    def __init__(self, root: Path) -> None:
        self._root, self._fit = root, "" if (root / "vertices").is_dir() else "new_"
        self.folder = root / f"{self._fit}vertices"
        is_one_file = (root / "params.npy").is_file() and not (root / f"{self._fit}params").is_dir()
        self._all = load_pickled(root / "params.npy") if is_one_file else None

    def files(self, number: int) -> tuple[Path, Path]:
        own = f"{self._fit}params/{number}.npy" if self._all is None else "params.npy"
        return self.folder / f"{number}.npy", self._root / own

    def numbers(self) -> list[int]:
        stems = [path.stem for path in entries(self.folder) if path.suffix == ".npy"]
        if not stems or not all(stem.isdecimal() for stem in stems):
            raise InputError(
                f"{self.folder} needs a file for each pose, and no others; name them 0.npy, 1.npy and so on."
            )
        return sorted(map(int, stems))

    def pose(self, number: int, frame: int) -> Pose:
        vertices_path, parameters_path = self.files(number)
        with reading(vertices_path):
            vertices = load_array(io.BytesIO(vertices_path.read_bytes())).reshape(-1, 3)
            if len(vertices) < 2 or not np.isfinite(vertices).all():
                raise ValueError("it needs finite vertices")
        stored = load_pickled(parameters_path) if self._all is None else self._all
        with reading(parameters_path):
            if self._all is None:
                return posed(frame, vertices, stored["Rh"], stored["Th"])
            return posed(frame, vertices, np.ravel(stored["pose"][number])[:3], stored["trans"][number])
