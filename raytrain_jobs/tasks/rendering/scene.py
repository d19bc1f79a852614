"""Checks a data set's cameras, and settles where its scene is."""

import zlib
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import ArrayLike

from raytrain_jobs.config.text import read_bytes
from raytrain_jobs.engine.findings import assume, fault
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.cameras import focus_of
from raytrain_jobs.tasks.rendering.config import Data, NeuralBody, RenderingJob
from raytrain_jobs.tasks.rendering.data import pick_views, read_silhouette
from raytrain_jobs.tasks.rendering.records import Layout, Pose, View
from raytrain_jobs.tasks.rendering.warp import face_forward, fit_warp
from raytrain_jobs.vision.scan import read_each, scan

_LEAST_SIDE = 11  # SSIM's window
_LEAST_VERTICES_IN_MASK = 0.5
_VIEWS_CHECKED_QUICKLY = 16


def resolve_scene(job: RenderingJob, layout: Layout) -> None:
    """Settles the background, and for a still scene its space, box and near plane."""
    config, views = job.data, pick_views(layout, "train", job.data)
    check_cameras(views + pick_views(layout, "val", config), config)
    check_masks(views[:_VIEWS_CHECKED_QUICKLY])
    if config.background == "auto":
        config.background = "white" if layout.background == "white" else "black"
    poses = {view.pose.frame: view.pose for view in views if view.pose}
    if isinstance(job.model, NeuralBody):
        if len({len(pose.vertices) for pose in poses.values()}) != 1:
            raise InputError(
                f"model.name is neural_body, which needs the same number of posed vertices in every frame, and "
                f"{config.root} does not have them; for a still scene, set model.name=grid."
            )
        config.warp = None
        return
    if len(poses) > 1:
        raise InputError(
            f"model.name is {job.model.name}, but {config.root} has a moving person; set model.name=neural_body, "
            "or pick one frame with data.frames=[0,0]."
        )
    cameras = [view.camera for view in views if view.camera.is_rigid] or [view.camera for view in views]
    if config.warp == "auto":
        config.warp = None
        if layout.depths and config.box == "auto" and face_forward(cameras, layout.depths[0]):
            matrix, box = fit_warp(
                cameras, layout.depths[0] if config.near == "auto" else config.near or layout.depths[0]
            )
            config.warp = [[float(f"{value:.6g}") for value in row] for row in matrix.round(9)]
            config.box, config.near = box.round(4).tolist(), 0.0
            assume("All cameras face one way, so the field is laid out in perspective, up to infinity (data.warp).")
    focus, distance = focus_of(cameras)
    if config.box == "auto":
        around = next(iter(poses.values())).box.numpy() if poses else focus + distance * np.array([[-1], [1]])
        config.box = np.round(layout.box or around.astype(float), 4).tolist()
    if config.near == "auto":
        config.near = (
            float(f"{0.8 * layout.depths[0] if layout.depths else distance / 5:.4g}")
            if layout.near is None
            else layout.near
        )


def check_cameras(views: list[View], config: Data) -> None:
    for view in views:
        lens = view.camera.lens.scaled(config.scale)
        if min(lens.width, lens.height) < _LEAST_SIDE:
            raise InputError(
                f"data.scale is {config.scale}, which leaves {lens.width} x {lens.height} pixels; raise it."
            )
        if not view.camera.is_rigid:
            fault(
                view.image,
                f"The pose of {view.image} is not rigid: it stretches, shears or mirrors; correct its rotation.",
            )
        for path in (view.image, view.mask):
            if path and not path.is_file():
                fault(path, f"{path} is missing; restore it, or leave its view out.")


def check_masks(views: list[View]) -> None:
    def check(view: View) -> None:
        marked = cv2.dilate(read_silhouette(view), np.ones((5, 5), np.uint8))
        if view.pose is None:
            return
        columns, rows = (
            view.camera.project(cast(Pose, view.pose).vertices.numpy()).round().clip(-1, 2**20).astype(int).T
        )
        in_sight = (rows >= 0) & (rows < marked.shape[0]) & (columns >= 0) & (columns < marked.shape[1])
        # A close camera sees only part of a body.
        if (
            share := marked[rows[in_sight], columns[in_sight]].sum() / max(1, in_sight.sum())
        ) < _LEAST_VERTICES_IN_MASK:
            raise InputError(
                f"Only {share:.0%} of the body's vertices fall inside {view.mask}; check the units "
                "(vertices in metres, and ZJU-MoCap's T in millimetres), "
                "the order of the cameras and the frame numbers."
            )

    masked = [view for view in views if view.mask and view.mask.is_file()]
    read_each("Reading masks", masked, check, lambda view: cast(Path, view.mask))


def view_checksums(views: list[View], config: Data) -> dict[str, int]:
    """A view's labels are its photograph, its mask and its poses. Those are rounded, as machines compute them apart."""

    def files_of(view: View) -> list[Path]:
        return [view.image, view.mask] if view.mask else [view.image]

    def of_files(view: View) -> int:
        return zlib.crc32(b"".join(map(read_bytes, files_of(view))))

    def of_poses(view: View) -> np.ndarray:
        camera, lens = view.camera, view.camera.lens
        parts: list[ArrayLike] = [
            camera.rotation,
            camera.translation,
            [lens.fx, lens.fy, lens.cx, lens.cy, *lens.distortion],
        ]
        parts += [view.pose.vertices.numpy()] if view.pose else []
        return np.rint(np.concatenate([np.ravel(part) for part in parts]) * 1e4).astype(np.int64)

    files = scan("Reading views", config.root, views, of_files, files_of)
    return {view.name: zlib.crc32(of_poses(view).data, start) for view, start in zip(views, files, strict=True)}


def view_table(layout: Layout, config: Data) -> list[dict[str, Any]]:
    rows = []
    for split, views in layout.splits.items():
        lenses = [view.camera.lens.scaled(config.scale) for view in views]
        sizes = ", ".join(sorted({f"{lens.width} x {lens.height}" for lens in lenses})[:3])
        frames = len({view.pose.frame if view.pose else 0 for view in views})
        rows += [{"split": split, "views": len(views), "frames": frames, "size": sizes}] if views else []
    return rows
