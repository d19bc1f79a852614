"""The transforms JSON of Blender scenes, instant-ngp and nerfstudio."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from raytrain_jobs.config.text_files import read_json
from raytrain_jobs.data.images import upright_size
from raytrain_jobs.data.listing import IMAGE_SUFFIXES, SPLIT_SPELLINGS
from raytrain_jobs.data.registry import data_format
from raytrain_jobs.data.validation import checking, warn
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.cameras import Camera, Lens, distortion_keys
from raytrain_jobs.tasks.rendering.config import RenderDataConfig
from raytrain_jobs.tasks.rendering.views import SceneLayout, View, with_validation

Frame = dict[str, Any]
"""A frame's own entries, over those at the top of its file."""

_LEFT_OUT_SUFFIXES = ("", ".png", ".PNG", ".jpg", ".JPG", ".jpeg")
_NGP_UNITS = 0.33  # instant-ngp shrinks the world by this much


def read_frames(path: Path) -> list[Frame]:
    content = read_json(path)
    frames = content.pop("frames", None) if isinstance(content, dict) else None
    if not isinstance(frames, list) or not frames or not all(isinstance(frame, dict) for frame in frames):
        raise InputError(f'{path} has no list "frames"; give a transforms file, with a transform_matrix in each.')
    return [{k: v for part in (content, one) for k, v in part.items() if v is not None} for one in frames]


@contextmanager
def reading_frame(path: Path | str, number: int) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise InputError(f"{path}, frame {number}, has no {error}; add it.") from error
    except (TypeError, ValueError, ZeroDivisionError, OverflowError) as error:
        raise InputError(f"{path}, frame {number}, cannot be used ({error}); correct it.") from error


def frame_name(file_path: str) -> str:
    path = PurePosixPath(file_path.replace("\\", "/"))
    return str(path.with_suffix("") if path.suffix.lower() in IMAGE_SUFFIXES else path)


def frame_camera(frame: Frame, width: int, height: int) -> Camera:
    """The camera at the size that the frame states, or else at the size given."""
    width, height = round(float(frame.get("w", width))), round(float(frame.get("h", height)))
    fx = _focal_length(frame, "x", width) or _focal_length(frame, "y", height)
    if fx is None:
        raise KeyError("fl_x or camera_angle_x")
    fy = _focal_length(frame, "y", height) or fx
    model = frame.get("camera_model", "OPENCV")
    if model not in ("OPENCV", "OPENCV_FISHEYE", "PINHOLE", "SIMPLE_PINHOLE"):
        raise ValueError(f"its camera_model is {model!r}, not OPENCV or OPENCV_FISHEYE")
    fisheye = model == "OPENCV_FISHEYE" or frame.get("is_fisheye") is True
    distortion = tuple(float(frame.get(key, 0)) for key in distortion_keys(fisheye))
    # These files put pixel centres at half-integers.
    cx, cy = float(frame.get("cx", width / 2)) - 0.5, float(frame.get("cy", height / 2)) - 0.5
    pose = np.array(frame["transform_matrix"], dtype=np.float64)
    if pose.shape not in ((4, 4), (3, 4)) or not np.isfinite(pose).all() or abs(np.linalg.det(pose[:3, :3])) < 1e-12:
        raise ValueError("its transform_matrix is not a 4 x 4 pose")
    if not np.isfinite([fx, fy, cx, cy, *distortion]).all() or min(fx, fy, width, height) <= 0:
        raise ValueError("its focal length or size is not a positive number")
    return Camera.from_opengl(Lens(width, height, fx, fy, cx, cy, 0.0, distortion, fisheye), pose)


def _focal_length(frame: Frame, axis: str, size: int) -> float | None:
    if f"fl_{axis}" in frame:
        return float(frame[f"fl_{axis}"])
    if (angle := frame.get(f"camera_angle_{axis}")) is None:
        return None
    if not 0 < float(angle) < math.pi:
        raise ValueError(f"its camera_angle_{axis} is {angle}, which is no field of view in radians")
    return size / 2 / math.tan(float(angle) / 2)


def _read_views(path: Path, frames: list[Frame]) -> list[View]:
    views, missing = [], []
    for number, frame in enumerate(frames):
        with checking(path), reading_frame(path, number):
            listed = path.parent / str(frame["file_path"]).replace("\\", "/")
            spellings = (listed.with_name(listed.name + suffix) for suffix in _LEFT_OUT_SUFFIXES)
            if (image := next((file for file in spellings if file.is_file()), None)) is None:
                missing.append(listed)
                continue
            height, width = upright_size(image)
            camera = frame_camera(frame, width, height)
            if abs((lens := camera.lens).width * height / (lens.height * width) - 1) > 0.02:
                raise ValueError(f"it says {lens.width} x {lens.height}, but {image.name} is {width} x {height}")
            camera = Camera(camera.lens.resized(width, height), camera.rotation, camera.translation)
            mask = path.parent / frame["mask_path"].replace("\\", "/") if frame.get("mask_path") else None
            views.append(View(frame_name(str(frame["file_path"])), image, camera, mask))
    warn(f"{path.name} lists {len(missing)} images that are missing", missing)
    return sorted(views, key=lambda view: view.name)


@data_format("blender", tasks=["rendering"], looks_like="transforms_train.json", order=10)
def read_blender(root: Path, config: RenderDataConfig) -> SceneLayout | None:
    if not (root / "transforms_train.json").is_file():
        return None
    files = {split: root / f"transforms_{split}.json" for split in ("train", "val", "test")}
    frames = {split: read_frames(path) for split, path in files.items() if path.is_file()}
    splits = with_validation({split: _read_views(files[split], listed) for split, listed in frames.items()}, config)
    if "aabb_scale" in frames["train"][0]:  # instant-ngp's own splits use these file names too
        return SceneLayout(splits, box=_stated_box(files["train"], frames["train"][0]))
    # The NeRF scenes are seen from a distance of 4. Scenes of another size get their box from the cameras.
    if all(3.5 < np.linalg.norm(view.camera.origin) < 4.5 for view in splits["train"]):
        return SceneLayout(splits, "white", box=[[-1.5] * 3, [1.5] * 3], near=2.0)
    return SceneLayout(splits, "white")


@data_format("transforms", tasks=["rendering"], looks_like="transforms.json", order=20)
def read_transforms(root: Path, config: RenderDataConfig) -> SceneLayout | None:
    if not (path := root / "transforms.json").is_file():
        return None
    frames = read_frames(path)
    views = _read_views(path, frames)
    with reading_frame(path, 0):
        named = {split: set(map(frame_name, frames[0].get(f"{split}_filenames", []))) for split in SPLIT_SPELLINGS}
    named["train"] = named["train"] or {view.name for view in views} - named["val"] - named["test"]
    splits = {split: [view for view in views if view.name in names] for split, names in named.items()}
    return SceneLayout(with_validation(splits, config), box=_stated_box(path, frames[0]))


def _stated_box(path: Path, frame: Frame) -> list[list[float]] | None:
    with reading_frame(path, 0):
        half_side = float(frame.get("aabb_scale", 0)) / _NGP_UNITS / 2
    return [[-half_side] * 3, [half_side] * 3] if half_side > 0 else None
