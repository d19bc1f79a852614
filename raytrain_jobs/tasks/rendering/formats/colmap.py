"""A COLMAP model, binary or text, and the poses_bounds.npy that LLFF makes of one."""

import io
import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from raytrain_jobs.config.text_files import read_bytes, read_text
from raytrain_jobs.data.arrays import load_array
from raytrain_jobs.data.listing import child, find_images, stem_below, subfolders
from raytrain_jobs.data.registry import data_format
from raytrain_jobs.data.validation import assume, checking, warn
from raytrain_jobs.errors import InputError, explained
from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.config import RenderDataConfig
from raytrain_jobs.tasks.rendering.lenses import Lens, with_true_rays
from raytrain_jobs.tasks.rendering.photographs import choose_exif, lens_for, warn_of_unposed
from raytrain_jobs.tasks.rendering.projections import COEFFICIENTS
from raytrain_jobs.tasks.rendering.views import PointCloud, SceneLayout, View, with_validation

# In the order of their numbers in binary files. None is fx, fy, cx, cy and all of the model's coefficients.
_MODELS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "OPENCV_FISHEYE": None,
    "FULL_OPENCV": None,
    "FOV": None,
    "SIMPLE_RADIAL_FISHEYE": "f cx cy k1",
    "RADIAL_FISHEYE": "f cx cy k1 k2",
    "THIN_PRISM_FISHEYE": None,
    "RAD_TAN_THIN_PRISM_FISHEYE": None,
    "SIMPLE_DIVISION": "f cx cy k",
    "DIVISION": None,
    "SIMPLE_FISHEYE": "f cx cy",
    "FISHEYE": "fx fy cx cy",
    "EUCM": None,
    "EQUIRECTANGULAR": "w h",
}
_PARAMETERS = {
    model: names.split() if names else ["fx", "fy", "cx", "cy", *COEFFICIENTS[model]]
    for model, names in _MODELS.items()
}
_FOLDERS = ("sparse/0", "sparse", "colmap/sparse/0", "sparse_text/0", "")
_FOLDERS_OF_MODELS = ("sparse", "colmap/sparse", "sparse_text")
_MOST_POINTS = 20_000
_MALFORMED = (ValueError, LookupError, OverflowError, struct.error)


class RegisteredImage(NamedTuple):
    name: str
    camera_id: int
    rotation: np.ndarray
    translation: np.ndarray


