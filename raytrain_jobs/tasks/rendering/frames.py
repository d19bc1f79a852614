"""The frames of a transforms file, and the camera that each gives, as instant-ngp and nerfstudio mean it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from raytrain_jobs.config.text_files import read_json
from raytrain_jobs.data.listing import IMAGE_SUFFIXES
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.cameras import Camera, from_convention
from raytrain_jobs.tasks.rendering.config import RenderDataConfig
from raytrain_jobs.tasks.rendering.lenses import Lens
from raytrain_jobs.tasks.rendering.projections import COEFFICIENTS, GENERAL_MODEL

Frame = dict[str, Any]
"""A frame's own entries, over those at the top of its file."""

_USUAL_COEFFICIENTS = (*COEFFICIENTS["FULL_OPENCV"], "sx1", "sy1")
_FIRST_FIELDS = {
    *("file_path", "mask_path", "transform_matrix", "frame", "w", "h", "cx", "cy", "camera_model", "is_fisheye"),
    *("fl_x", "fl_y", "camera_angle_x", "camera_angle_y", "k1", "k2", "k3", "k4", "p1", "p2"),
    *("aabb_scale", "train_filenames", "val_filenames", "test_filenames"),
}
_RESAMPLE = "resample the images for a pinhole or fisheye lens, and give that in its place"
_TURN = "write the poses with x right, y up and z backward, and remove it"
_REFUSED = {
    "ftheta_p0": ("an f-theta lens", _RESAMPLE),
    "equirectangular": ("an equal-area panorama", "if rows are evenly spaced in latitude, call it latlong"),
    "orthographic": ("parallel rays", "use views in perspective"),
    "normal_mts_args": ("Mitsuba's axes", _TURN),
    "from_mitsuba": ("Mitsuba's axes", _TURN),
    "envmap": ("a picture as the background", "remove it to train on data.background"),
}
CAMERA_FIELDS = {
    *_FIRST_FIELDS,
    *_USUAL_COEFFICIENTS,
    *_REFUSED,
    *("x_fov", "y_fov", "distortion_params", "latlong"),
    *("transform_matrix_start", "transform_matrix_end", "rolling_shutter"),
}


class _Unsupported(Exception):
    """Its text ends with the fix."""


def read_frames(path: Path, config: RenderDataConfig) -> tuple[Frame, list[Frame]]:
    """The entries at the top of a file, and its frames."""
    content = read_json(path)
    listed = content.pop("frames", None) if isinstance(content, dict) else None
    if not isinstance(listed, list) or not listed or not all(isinstance(frame, dict) for frame in listed):
        raise InputError(f'{path} has no list "frames"; give a transforms file, with a transform_matrix in each.')
    top, *own = ({key: value for key, value in part.items() if value is not None} for part in (content, *listed))
    if config.reading == 1:
        return {}, [_as_first_read(top | frame) for frame in own]
    frames = []
    for number, frame in enumerate(own):
        # A frame's focal length overrules the file's, however each is spelled.
        overruled = {key for keys in map(_focal_fields, "xy") if frame.keys() & keys for key in keys}
        frames.append({key: value for key, value in top.items() if key not in overruled} | frame)
        with reading_frame(path, number), suppress(TypeError, ValueError):  # what is malformed spoils only its frame
            lens_model(frames[-1])
    return top, frames


def _as_first_read(frame: Frame) -> Frame:
    """What `data.reading: 1` sees of a frame."""
    is_fisheye = frame.get("camera_model") == "OPENCV_FISHEYE" or frame.get("is_fisheye") is True
    seen = _FIRST_FIELDS - ({"p1", "p2"} if is_fisheye else {"k4", "is_fisheye"})
    return {key: value for key, value in frame.items() if key in seen}


@contextmanager
def reading_frame(path: Path | str, number: int) -> Iterator[None]:
    try:
        yield
    except _Unsupported as error:
        raise InputError(f"{path}, frame {number}, has {error}.") from error
    except KeyError as error:
        raise InputError(f"{path}, frame {number}, has no {error}; add it.") from error
    except (TypeError, ValueError, ZeroDivisionError, OverflowError) as error:
        raise InputError(f"{path}, frame {number}, cannot be used ({error}); correct it.") from error


def frame_name(file_path: str) -> str:
    path = PurePosixPath(file_path.replace("\\", "/"))
    return str(path.with_suffix("") if path.suffix.lower() in IMAGE_SUFFIXES else path)


