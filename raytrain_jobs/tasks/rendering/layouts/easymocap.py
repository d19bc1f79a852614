"""EasyMocap: intri.yml and extri.yml, in OpenCV's dialect of YAML, and a folder of frames for each camera."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from raytrain_jobs.config.text import read_text
from raytrain_jobs.config.yaml import MOST_BYTES, parse_yaml
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.cameras import Camera, Lens
from raytrain_jobs.tasks.rendering.config import Data
from raytrain_jobs.tasks.rendering.layouts.people import read_sequence
from raytrain_jobs.tasks.rendering.records import Layout
from raytrain_jobs.vision.images import find_images, upright_size
from raytrain_jobs.vision.layouts import child


def read(root: Path, config: Data) -> Layout | None:
    intrinsics, extrinsics = child(root, "intri.yml"), child(root, "extri.yml")
    if not intrinsics or not extrinsics:
        return None
    inner, outer = _Calibration(intrinsics), _Calibration(extrinsics)
    films = []
    for name in inner.names():
        folder = child(child(root, "images"), name) or child(root, name)
        if not folder or not (images := find_images(folder)):
            raise InputError(
                f"{intrinsics} names the camera {name}, which has no images in {root / 'images' / name}; add them."
            )
        films.append(images)
    if len({len(images) for images in films}) != 1:
        raise InputError(f"The cameras in {root} have {[len(images) for images in films]} frames; give each the same.")
    cameras = [_camera(name, inner, outer, images[0]) for name, images in zip(inner.names(), films, strict=True)]
    frames = [[PurePosixPath(*image.relative_to(root).parts) for image in frame] for frame in zip(*films, strict=True)]
    return read_sequence(root, frames, cameras, config)


class _Calibration:
    def __init__(self, path: Path) -> None:
        text = re.sub(r"^\s*%YAML.*|!!opencv-matrix", "", read_text(path, MOST_BYTES))
        values = parse_yaml(re.sub(r"(?m)^(\s*- *)(\d+) *$", r'\1"\2"', text), str(path))  # a camera may be called 01
        self._path, self.values = path, values if isinstance(values, dict) else dict[str, Any]()

    def names(self) -> list[str]:
        if not isinstance(self.values.get("names"), list):
            raise InputError(f"{self._path} has no list of names; calibrate with EasyMocap again.")
        return [str(name) for name in self.values["names"] if name != "none"]

    def matrix(self, key: str, *sizes: int) -> np.ndarray:
        try:
            values = np.array(self.values[key]["data"], np.float64)
        except (KeyError, TypeError, ValueError):
            values = np.zeros(0)
        if values.size not in sizes or not np.isfinite(values).all():
            raise InputError(f"{self._path} has no matrix {key} of {sizes[0]} numbers; add it.")
        return values.ravel()


def _camera(name: str, inner: _Calibration, outer: _Calibration, image: Path) -> Camera:
    height, width = upright_size(image)
    distortion = tuple(inner.matrix(f"dist_{name}", 5, 4).tolist())
    lens = Lens.from_matrix(inner.matrix(f"K_{name}", 9).reshape(3, 3), width, height, distortion)
    if f"R_{name}" in outer.values:
        rotation = Rotation.from_rotvec(outer.matrix(f"R_{name}", 3)).as_matrix()
    else:
        rotation = outer.matrix(f"Rot_{name}", 9).reshape(3, 3)
    return Camera(lens, rotation, outer.matrix(f"T_{name}", 3))
