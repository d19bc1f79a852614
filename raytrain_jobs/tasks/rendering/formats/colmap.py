"""A COLMAP model, binary or text, and the poses_bounds.npy that LLFF makes of one."""

import io
import re
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from raytrain_jobs.config.text_files import read_bytes, read_text
from raytrain_jobs.data.images import upright_size
from raytrain_jobs.data.listing import child, find_images, stem_below, subfolders
from raytrain_jobs.data.registry import data_format
from raytrain_jobs.data.validation import checking, warn
from raytrain_jobs.errors import InputError, explained
from raytrain_jobs.tasks.rendering.cameras import Camera, Lens, distortion_keys
from raytrain_jobs.tasks.rendering.config import RenderDataConfig
from raytrain_jobs.tasks.rendering.views import SceneLayout, View, with_validation

# In the order of their numbers in binary files.
_MODELS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
}
_FOLDERS = ("sparse/0", "sparse", "colmap/sparse/0", "sparse_text/0", "")
_MOST_POINTS = 20_000
_MALFORMED = (ValueError, LookupError, OverflowError, struct.error)


class Shot(NamedTuple):
    name: str
    camera_id: int
    rotation: np.ndarray
    translation: np.ndarray


@data_format("colmap", tasks=["rendering"], looks_like="sparse/0/cameras.bin or cameras.txt, and images/", order=30)
def read_colmap(root: Path, config: RenderDataConfig) -> SceneLayout | None:
    if not (found := next(filter(None, (child(root / name, "cameras.bin", "cameras.txt") for name in _FOLDERS)), None)):
        return None
    lenses, shots, points = read_model(found.parent, found.suffix)
    folder, views, missing = image_folder(root), [], []
    for shot in sorted(shots, key=lambda shot: shot.name):
        if not (image := folder / shot.name.replace("\\", "/")).is_file():
            missing.append(image)
            continue
        with checking(image):
            camera = Camera(lens_for(image, lenses[shot.camera_id]), shot.rotation, shot.translation)
            views.append(View(stem_below(image, folder), image, camera))
    warn(f"The COLMAP model lists {len(missing)} images that are missing", missing)
    splits, points = with_validation({"train": views}, config), points[:: 1 + len(points) // _MOST_POINTS]
    depths = [seen for view in views if len(seen := _depths_in_sight(view.camera, points)) >= 10]
    if not depths:
        return SceneLayout(splits)
    # A few points are always far off.
    lower, upper = np.percentile(points, [2, 98], axis=0)
    margin = (upper - lower).max() / 5
    nearest, typical = min(np.percentile(seen, 1) for seen in depths), np.median([np.median(seen) for seen in depths])
    box = [(lower - margin).tolist(), (upper + margin).tolist()]
    return SceneLayout(splits, box=box, depths=(float(nearest), float(typical)))


def _depths_in_sight(camera: Camera, points: np.ndarray) -> np.ndarray:
    pixels = camera.project(points) if len(points) else np.zeros((0, 2))
    inside = ((pixels >= 0) & (pixels < (camera.lens.width, camera.lens.height))).all(axis=1)
    return points[inside] @ camera.rotation[2] + camera.translation[2]


def read_model(folder: Path, suffix: str) -> tuple[dict[int, Lens], list[Shot], np.ndarray]:
    def parse(name: str, binary: Callable[[Any], Any], text: Callable[[list[str]], Any]) -> list[Any]:
        path = folder / f"{name}{suffix}"
        with explained(_MALFORMED, f"Cannot read {path}", "export the model from COLMAP again"):
            if suffix == ".txt":
                return list(text([line.strip() for line in read_text(path).split("\n") if not line.startswith("#")]))
            file = _Binary(read_bytes(path))
            return [binary(file) for _ in range(file.take("Q")[0])]

    lenses = dict(parse("cameras", _binary_camera, _text_cameras))
    shots = parse("images", _binary_shot, _text_shots)
    for shot in (shot for shot in shots if shot.camera_id not in lenses):
        raise InputError(f"{folder} gives {shot.name} the camera {shot.camera_id}, which it lacks; export it again.")
    has_points = (folder / f"points3D{suffix}").is_file()
    points = np.array(parse("points3D", _binary_point, _text_points) if has_points else [], np.float64).reshape(-1, 3)
    return lenses, shots, points[np.isfinite(points).all(axis=1)]


def _lens(model: str, width: int, height: int, values: Any) -> Lens:
    if model not in _MODELS:
        raise ValueError(f"its camera model {model} is none of {', '.join(_MODELS)}")
    named = dict(zip(_MODELS[model].split(), map(float, values), strict=True))
    fx, fy, fisheye = named.get("fx", named.get("f", 0)), named.get("fy", named.get("f", 0)), "FISHEYE" in model
    if not np.isfinite(list(named.values())).all() or min(fx, fy, width, height) <= 0:
        raise ValueError("a focal length or size is not a positive number")
    distortion = tuple(named.get(key, 0.0) for key in distortion_keys(fisheye))
    return Lens(width, height, fx, fy, named["cx"] - 0.5, named["cy"] - 0.5, 0.0, distortion, fisheye)


def _shot(name: str, camera_id: int, pose: Any) -> Shot:
    pose = np.array(pose, np.float64)
    if not (abs(pose) < 1e30).all():
        raise ValueError(f"the pose of {name} is not finite")
    return Shot(name, camera_id, Rotation.from_quat(pose[[1, 2, 3, 0]]).as_matrix(), pose[4:])


class _Binary:
    def __init__(self, content: bytes) -> None:
        self._content, self._place = content, 0

    def take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._content, self._place)
        self._place += struct.calcsize(f"<{layout}")
        return values

    def skip_list(self, item_bytes: int) -> None:
        self.take(f"{self.take('Q')[0] * item_bytes}x")

    def take_name(self) -> str:
        return self.take(f"{self._content.index(0, self._place) - self._place}sx")[0].decode(errors="replace")


