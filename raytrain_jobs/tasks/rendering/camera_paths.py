"""The cameras of a video: a smooth path through the training cameras, or one from nerfstudio's viewer."""

import logging
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation, Slerp

from raytrain_jobs.config.text_files import read_json
from raytrain_jobs.errors import InputError, explained
from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.lenses import Lens

log = logging.getLogger(__name__)

FRAME_RATE = 30
MOST_SIDE, MOST_SECONDS = 8192, 3600
NORMALISATION_FILE = "dataparser_transforms.json"
_MALFORMED = (KeyError, TypeError, ValueError, ArithmeticError, AttributeError)


class Film(NamedTuple):
    cameras: list[Camera]
    rate: float = FRAME_RATE


def pinhole(width: int, height: int, focal: float) -> Lens:
    return Lens(width, height, focal, focal, (width - 1) / 2, (height - 1) / 2)


def through(cameras: list[Camera], focus: np.ndarray, lens: Lens, count: int) -> list[Camera]:
    """At an even pace, with the shake of a hand smoothed away."""
    origins, rotations = np.array([one.origin for one in cameras]), np.array([one.rotation for one in cameras])
    # A turn counts as the way that it moves the view.
    places = np.hstack([origins / (np.linalg.norm(origins.std(axis=0)) or 1), rotations[:, 2]])
    order = _tour(cdist(places, places)) if len(cameras) > 1 else np.zeros(2, int)
    stops = np.cumsum([0, *np.linalg.norm(np.diff(places[order], axis=0), axis=1) + 1e-9])
    times = np.linspace(0, stops[-1], count)
    # What is interpolated is the point that they look at. Across a gap, a straight way would lead through the subject.
    depths = ((focus - origins) * rotations[:, 2]).sum(axis=1, keepdims=True).clip(min=0)
    targets = np.hstack([origins + depths * rotations[:, 2], depths])
    path = np.column_stack([np.interp(times, stops, along) for along in targets[order].T])
    turns = Slerp(stops, Rotation.from_matrix(rotations[order]))(times).as_matrix()
    blur = count / max(10, len(cameras))
    path, turns = (gaussian_filter1d(values, blur, axis=0, mode="nearest") for values in (path, turns))
    left, _, right = np.linalg.svd(turns)
    turns = left @ right  # the nearest rotations
    origins = path[:, :3] - path[:, 3:] * turns[:, 2]
    return [Camera(lens, turn, -turn @ origin) for turn, origin in zip(turns, origins, strict=True)]


def _tour(distances: np.ndarray) -> np.ndarray:
    """The order of the views, which is a video's. If that is a zigzag, a short way through them all, by 2-opt."""
    padded, order = np.pad(distances, (0, 1)), np.arange(-1, len(distances) + 1).clip(max=len(distances))

    def length() -> float:
        return padded[order[:-1], order[1:]].sum()

    as_listed, before = length(), math.inf
    while length() < 0.99 * before:
        before = length()
        for first in range(1, len(order) - 2):
            lasts, nexts, (previous, own) = order[first:-1], order[first + 1 :], order[first - 1 : first + 1]
            last = first + (padded[previous, lasts] + padded[own, nexts] - padded[lasts, nexts]).argmin()
            order[first : last + 1] = order[first : last + 1][::-1].copy()
    return order[1:-1] if length() < as_listed / 2 else np.arange(len(distances))


def is_camera_path(path: Path) -> bool:
    return path.is_file() and isinstance(content := read_json(path), dict) and "camera_path" in content


def read_camera_path(path: Path, applied: dict[str, Any]) -> Film:
    """In the coordinates of the data. `applied` is the top of the data's transforms.json, if it has one."""
    content, (to_data, scale) = read_json(path), _denormalisation(path.with_name(NORMALISATION_FILE), applied)
    with explained(_MALFORMED, f"Cannot read the camera path {path}", "export it again from nerfstudio's viewer"):
        if (kind := content.get("camera_type", "perspective")).lower() != "perspective":
            raise InputError(f"{path} has the camera_type {kind}; set it to perspective.")
        if content.get("crop"):
            log.warning("The crop in %s is not applied.", path)
        width, height, cameras = int(content["render_width"]), int(content["render_height"]), list[Camera]()
        for entry in content["camera_path"]:
            pose, angle = np.array(entry["camera_to_world"], np.float64).reshape(4, 4), math.radians(entry["fov"])
            if not (0 < angle < math.pi and np.isfinite(pose).all() and np.linalg.det(pose[:3, :3]) > 1e-12):
                raise ValueError(f"camera {len(cameras)} has no pose, or no fov between 0 and 180 degrees")
            pose[:3, 3], pose[3] = pose[:3, 3] / scale, (0, 0, 0, 1)
            cameras.append(Camera.from_opengl(pinhole(width, height, height / 2 / math.tan(angle / 2)), to_data @ pose))
        rate = len(cameras) / content["seconds"] if "seconds" in content else float(content.get("fps", FRAME_RATE))
        if not (cameras and 0.01 <= rate <= 1000 and 0 < min(width, height) <= max(width, height) <= MOST_SIDE):
            raise ValueError(f"it needs cameras, a length in seconds, and sides of 1 to {MOST_SIDE} pixels")
    return Film(cameras, rate)


def _denormalisation(path: Path, applied: dict[str, Any]) -> tuple[np.ndarray, float]:
    """nerfstudio centres, turns and scales a scene, and records that from the poses as COLMAP had them."""
    if not path.is_file():
        log.warning(
            "The camera path is taken to be in the coordinates of the data. If it was drawn on a nerfstudio run, "
            "copy that run's %s beside it.",
            path.name,
        )
        return np.eye(4), 1.0

    def square(rows: Any) -> np.ndarray:
        return np.vstack([np.array(rows, np.float64)[:3], [0, 0, 0, 1]])

    with explained(_MALFORMED, f"Cannot read {path}", "copy it again from the nerfstudio run"):
        stored = read_json(path)
        to_data = square(applied.get("applied_transform", np.eye(4))) @ np.linalg.inv(square(stored["transform"]))
        if not (
            0 < (scale := stored["scale"] / applied.get("applied_scale", 1)) < math.inf and np.isfinite(to_data).all()
        ):
            raise ValueError("it needs finite numbers, and a positive scale")
    log.info("The camera path is taken out of nerfstudio's coordinates by %s.", path)
    return to_data, scale
