"""The transforms JSON of Blender scenes, instant-ngp and nerfstudio."""

import io
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import trimesh

from raytrain_jobs.config.text_files import read_bytes
from raytrain_jobs.data.images import upright_size
from raytrain_jobs.data.listing import SPLIT_SPELLINGS, entries
from raytrain_jobs.data.registry import data_format
from raytrain_jobs.data.validation import assume, checking, warn
from raytrain_jobs.errors import InputError, explained, name_some
from raytrain_jobs.tasks.rendering.config import Exif, RenderDataConfig
from raytrain_jobs.tasks.rendering.frames import (
    CAMERA_FIELDS,
    Frame,
    frame_camera,
    frame_name,
    read_frames,
    reading_frame,
)
from raytrain_jobs.tasks.rendering.photographs import choose_exif, lens_for, warn_of_unposed
from raytrain_jobs.tasks.rendering.projections import COEFFICIENTS, GENERAL_MODEL
from raytrain_jobs.tasks.rendering.views import PointCloud, SceneLayout, View, with_validation

_KEYS = ("exif", "masks", "poses")
_LEFT_OUT_SUFFIXES = ("", ".png", ".PNG", ".jpg", ".JPG", ".jpeg")
_RARER_SUFFIXES = (".JPEG", ".bmp", ".gif", ".tga", ".webp", ".tif", ".tiff", ".exr")
_NGP_UNITS = 0.33  # instant-ngp shrinks the world by this much, unless the file has a scale
_BOX_FIELDS = ("aabb", "scale", "offset")
_FILE_FIELDS = {*_BOX_FIELDS, "n_frames", "sharpness_discard_threshold", "enable_ray_loading", "ply_file_path"}
_VIEW_FIELDS = {*CAMERA_FIELDS, "white_transparent", "black_transparent", "fisheye_crop_radius"}
_IDLE_FIELDS = {"sharpness", "rotation", "colmap_im_id", "fovx", "fovy"}
_UNUSED_FIELDS = {
    "training takes no depths": "depth_path depth_file_path integer_depth_scale enable_depth_loading",
    "outputs are in the coordinates of the poses": (
        "applied_transform applied_scale orientation_override up render_aabb render_aabb_to_local"
    ),
    "they tune instant-ngp's own training": (
        "sharpen importance_sampling n_extra_learnable_dims driver_parameters fix_premult"
    ),
    "the scene is taken to stand still": "time",
}


class _CameraFile(NamedTuple):
    path: Path
    top: Frame
    frames: list[Frame]


@data_format("blender", tasks=["rendering"], looks_like="transforms_train.json", keys=_KEYS, order=10)
def read_blender(root: Path, config: RenderDataConfig) -> SceneLayout | None:
    if not (root / "transforms_train.json").is_file():
        return None
    paths = {split: root / f"transforms_{split}.json" for split in ("train", "val", "test")}
    layout, file = _read_files({split: path for split, path in paths.items() if path.is_file()}, config)
    layout = replace(layout, splits=with_validation(layout.splits, config))
    if "aabb_scale" in file.frames[0]:  # instant-ngp's own splits use these file names too
        return layout
    # The NeRF scenes are seen from a distance of 4. Scenes of another size get their box from the cameras.
    if not layout.box and all(3.5 < np.linalg.norm(view.camera.origin) < 4.5 for view in layout.splits["train"]):
        return replace(layout, background="white", box=[[-1.5] * 3, [1.5] * 3], near=2.0)
    return replace(layout, background="white")


@data_format("transforms", tasks=["rendering"], looks_like="transforms.json", keys=_KEYS, order=20)
def read_transforms(root: Path, config: RenderDataConfig) -> SceneLayout | None:
    if not (path := root / "transforms.json").is_file():
        return None
    layout, file = _read_files({"train": path}, config)
    views, first = layout.splits["train"], file.frames[0]
    with reading_frame(path, 0):
        named = {split: set(map(frame_name, first.get(f"{split}_filenames", []))) for split in SPLIT_SPELLINGS}
    listed = set().union(*named.values())
    unknown = listed - {frame_name(str(frame.get("file_path"))) for frame in file.frames}
    warn(f"In the lists of file names in {path.name}, but not among its frames", sorted(unknown))
    if named["train"]:
        unlisted = [view.image for view in views if view.name not in listed]
        warn(f"Left out, as they are in none of the lists of file names in {path.name}", unlisted)
    named["train"] = named["train"] or {view.name for view in views} - listed
    splits = {split: [view for view in views if view.name in names] for split, names in named.items()}
    return replace(layout, splits=with_validation(splits, config))