def _binary_camera(file: _Binary) -> tuple[int, Lens]:
    camera_id, number, width, height = file.take("iIQQ")
    model = list(_MODELS)[number] if number < len(_MODELS) else f"number {number}"
    return camera_id, _lens(model, width, height, file.take(f"{len(_MODELS.get(model, '').split())}d"))


def _binary_shot(file: _Binary) -> Shot:
    _, *pose, camera_id = file.take("i7di")
    name = file.take_name()
    file.skip_list(24)
    return _shot(name, camera_id, pose)


def _binary_point(file: _Binary) -> tuple[float, ...]:
    position = file.take("8x3d11x")
    file.skip_list(8)
    return position


def _text_cameras(lines: list[str]) -> Iterator[tuple[int, Lens]]:
    for camera_id, model, width, height, *values in (line.split() for line in lines if line):
        yield int(camera_id), _lens(model, int(width), int(height), values)


def _text_shots(lines: list[str]) -> Iterator[Shot]:
    """An image's second line lists its points, and may be empty or missing. Only the first ends in a name."""
    for line in filter(None, lines):
        try:
            float(line.rsplit(maxsplit=1)[-1])
        except ValueError:
            _, *pose, camera_id, name = line.split(maxsplit=9)
            if len(pose) != 7:
                raise ValueError(f"the line of {name} is too short") from None
            yield _shot(name, int(camera_id), pose)


def _text_points(lines: list[str]) -> Iterator[tuple[float, ...]]:
    for _, x, y, z, *_ in (line.split(maxsplit=4) for line in lines if line):
        yield float(x), float(y), float(z)


def image_folder(root: Path) -> Path:
    """images/, or else the largest of the reduced copies, such as images_4/."""
    matches = {path: re.fullmatch(r"images(?:_(\d+))?", path.name.lower()) for path in subfolders(root)}
    found = {int(match[1] or 1): path for path, match in matches.items() if match}
    if not found:
        raise InputError(f"{root} has cameras but no images/ folder; add it.")
    return found[min(found)]


def lens_for(image: Path, lens: Lens) -> Lens:
    """A lens that was calibrated at another size, for the image as it is stored."""
    height, width = upright_size(image)
    if abs(lens.width * height / (lens.height * width) - 1) > 0.02:
        sizes = f"is {width} x {height}, but its camera is {lens.width} x {lens.height}"
        raise InputError(f"{image} {sizes}; use the calibrated images.")
    return lens.resized(width, height)


@data_format("llff", tasks=["rendering"], looks_like="poses_bounds.npy and images/", order=40)
def read_llff(root: Path, config: RenderDataConfig) -> SceneLayout | None:
    if (path := child(root, "poses_bounds.npy")) is None:
        return None
    folder = image_folder(root)
    images, rows = find_images(folder), _read_rows(path)
    if len(rows) != len(images):
        raise InputError(f"{path} has {len(rows)} poses, and {folder} {len(images)} images; keep only the posed ones.")
    views = []
    for image, row in zip(images, rows, strict=True):
        down, right, backward, position, (height, width, focal) = row[:15].reshape(3, 5).T
        lens = Lens(round(width), round(height), focal, focal, (width - 1) / 2, (height - 1) / 2)
        with checking(image):
            camera = Camera.from_opengl(lens_for(image, lens), np.column_stack([right, -down, backward, position]))
            views.append(View(stem_below(image, folder), image, camera))
    depths = (float(rows[:, 15].min()), float(np.median(2 / (1 / rows[:, 15] + 1 / rows[:, 16]))))
    return SceneLayout(with_validation({"train": views}, config), depths=depths)


def _read_rows(path: Path) -> np.ndarray:
    with explained((ValueError, EOFError), f"Cannot read {path}", "make it again with LLFF's imgs2poses"):
        rows = np.load(io.BytesIO(read_bytes(path))).astype(np.float64)
        if rows.shape[1:] != (17,) or not np.isfinite(rows).all() or rows[:, [4, 9, 14, 15, 16]].min() <= 0:
            raise ValueError("it needs 17 finite numbers an image, with positive sizes and depths")
    return rows
