"""ZJU-MoCap: annots.npy has the cameras and lists the images."""

from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from raytrain_jobs.tasks.rendering.cameras import Camera, Lens
from raytrain_jobs.tasks.rendering.config import Data
from raytrain_jobs.tasks.rendering.layouts.people import load_pickled, read_sequence, reading
from raytrain_jobs.tasks.rendering.records import Layout
from raytrain_jobs.vision.images import upright_size


def read(root: Path, config: Data) -> Layout | None:
    if not (path := root / "annots.npy").is_file():
        return None
    annotations = load_pickled(path)
    with reading(path):
        frames = [[PurePosixPath(name) for name in frame["ims"]] for frame in annotations["ims"]]
        count = len(annotations["cams"]["K"])
        if not frames or any(len(frame) != count for frame in frames):
            raise ValueError(f"not every frame lists {count} images")
        sized = frames[min(config.first_frame, len(frames) - 1)]
        cameras = [_camera(annotations["cams"], number, root / sized[number]) for number in range(count)]
    return read_sequence(root, frames, cameras, config)


def _camera(calibration: dict[str, Any], number: int, image: Path) -> Camera:
    matrix, rotation, translation, distortion = (np.array(calibration[key][number], np.float64) for key in "KRTD")
    height, width = upright_size(image)
    lens = Lens.from_matrix(matrix.reshape(3, 3), width, height, tuple(distortion.reshape(5).tolist()))
    return Camera(lens, rotation.reshape(3, 3), translation.reshape(3) / 1000)