def _read_files(paths: dict[str, Path], config: RenderDataConfig) -> tuple[SceneLayout, _CameraFile]:
    """Each file's views as a split, and the file for training."""
    files = {split: _CameraFile(path, *read_frames(path, config)) for split, path in paths.items()}
    images = {split: [_image(file.path, frame, config) for frame in file.frames] for split, file in files.items()}
    sizes = {
        image: _stated_size(frame)
        for split, file in files.items()
        for image, frame in zip(images[split], file.frames, strict=True)
        if image
    }
    exif, first = choose_exif(sizes, config), files["train"]
    splits = {split: _read_views(file, images[split], exif, config) for split, file in files.items()}
    beside = (entry for folder in {image.parent for image in sizes} for entry in entries(folder))
    known = [*sizes, *(file for views in splits.values() for view in views for file in view.files)]
    warn_of_unposed(beside, known, name_some([path.name for path in paths.values()]))
    background = "white" if first.top.get("white_transparent") else "black"
    found = SceneLayout(splits, background, _stated_box(first), folder=first.path.parent, sources=[*paths.values()])
    cloud = first.top.get("ply_file_path")
    if cloud:
        path = _listed(first.path, str(cloud))
        assume(f"The ply_file_path of {first.path.name} has points, which only splats start from.")
        found = replace(
            found, points=cache(partial(_read_points, path)), sources=[*found.sources, *[path] * path.is_file()]
        )
    return replace(found, choices={"exif": exif}), first


def _read_points(path: Path) -> PointCloud:
    """nerfstudio writes them in the coordinates of the poses."""
    faults = (OSError, ValueError, LookupError, TypeError, AttributeError)
    with explained(faults, f"Cannot read the points in {path}", "restore the file, or set model.start=random"):
        cloud = cast(Any, trimesh.load(io.BytesIO(read_bytes(path)), "ply", process=False))
        if cloud.is_empty:
            raise ValueError("it has none")
        positions, colours = np.array(cloud.vertices), np.array(cloud.visual.vertex_colors)
    colours = colours[:, :3] if len(colours) == len(positions) else np.full(positions.shape, 128)
    is_finite = np.isfinite(positions).all(axis=1)
    return PointCloud(positions[is_finite], colours[is_finite])


def _stated_size(frame: Frame) -> tuple[float, float] | None:
    with suppress(KeyError, TypeError, ValueError):
        if min(size := (float(frame["w"]), float(frame["h"]))) > 0:
            return size
    return None


def _image(path: Path, frame: Frame, config: RenderDataConfig) -> Path | None:
    listed = _listed(path, str(frame.get("file_path")))
    suffixes = _LEFT_OUT_SUFFIXES if config.reading == 1 else _LEFT_OUT_SUFFIXES + _RARER_SUFFIXES
    return _first_file(listed.parent, [listed.name + suffix for suffix in suffixes])