@data_format(
    "colmap",
    tasks=["rendering"],
    looks_like="sparse/0/cameras.bin or cameras.txt, and images/",
    keys=("colmap_model", "exif", "masks"),
    order=30,
)
def read_colmap(root: Path, config: RenderDataConfig) -> SceneLayout | None:
    if (chosen := _choose_model(root, config)) is None:
        return None
    found, choices = chosen
    lenses, shots, cloud = read_model(found.parent, found.suffix)
    folder, views = image_folder(root, found), []
    images = {shot.name: folder / shot.name.replace("\\", "/") for shot in shots}
    missing = {image for image in images.values() if not image.is_file()}
    sizes = {images[shot.name]: (lenses[shot.camera_id].width, lenses[shot.camera_id].height) for shot in shots}
    exif = choose_exif(sizes, config)
    for shot in sorted(shots, key=lambda shot: shot.name):
        if (image := images[shot.name]) in missing or config.skips(name := stem_below(image, folder)):
            continue
        with checking(image, sample=name):
            lens = lens_for(image, lenses[shot.camera_id], exif)
            camera = Camera(lens if config.reading == 1 else with_true_rays(lens), shot.rotation, shot.translation)
            views.append(View(name, image, camera, exif=exif))
    warn(f"The COLMAP model lists {len(missing)} images that are missing", sorted(missing, key=str))
    warn_of_unposed(find_images(folder), images.values(), _name(found, root))
    sources = [file for name in ("images", "cameras", "points3D") if (file := found.with_stem(name)).is_file()]
    splits, points = with_validation({"train": views}, config), cloud.positions
    points = points[:: 1 + len(points) // _MOST_POINTS]
    layout = SceneLayout(splits, folder=root, sources=sources, choices=choices | {"exif": exif}, points=lambda: cloud)
    depths = [seen for view in views if len(seen := _depths_in_sight(view.camera, points)) >= 10]
    if not depths:
        return layout
    # A few points are always far off.
    lower, upper = np.percentile(points, [2, 98], axis=0)
    margin = (upper - lower).max() / 5
    nearest, typical = min(np.percentile(seen, 1) for seen in depths), np.median([np.median(seen) for seen in depths])
    box = [(lower - margin).tolist(), (upper + margin).tolist()]
    return replace(layout, box=box, depths=(float(nearest), float(typical)))


def _cameras_in(folder: Path) -> Path | None:
    return child(folder, "cameras.bin", "cameras.txt")


def _name(cameras: Path, root: Path) -> str:
    return cameras.parent.relative_to(root).as_posix()


def usual_models(root: Path) -> list[Path]:
    """Their cameras files: the first in a usual place, and then those beside it."""
    first = next(filter(None, (_cameras_in(root / name) for name in _FOLDERS)), None)
    for folder in (root / name for name in _FOLDERS_OF_MODELS):
        beside = [*filter(None, map(_cameras_in, subfolders(folder)))]
        if first.is_relative_to(folder) if first else beside:
            return [*dict.fromkeys([first or beside[0], *beside])]
    return [first] if first else []


def _choose_model(root: Path, config: RenderDataConfig) -> tuple[Path, dict[str, str]] | None:
    """COLMAP starts another model, in other coordinates, whenever it cannot join an image to those it has."""
    models = usual_models(root)
    if config.colmap_model != "auto":
        if (named := _cameras_in(root / config.colmap_model)) is None and models:
            problem = f"data.colmap_model is {config.colmap_model!r}, which is no model in {root}"
            raise InputError(f"{problem}; it has {', '.join(_name(model, root) for model in models)}.")
        return (named, {}) if named else None
    is_usual = any(model.parent in [root / name for name in _FOLDERS] for model in models)
    if not is_usual and config.format == "auto" and child(root, "poses_bounds.npy"):
        return None  # such a folder has always been LLFF's
    if len(models) < 2 or config.reading == 1:
        return (models[0], {}) if models else None
    counts = dict.fromkeys(models, 0)
    for model in models:
        with suppress(InputError):  # one that is broken need not stop the others
            counts[model] = len(_parse(model.with_stem("images"), _binary_shot, _text_shots))
    best = max(models, key=counts.__getitem__)
    listed = ", ".join(f"{_name(model, root)} poses {count} images" for model, count in counts.items())
    assume(f"COLMAP made several models: {listed}. The largest, {_name(best, root)}, is read (data.colmap_model).")
    return best, {"colmap_model": _name(best, root)}


def _depths_in_sight(camera: Camera, points: np.ndarray) -> np.ndarray:
    pixels = camera.project(points) if len(points) else np.zeros((0, 2))
    inside = ((pixels >= 0) & (pixels < (camera.lens.width, camera.lens.height))).all(axis=1)
    if camera.lens.is_wide:
        return np.linalg.norm(points[inside] - camera.origin, axis=1)
    return points[inside] @ camera.rotation[2] + camera.translation[2]


def _parse(path: Path, binary: Callable[[Any], Any], text: Callable[[list[str]], Any]) -> list[Any]:
    with explained(_MALFORMED, f"Cannot read {path}", "export the model from COLMAP again"):
        if path.suffix == ".txt":
            return list(text([line for line in map(str.strip, read_text(path).split("\n")) if line[:1] != "#"]))
        file = _Binary(read_bytes(path))
        return [binary(file) for _ in range(file.take("Q")[0])]


def read_model(folder: Path, suffix: str) -> tuple[dict[int, Lens], list[RegisteredImage], PointCloud]:
    lenses = dict(_parse(folder / f"cameras{suffix}", _binary_camera, _text_cameras))
    shots = _parse(folder / f"images{suffix}", _binary_shot, _text_shots)
    for shot in (shot for shot in shots if shot.camera_id not in lenses):
        raise InputError(f"{folder} gives {shot.name} the camera {shot.camera_id}, which it lacks; export it again.")
    path = folder / f"points3D{suffix}"
    points = np.array(_parse(path, _binary_point, _text_points) if path.is_file() else [], np.float64).reshape(-1, 6)
    points = points[np.isfinite(points).all(axis=1)]
    return lenses, shots, PointCloud(points[:, :3], points[:, 3:].clip(0, 255))


def _lens(model: str, width: int, height: int, values: Any) -> Lens:
    if model not in _MODELS:
        fix = "make a model with pinhole cameras by `colmap image_undistorter`"
        raise InputError(f"The COLMAP camera model {model} is none of {', '.join(_MODELS)}; {fix}.")
    if len(values) != len(names := _PARAMETERS[model]):
        raise ValueError(f"a {model} camera has {len(values)} parameters, and needs {' '.join(names)}")
    named = dict(zip(names, map(float, values), strict=True))
    if model == "EQUIRECTANGULAR":
        across, down = named["w"], named["h"]
        named = {"fx": across / math.tau, "fy": down / math.pi, "cx": across / 2, "cy": down / 2}
    return Lens.from_colmap(model, width, height, dict.fromkeys(("fx", "fy"), named.get("f", 0.0)) | named)


def _shot(name: str, camera_id: int, pose: Any) -> RegisteredImage:
    pose = np.array(pose, np.float64)
    if not (abs(pose) < 1e30).all():
        raise ValueError(f"the pose of {name} is not finite")
    return RegisteredImage(name, camera_id, Rotation.from_quat(pose[[1, 2, 3, 0]]).as_matrix(), pose[4:])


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
    return camera_id, _lens(model, width, height, file.take(f"{len(_PARAMETERS.get(model, ()))}d"))


def _binary_shot(file: _Binary) -> RegisteredImage:
    _, *pose, camera_id = file.take("i7di")
    name = file.take_name()
    file.skip_list(24)
    return _shot(name, camera_id, pose)


def _binary_point(file: _Binary) -> tuple[float, ...]:
    position_and_colour = file.take("8x3d3B8x")
    file.skip_list(8)
    return position_and_colour


def _text_cameras(lines: list[str]) -> Iterator[tuple[int, Lens]]:
    for camera_id, model, width, height, *values in (line.split() for line in lines if line):
        yield int(camera_id), _lens(model, int(width), int(height), values)


def _text_shots(lines: list[str]) -> Iterator[RegisteredImage]:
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
    """Converters that have no colours leave them out."""
    for _, x, y, z, *rest in (line.split(maxsplit=7) for line in lines if line):
        yield tuple(map(float, (x, y, z, *(rest[:3] if len(rest) >= 3 else [128] * 3))))


def image_folder(root: Path, cameras: Path) -> Path:
    """images/, or else the largest of the reduced copies, such as images_4/; at the top, or nearer to the cameras."""
    for folder in (root, *(parent for parent in cameras.parents if parent.is_relative_to(root))):
        matches = {path: re.fullmatch(r"images(?:_(\d+))?", path.name.lower()) for path in subfolders(folder)}
        if found := {int(match[1] or 1): path for path, match in matches.items() if match}:
            return found[min(found)]
    raise InputError(f"{root} has cameras but no images/ folder; add it.")


@data_format("llff", tasks=["rendering"], looks_like="poses_bounds.npy and images/", keys=("exif", "masks"), order=40)
def read_llff(root: Path, config: RenderDataConfig) -> SceneLayout | None:
    if (path := child(root, "poses_bounds.npy")) is None:
        return None
    folder = image_folder(root, path)
    images, rows = find_images(folder), _read_rows(path)
    if len(rows) != len(images):
        raise InputError(f"{path} has {len(rows)} poses, and {folder} {len(images)} images; keep only the posed ones.")
    views, exif = [], choose_exif({image: (row[9], row[4]) for image, row in zip(images, rows, strict=True)}, config)
    for image, row in zip(images, rows, strict=True):
        if config.skips(name := stem_below(image, folder)):
            continue
        down, right, backward, position, (height, width, focal) = row[:15].reshape(3, 5).T
        lens = Lens(round(width), round(height), focal, focal, (width - 1) / 2, (height - 1) / 2)
        with checking(image, sample=name):
            pose = np.column_stack([right, -down, backward, position])
            views.append(View(name, image, Camera.from_opengl(lens_for(image, lens, exif), pose), exif=exif))
    depths = (float(rows[:, 15].min()), float(np.median(2 / (1 / rows[:, 15] + 1 / rows[:, 16]))))
    splits = with_validation({"train": views}, config)
    return SceneLayout(splits, depths=depths, folder=root, sources=[path], choices={"exif": exif})


def _read_rows(path: Path) -> np.ndarray:
    with explained((ValueError, EOFError), f"Cannot read {path}", "make it again with LLFF's imgs2poses"):
        rows = load_array(io.BytesIO(read_bytes(path))).astype(np.float64)
        if rows.shape[1:] != (17,) or not np.isfinite(rows).all() or rows[:, [4, 9, 14, 15, 16]].min() <= 0:
            raise ValueError("it needs 17 finite numbers an image, with positive sizes and depths")
    return rows
