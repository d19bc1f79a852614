"""ZJU-MoCap: calibrated cameras around a moving person, with posed vertices for each frame."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.cameras import Camera, Lens
from raytrain_jobs.tasks.rendering.config import Data
from raytrain_jobs.tasks.rendering.records import Layout, Pose, View
from raytrain_jobs.vision.images import upright_size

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
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, LookupError, TypeError, ValueError, AttributeError, pickle.UnpicklingError) as error:
        raise InputError(f"Cannot read {path} ({error!r}); save it as ZJU-MoCap does.") from error


def load_pickled(path: Path) -> Any:
    """`numpy.load` would run whatever code the file names."""
    with _reading(path), path.open("rb") as file:
        major, _ = np.lib.format.read_magic(file)
        (np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0)(file)
        return _ArraysOnly(file, encoding="latin1").load().item()


def read_zju_mocap(root: Path, config: Data) -> Layout:
    path = root / "annots.npy"
    annotations = load_pickled(path)
    with _reading(path):
        frames = [[PurePosixPath(name) for name in frame["ims"]] for frame in annotations["ims"]]
        count = len(annotations["cams"]["K"])
        if not frames or any(len(frame) != count for frame in frames):
            raise ValueError(f"not every frame lists {count} images")
    first, last = config.frames or (0, len(frames) - 1)
    if not first <= last < len(frames):
        raise InputError(f"data.frames is {config.frames}; give [first, last], from 0 to {len(frames) - 1}.")
    training = config.train_cameras or list(range(0, count, max(2, -(-count // 4))))
    if max(training) >= count or len(set(training)) == count:
        raise InputError(f"data.train_cameras is {training}; name some, but not all, of 0 to {count - 1}.")

    with _reading(path):
        cameras = [_camera(annotations["cams"], number, root / frames[first][number]) for number in range(count)]
    splits: dict[str, list[View]] = {"train": [], "val": []}
    for frame, images in enumerate(frames[first : last + 1]):
        pose = _pose(root, images[0], frame)
        for number, image in enumerate(images):
            if number in training or frame % config.val_frame_step == 0:
                name, mask = f"frame{first + frame:04d}_view{number:04d}", _mask(root, image)
                splits["train" if number in training else "val"].append(
                    View(name, root / image, cameras[number], mask, pose)
                )
    return Layout(splits, near=0.0)


def _camera(calibration: dict[str, Any], number: int, image: Path) -> Camera:
    matrix, rotation, translation, distortion = (np.array(calibration[key][number], np.float64) for key in "KRTD")
    height, width = upright_size(image)
    lens = Lens.from_matrix(matrix.reshape(3, 3), width, height, tuple(distortion.reshape(5).tolist()))
    return Camera(lens, rotation.reshape(3, 3), translation.reshape(3) / 1000)


def _mask(root: Path, image: PurePosixPath) -> Path:
    return root / ("mask_cihp" if (root / "mask_cihp").is_dir() else "mask") / image.with_suffix(".png")


def _pose(root: Path, image: PurePosixPath, frame: int) -> Pose:
    # Subjects 313 and 315 have the frame's number in the fifth field of a long name.
    with _reading(root / image):
        file = f"{int(image.stem if image.stem.isdigit() else image.stem.split('_')[4])}.npy"
    fit = "" if (root / "vertices").is_dir() else "new_"
    vertices_path, parameters_path = root / f"{fit}vertices" / file, root / f"{fit}params" / file
    with _reading(vertices_path):
        vertices = np.load(vertices_path).reshape(-1, 3)
        if len(vertices) < 2 or not np.isfinite(vertices).all():
            raise ValueError("it needs finite vertices")
    parameters = load_pickled(parameters_path)
    with _reading(parameters_path):
        rotation = Rotation.from_rotvec(np.array(parameters["Rh"]).reshape(3)).as_matrix()
        translation = np.array(parameters["Th"]).reshape(3)
    return Pose(frame, *(torch.tensor(values, dtype=torch.float32) for values in (vertices, rotation, translation)))