def _first_file(folder: Path, names: list[str]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _listed(path: Path, name: str) -> Path:
    """Where images/ or masks/ is gone, the largest of nerfstudio's reduced copies stands for it."""
    listed = path.parent / name.replace("\\", "/")
    if listed.parent.is_dir() or listed.parent.parent != path.parent:
        return listed
    reduced = (path.parent / f"{listed.parent.name}_{factor}" for factor in (2, 4, 8))
    return next((folder for folder in reduced if folder.is_dir()), listed.parent) / listed.name


def _read_views(file: _CameraFile, images: list[Path | None], exif: Exif, config: RenderDataConfig) -> list[View]:
    path, views, missing = file.path, [], []
    _account_for_fields(file)
    with explained((TypeError, ValueError), f"Cannot pick the frames of {path}", "correct n_frames or the sharpness"):
        kept = _kept_frames(file)
    for number, (frame, image) in enumerate(zip(file.frames, images, strict=True)):
        name = frame_name(str(frame.get("file_path", number)))
        if number not in kept or config.skips(name):
            continue
        with checking(path, sample=name), reading_frame(path, number):
            if image is None:
                missing.append(_listed(path, str(frame["file_path"])))
                continue
            camera = frame_camera(frame, *upright_size(image, exif)[::-1], config)
            mask = _listed(path, str(frame["mask_path"])) if frame.get("mask_path") else None
            radius = float(frame.get("fisheye_crop_radius", 0)) / camera.lens.width if camera.lens.fisheye else 0.0
            camera = replace(camera, lens=lens_for(image, camera.lens, exif))
            view = View(name, image, camera, mask, exif=exif, crop_radius=radius)
            views.append(view if config.reading == 1 else _with_ngp_files(view, frame, file))
    warn(f"{path.name} lists {len(missing)} images that are missing", missing)
    counts = Counter(view.image for view in views)
    warn(f"Listed more than once in {path.name}", [image for image, count in counts.items() if count > 1])
    if any(view.camera.lens.model == "OPENCV_K4" for view in views):
        fix = "if it is OpenCV's, which divides, set the file's camera_model to FULL_OPENCV"
        assume(f"The k4 of {path.name} is taken as nerfstudio's, the factor of r^8; {fix}.")
    return sorted(views, key=lambda view: view.name)


def _with_ngp_files(view: View, frame: Frame, file: _CameraFile) -> View:
    """instant-ngp looks for these beside an image, without the camera file naming them."""
    folder, stem, suffix = view.image.parent, view.image.stem, view.image.suffix
    if file.top.get("enable_ray_loading", True) and (rays := folder / f"rays_{stem}.dat").is_file():
        fix = f'to use the camera\'s, add "enable_ray_loading": false to {file.path.name}'
        raise InputError(f"{rays} gives each pixel its own ray, which is not supported; {fix}.")
    return replace(
        view,
        dynamic_mask=_first_file(folder, [f"dynamic_mask_{stem}.png"]),
        alpha=_first_file(folder, [f"{name}.alpha{suffix}" for name in (view.image.name, stem)]),
        clear_greys=tuple(grey for name, grey in (("white", 255), ("black", 0)) if frame.get(f"{name}_transparent")),
    )


def _kept_frames(file: _CameraFile) -> set[int]:
    """instant-ngp takes the first `n_frames` by name, and drops those that are less sharp than their neighbours."""

    def natural(number: int) -> list[int | str]:
        pieces = re.split(r"(\d+)", str(file.frames[number].get("file_path")))
        return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]

    order = sorted(range(len(file.frames)), key=natural)[: int(file.top.get("n_frames", len(file.frames)))]
    kept = set(order)
    if least := float(file.top.get("sharpness_discard_threshold", 0)):
        sharpness = [float(file.frames[number].get("sharpness", 1)) for number in order]
        for place, number in enumerate(order):
            around = sharpness[max(0, place - 3) : min(place + 3, len(order) - 1)]
            kept -= {number} if around and sharpness[place] <= least * np.mean(around) else set()
    dropped = [str(frame.get("file_path")) for number, frame in enumerate(file.frames) if number not in kept]
    warn(f"Left out, as n_frames or sharpness_discard_threshold in {file.path.name} asks", dropped)
    return kept


def _account_for_fields(file: _CameraFile) -> None:
    rest = {key for frame in file.frames for key in frame} - _VIEW_FIELDS - _IDLE_FIELDS - (_FILE_FIELDS & {*file.top})
    for model in {str(frame.get("camera_model")) for frame in file.frames} & GENERAL_MODEL.keys():
        rest -= set(COEFFICIENTS[GENERAL_MODEL[model]])
    for reason, fields in _UNUSED_FIELDS.items():
        if unused := [field for field in fields.split() if field in rest]:
            assume(f"Passed over in {file.path.name}, since {reason}: {', '.join(unused)}.")
            rest -= set(unused)
    if rest:
        warn(f"The unknown fields {name_some(sorted(rest), 20)} are passed over", [file.path])


def _stated_box(file: _CameraFile) -> list[list[float]] | None:
    """instant-ngp maps a point to point * scale + offset. There its cube has the side aabb_scale, around 0.5."""
    top, stated = file.top, [field for field in _BOX_FIELDS if field in file.top]
    problem = f"Cannot find the scene's box from {' and '.join(stated) or 'aabb_scale'} in {file.path}"
    with explained((TypeError, ValueError, ArithmeticError), problem, "correct that, or remove it"):
        side, scale = float(file.frames[0].get("aabb_scale", bool(stated))), float(top.get("scale", _NGP_UNITS))
        if "aabb" in top:  # which overrules the other two
            corners = np.array(top["aabb"], np.float64).reshape(2, 3)
            scale, centre = 1 / float(np.ptp(corners, axis=0).max()), corners.mean(axis=0)
        else:
            centre = (0.5 - np.broadcast_to(np.array(top.get("offset", 0.5), np.float64), 3)) * (1 / scale)
        if not scale > 0 or not np.isfinite([*centre, scale, side]).all():
            raise ValueError("it needs finite numbers, and a positive scale")
    if side <= 0:
        return None
    if stated:
        place = f"of side {side / scale:.4g} around {(centre.round(4) + 0).tolist()}"
        assume(
            f"By instant-ngp's {' and '.join(stated)}, a field's scene is in a cube {place}; data.box overrules that."
        )
    return [(centre - side / scale / 2).tolist(), (centre + side / scale / 2).tolist()]
