"""Checks a scene's cameras, files and masks, and takes the checksums that show a later change."""

import zlib
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from raytrain_jobs.config.text_files import read_bytes
from raytrain_jobs.data.scan import check_pixels, read_each, scan
from raytrain_jobs.data.validation import fault, warn
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.config import RenderDataConfig
from raytrain_jobs.tasks.rendering.masks import in_silhouette, usable_pixels
from raytrain_jobs.tasks.rendering.pixels import load_picture
from raytrain_jobs.tasks.rendering.views import SceneLayout, View, pick_views

_LEAST_SIDE = 11  # SSIM's window
_LEAST_VERTICES_IN_MASK = 0.5
_MOST_BLIND = 0.75


def check_cameras(views: list[View], config: RenderDataConfig) -> None:
    partly_blind = []
    for view in views:
        lens = view.camera.lens.scaled(config.scale)
        if min(lens.width, lens.height) < _LEAST_SIDE:
            size = f"{lens.width} x {lens.height}"
            raise InputError(f"data.scale is {config.scale}, which leaves {size} pixels; raise it.")
        if not view.camera.is_rigid:
            problem = f"The pose of {view.image} is not rigid: it stretches, shears or mirrors"
            fault(view.image, f"{problem}; correct its rotation.", sample=view.name)
        if lens.blind_share > _MOST_BLIND:
            problem = f"The lens of {view.image} gives most of its pixels no ray"
            fault(view.image, f"{problem}; correct its focal length or distortion.", sample=view.name)
        elif lens.blind_share:
            partly_blind.append(view.image)
        for path in (path for path in view.files if not path.is_file()):
            fault(path, f"{path} is missing; restore it, or leave its view out.", sample=view.name)
    warn("The lens model gives the outermost pixels no ray, so those are left out", partly_blind)


def check_files(layout: SceneLayout, config: RenderDataConfig) -> None:
    splits, views = layout.splits, pick_views(layout, "all", config)
    check_pixels(config.root, {of: [view.image for view in splits[of] if view.image.is_file()] for of in splits})
    check_masks(views, config)
    whole = [view for view in views if all(path.is_file() for path in view.files)]
    read_each("Loading views", whole, lambda view: bool(load_picture(view, config)), lambda view: view.image)


def check_masks(views: list[View], config: RenderDataConfig) -> list[float]:
    """Returns the shares of a scene's masked views that are left in."""

    def check(view: View) -> float | None:
        if view.pose is None:
            return float(cast(np.ndarray, usable_pixels(view, config.reading)).mean())
        in_sight, inside = in_silhouette(view, config.reading)(view.pose.vertices.numpy())
        # A close camera sees only part of a body.
        if (share := inside.sum() / max(1, in_sight.sum())) < _LEAST_VERTICES_IN_MASK:
            raise InputError(
                f"Only {share:.0%} of the body's vertices fall inside {view.mask}; check the units "
                "(vertices in metres, and ZJU-MoCap's T in millimetres), "
                "the order of the cameras and the frame numbers."
            )
        return None

    masked = [view for view in views if (view.mask or view.dynamic_mask) and all(m.is_file() for m in view.masks)]
    return [
        share for share in read_each("Reading masks", masked, check, lambda view: view.masks[0]) if share is not None
    ]


def view_checksums(views: list[View], config: RenderDataConfig) -> dict[str, int]:
    """A view's labels are its photograph, its mask and its poses. Those are rounded, as machines compute them apart."""

    def of_files(view: View) -> int:
        return zlib.crc32(b"".join(map(read_bytes, view.files)))

    def of_poses(view: View) -> np.ndarray:
        camera, lens = view.camera, view.camera.lens
        optics = [lens.fx, lens.fy, lens.cx, lens.cy, *lens.distortion]
        parts: list[ArrayLike] = [camera.rotation, camera.translation, optics]
        parts += [view.pose.vertices.numpy()] if view.pose else []
        return np.rint(np.concatenate([np.ravel(part) for part in parts]) * 1e4).astype(np.int64)

    files = scan("Reading views", config.root, views, of_files, lambda view: view.files)
    return {view.name: zlib.crc32(of_poses(view).data, start) for view, start in zip(views, files, strict=True)}
