"""Where a scene is: its origin, space, box and near plane, and whether its poses make sense."""

import math
from typing import get_args

import numpy as np
import torch

from raytrain_jobs.data.validation import assume, fault, warn
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.cameras import Camera, face_forward, fit_ndc, focus_of, from_convention
from raytrain_jobs.tasks.rendering.config import NeuralBody, PoseConvention, RenderDataConfig, RenderingJob, Splats
from raytrain_jobs.tasks.rendering.views import SceneLayout, in_field_coordinates, pick_views
from raytrain_jobs.tasks.rendering.volume import intersect_box

_FARTHEST = 2000  # in sizes of the scene; there float32 is off by a tenth of a pixel or so
_LEAST_SIZE = 1e-4  # the box is rounded to this
_IN_VIEW, _NEARLY_PARALLEL = math.cos(math.radians(25)), 0.95
_CAMERAS_TRIED = 32


def resolve_scene(job: RenderingJob, layout: SceneLayout) -> None:
    """Settles the background, and for a still scene its origin, space, box and near plane."""
    config, views = job.data, pick_views(layout, "train", job.data)
    if config.background == "auto":
        config.background = "white" if layout.background == "white" else "black"
    poses = {view.pose.frame: view.pose for view in views if view.pose}
    if poses and isinstance(config.origin, list):
        raise InputError(f"data.origin is {config.origin}, but has no effect on a person; remove it.")
    if isinstance(job.model, NeuralBody):
        if len({len(pose.vertices) for pose in poses.values()}) != 1:
            raise InputError(
                f"model.name is neural_body, which needs the same number of posed vertices in every frame, and "
                f"{config.root} does not have them; for a still scene, set model.name=grid."
            )
        if config.skip_faulty and (lost := set(range(max(poses))) - poses.keys()):
            frame = config.first_frame + min(lost)
            raise InputError(f"data.skip_faulty leaves frame {frame} no training view; mend one, or set data.frames.")
        config.warp = None
        return
    if len(poses) > 1:
        raise InputError(
            f"model.name is {job.model.name}, but {config.root} has a moving person; set model.name=neural_body, "
            "or pick one frame with data.frames=[0,0]."
        )
    cameras = [view.camera for view in views if view.camera.is_rigid] or [view.camera for view in views]
    if not poses:
        _check_convention(cameras, layout, config)
        _settle_origin(cameras, config)
    if isinstance(job.model, Splats):  # they need no box, and go anywhere
        config.warp = None
        return
    cameras = [in_field_coordinates(camera, config) for camera in cameras]
    if config.warp == "auto":
        config.warp = None
        if layout.depths and config.box == "auto" and face_forward(cameras, layout.depths[0]):
            nearest = layout.depths[0] if config.near == "auto" else config.near or layout.depths[0]
            matrix, box = fit_ndc(cameras, nearest)
            config.warp = [[float(f"{value:.6g}") for value in row] for row in matrix.round(9)]
            config.box, config.near = box.round(4).tolist(), 0.0
            assume("All cameras face one way, so the field is laid out in perspective, up to infinity (data.warp).")
    focus, distance = _focus_and_size(cameras)
    if config.box == "auto":
        around = focus + distance * np.array([[-1], [1]]) + config.shift
        around = next(iter(poses.values())).box.numpy() if poses else around
        config.box = np.round(layout.box or around.astype(float), 4).tolist()
    if config.near == "auto":
        guess = 0.8 * layout.depths[0] if layout.depths else distance / 5
        config.near = float(f"{guess:.4g}") if layout.near is None else layout.near
    if config.warp is None and not _see_the_box(cameras, config):
        problem = f"No camera sees the box {config.box} beyond the depth {config.near}; set data.box and data.near"
        warn(problem, [_source(layout, config)])


def _source(layout: SceneLayout, config: RenderDataConfig) -> object:
    return layout.sources[0] if layout.sources else config.root


def _focus_and_size(cameras: list[Camera]) -> tuple[np.ndarray, float]:
    focus, distance = focus_of(cameras)
    return focus, distance if distance > _LEAST_SIZE else 1.0


def _near_zero(cameras: list[Camera]) -> list[Camera]:
    return [camera.shifted(cameras[0].position) for camera in cameras]


def _settle_origin(cameras: list[Camera], config: RenderDataConfig) -> None:
    if config.origin != "auto" or config.reading == 1 or isinstance(config.warp, list):
        return
    focus, size = _focus_and_size(_near_zero(cameras))
    if abs(focus := focus + cameras[0].position).max() > _FARTHEST * size:
        config.origin = (focus.round(-math.floor(math.log10(size))) + 0.0).tolist()
        assume(
            f"The scene is too far from zero for float32, so the field is laid out around {config.origin} "
            "(data.origin). data.box, camera files and meshes stay in your coordinates."
        )


def _convergence(cameras: list[Camera]) -> float:
    """The share of the cameras that look at one point from several sides."""
    cameras = _near_zero(cameras)
    focus, axes = focus_of(cameras)[0], np.array([camera.rotation[2] for camera in cameras])
    ways = focus - [camera.origin for camera in cameras]
    looks_there = (ways * axes).sum(axis=1) > _IN_VIEW * np.linalg.norm(ways, axis=1) + _LEAST_SIZE
    return float(looks_there.mean()) if np.linalg.norm(axes.mean(axis=0)) < _NEARLY_PARALLEL else 0.0


def _spread(cameras: list[Camera]) -> float:
    return float(np.ptp([camera.position for camera in cameras], axis=0).max())


def _check_convention(cameras: list[Camera], layout: SceneLayout, config: RenderDataConfig) -> None:
    """A capture may truly look outwards, so poses are never changed unasked, and only a hopeless one is a fault."""
    cameras, source = cameras[:: 1 + len(cameras) // (8 * _CAMERAS_TRIED)], _source(layout, config)
    readings = {
        name: [Camera.from_opengl(camera.lens, from_convention(camera.to_opengl(), name)) for camera in cameras]
        for name in get_args(PoseConvention)
        if name.endswith("to_camera") or not layout.depths  # points in sight show that the axes are right
    }
    best = max(readings, key=lambda name: _convergence(readings[name]))
    if config.poses != "auto" or len(cameras) < 4 or _convergence(cameras) > 0.5 or _convergence(readings[best]) < 0.8:
        if _spread(cameras) < _LEAST_SIZE:
            warn("All training cameras stand at one place, so that depth cannot be learned", [source])
        return
    is_inverted, is_one_place = best.endswith("to_camera"), _spread(cameras) < 0.01 * _spread(readings[best])
    found = "all stand at one place" if is_one_place else "look at no common point"
    other = "as inverted poses" if is_inverted else "with y and z reversed"
    problem = f"The cameras {found}, but read {other} they surround one point"
    if layout.has_matrices:
        problem += f"; set data.poses={best}, or data.poses=camera_to_world if they are right as they are"
    else:
        problem += "; unless they are right, write them as world-to-camera, with y down and z forward"
    if is_one_place and layout.has_matrices and config.reading > 1:
        fault(source, f"{source}: {problem}.")
    else:
        warn(problem, [source])


def _see_the_box(cameras: list[Camera], config: RenderDataConfig) -> bool:
    box = torch.from_numpy(np.array(config.box) - config.shift).float()
    for camera in cameras[:: 1 + len(cameras) // _CAMERAS_TRIED]:
        near, far = intersect_box(*camera.rays(torch.from_numpy(camera.lens.probes())), box, float(config.near))
        if (near < far).any():
            return True
    return False
