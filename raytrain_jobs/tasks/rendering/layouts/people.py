"""What ZJU-MoCap and EasyMocap share: calibrated cameras around a moving person, with posed vertices."""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from raytrain_jobs.engine.findings import assume, checking
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.config import Data
from raytrain_jobs.tasks.rendering.records import Layout, Pose, View
from raytrain_jobs.vision.layouts import child

_ALLOWED = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")  # NumPy 1's name
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it holds {module}.{name}, and only NumPy arrays are loaded")
        return super().find_class(module, name)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, LookupError, TypeError, ValueError, AttributeError, pickle.UnpicklingError) as error:
        raise InputError(f"Cannot read {path} ({error!r}); save it as ZJU-MoCap does.") from error


def load_pickled(path: Path) -> Any:
    """`numpy.load` would run whatever code the file names."""
    with reading(path), path.open("rb") as file:
        major, _ = np.lib.format.read_magic(file)
        (np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0)(file)
        return _ArraysOnly(file, encoding="latin1").load().item()


def read_sequence(root: Path, frames: list[list[PurePosixPath]], cameras: list[Camera], config: Data) -> Layout:
    """`frames` has each camera's image. Without vertices, the first frame in use is a still scene."""
    count, has_poses = len(cameras), any((root / name).is_dir() for name in ("vertices", "new_vertices"))
    first, last = config.frames or (0, len(frames) - 1)
    if not first <= last < len(frames):
        raise InputError(f"data.frames is {config.frames}; give [first, last], from 0 to {len(frames) - 1}.")
    training = config.train_cameras or list(range(0, count, max(2, -(-count // 4))))
    if max(training) >= count or len(set(training)) == count:
        raise InputError(f"data.train_cameras is {training}; name some, but not all, of 0 to {count - 1}.")

    if not has_poses:
        assume(f"{root} has no vertices/ folder, so frame {first} is taken as a still scene (data.frames).")
        last = first
    splits: dict[str, list[View]] = {"train": [], "val": []}
    for frame, images in enumerate(frames[first : last + 1]):
        with checking(root / images[0]):
            pose = _pose(root, images[0], frame) if has_poses else None
            for number, image in enumerate(images):
                if number in training or frame % config.val_frame_step == 0:
                    name, mask = f"frame{first + frame:04d}_view{number:04d}", _mask(root, image) if pose else None
                    splits["train" if number in training else "val"].append(
                        View(name, root / image, cameras[number], mask, pose)
                    )
    return Layout(splits, near=0.0 if has_poses else None)


def _mask(root: Path, image: PurePosixPath) -> Path:
    folder = child(root, "mask_cihp", "mask", "masks") or root / "mask_cihp"
    beside = folder / image.with_suffix(".png")
    return (
        beside
        if beside.is_file() or image.parts[0] != "images"
        else folder.joinpath(*image.with_suffix(".png").parts[1:])
    )


def _pose(root: Path, image: PurePosixPath, frame: int) -> Pose:
    # Subjects 313 and 315 have the frame's number in the fifth field of a long name.
    with reading(root / image):
        file = f"{int(image.stem if image.stem.isdigit() else image.stem.split('_')[4])}.npy"
    fit = "" if (root / "vertices").is_dir() else "new_"
    vertices_path, parameters_path = root / f"{fit}vertices" / file, root / f"{fit}params" / file
    with reading(vertices_path):
        vertices = np.load(io.BytesIO(vertices_path.read_bytes())).reshape(-1, 3)
        if len(vertices) < 2 or not np.isfinite(vertices).all():
            raise ValueError("it needs finite vertices")
    parameters = load_pickled(parameters_path)
    with reading(parameters_path):
        rotation = Rotation.from_rotvec(np.array(parameters["Rh"]).reshape(3)).as_matrix()
        translation = np.array(parameters["Th"]).reshape(3)
    return Pose(frame, *(torch.tensor(values, dtype=torch.float32) for values in (vertices, rotation, translation)))