def frame_camera(frame: Frame, width: int, height: int, config: RenderDataConfig) -> Camera:
    """The camera at the size that the frame states, or else at the size given."""
    frame = _as_first_read(frame) if config.reading == 1 else frame
    width, height = round(float(frame.get("w", width))), round(float(frame.get("h", height)))
    model, named = lens_model(frame)
    fx = _focal_length(frame, "x", width) or _focal_length(frame, "y", height)
    fy = _focal_length(frame, "y", height) or fx
    if model == "EQUIRECTANGULAR":  # nerfstudio's focal length spans half a turn, and instant-ngp reads none
        fx, fy = (fx, fy) if fx and fy and not frame.get("latlong") else (width / 2, height)
        fx, fy = fx / math.pi, fy / math.pi
    if fx is None or fy is None:
        raise KeyError("fl_x or camera_angle_x")
    named |= {"fx": fx, "fy": fy, "cx": float(frame.get("cx", width / 2)), "cy": float(frame.get("cy", height / 2))}
    pose = np.array(frame.get("transform_matrix_start") or frame["transform_matrix"], dtype=np.float64)
    if pose.shape not in ((4, 4), (3, 4)) or not np.isfinite(pose).all() or abs(np.linalg.det(pose[:3, :3])) < 1e-12:
        raise ValueError("its transform_matrix is not a 4 x 4 pose")
    if config.reading > 1 and pose[3:, :3].round(3).any() and not pose[:3, 3].any():
        raise ValueError("its transform_matrix is transposed: the position is in the last row, not the last column")
    return Camera.from_opengl(Lens.from_colmap(model, width, height, named), from_convention(pose, config.poses))


def lens_model(frame: Frame) -> tuple[str, dict[str, float]]:
    """A model of `projections` and its coefficients. It refuses what no model can show."""
    for field, (meaning, fix) in _REFUSED.items():
        if frame.get(field, False) is not False:
            raise _Unsupported(f"{field}, for {meaning}, which is not supported; {fix}")
    start = frame.get("transform_matrix_start") or frame.get("transform_matrix")
    if "transform_matrix_end" in frame and frame["transform_matrix_end"] != start:
        problem = "a transform_matrix_end, for a rolling shutter or motion blur, which is not supported"
        raise _Unsupported(f"{problem}; remove it to use the starting pose alone")
    stated = frame.get("camera_model", "OPENCV")
    model = "RAD_TAN_THIN_PRISM_FISHEYE" if stated == "FISHEYE624" else GENERAL_MODEL.get(stated)
    if model is None:
        problem = f"the camera_model {stated!r}, which is none of COLMAP's, nor FISHEYE624"
        raise _Unsupported(f"{problem}; convert the images to one of those, such as OPENCV")
    named = {key: float(frame[key]) for key in (*_USUAL_COEFFICIENTS, *COEFFICIENTS[model]) if key in frame}
    if "distortion_params" in frame:
        keys = COEFFICIENTS[model] if model.startswith("RAD_TAN") else ("k1", "k2", "k3", "k4", "p1", "p2")
        if len(frame["distortion_params"]) != len(keys):
            raise ValueError(f"its distortion_params are not the {len(keys)} numbers {', '.join(keys)}")
        named = dict(zip(keys, map(float, frame["distortion_params"]), strict=True))
    if frame.get("latlong"):
        return "EQUIRECTANGULAR", {}
    fitting = [model]
    if model == "OPENCV_FISHEYE" or (model == "OPENCV" and frame.get("is_fisheye") in (True, "true", "True")):
        fitting = ["OPENCV_FISHEYE", "THIN_PRISM_FISHEYE"]
    elif model == "OPENCV":
        fitting += ["OPENCV_K4", "FULL_OPENCV"]
    for model in fitting:
        if not (extra := [key for key, value in named.items() if value and key not in COEFFICIENTS[model]]):
            return model, named
    raise _Unsupported(f"{', '.join(extra)}, which its {stated} lens lacks; correct camera_model, or remove that")


def _focal_fields(axis: str) -> tuple[str, str, str]:
    return f"{axis}_fov", f"fl_{axis}", f"camera_angle_{axis}"


def _focal_length(frame: Frame, axis: str, size: int) -> float | None:
    if (field := next((field for field in _focal_fields(axis) if field in frame), None)) is None:
        return None
    if field.startswith("fl_"):
        return float(frame[field])
    unit = "degrees" if field.endswith("_fov") else "radians"
    if not 0 < (angle := math.radians(float(frame[field])) if unit == "degrees" else float(frame[field])) < math.pi:
        raise ValueError(f"its {field} is {frame[field]}, which is no field of view in {unit}")
    return size / 2 / math.tan(angle / 2)
