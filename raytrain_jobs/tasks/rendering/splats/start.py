"""The first Gaussians: at the data's points, inside the silhouettes' hull, or at random along the cameras' rays."""

import math
from typing import cast

import numpy as np
import torch
from scipy.spatial import KDTree

from raytrain_jobs.data.images import read_image
from raytrain_jobs.data.validation import assume
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.cameras import Camera, focus_of
from raytrain_jobs.tasks.rendering.config import RenderingJob, Splats
from raytrain_jobs.tasks.rendering.pixels import Picture, load_picture
from raytrain_jobs.tasks.rendering.splats.gaussians import SH_0, Gaussians
from raytrain_jobs.tasks.rendering.views import PointCloud, SceneLayout, View, scaled_camera

_OPACITY, _SIZE = 0.2, 0.5
_VIEWS_LOOKED_AT = 32
_LEAST_POINTS = 10
_MOST_DRAWN = 100_000
_HULL_TRIES, _HULL_ROUNDS = 100_000, 4
_NEAREST, _FARTHEST = 0.4, 2.5  # in units of the scene
_WHERE = {
    "points": "at the 3D points of the data",
    "hull": "inside the hull of the images' silhouettes",
    "random": "at random along the cameras' rays, for want of 3D points and silhouettes",
}


def choose_start(job: RenderingJob, layout: SceneLayout) -> str:
    choice, view = cast(Splats, job.model).start, layout.splits["train"][0]
    if choice in ("auto", "points") and _has_points(layout, is_needed=choice == "points"):
        found = "points"
    elif choice in ("auto", "hull") and view.image.is_file() and _has_silhouette(view):
        found = "hull"
    else:
        found = "random"
    if choice == "auto":
        assume(f"The splats start {_WHERE[found]} (model.start).")
    elif choice != found:
        lack = "no COLMAP points and no ply_file_path" if choice == "points" else "no transparent background"
        raise InputError(f"model.start is {choice}, but {job.data.root} has {lack}; set model.start=auto.")
    return found


def _has_points(layout: SceneLayout, is_needed: bool) -> bool:
    try:
        return layout.points is not None and len(layout.points().positions) >= _LEAST_POINTS
    except InputError as error:
        if is_needed:
            raise
        assume(f"The splats cannot start at the data's points. {error}")
        return False


def _has_silhouette(view: View) -> bool:
    return bool(view.pose or view.alpha or view.clear_greys or (read_image(view.image, "RGBA")[3] < 128).any())


def scene_unit(cameras: list[Camera], layout: SceneLayout) -> float:
    """Parallel cameras have no focus to measure to, but the scene is seldom nearer than they are apart."""
    spread = float(np.linalg.norm(np.std([camera.origin for camera in cameras], axis=0)))
    return layout.depths[1] if layout.depths else max(focus_of(cameras)[1], spread, 1e-4)


def first_gaussians(job: RenderingJob, layout: SceneLayout, unit: float) -> Gaussians:
    """It draws from NumPy's global generator."""
    config, views = cast(Splats, job.model), layout.splits["train"]
    count = max(1, min(config.budget // 2, _MOST_DRAWN))
    box = None if job.data.box == "auto" else np.array(job.data.box) - job.data.shift
    if config.start == "points" and layout.points:
        cloud = layout.points()
        cloud = cloud._replace(positions=cloud.positions - job.data.shift)
    else:
        pictures = [load_picture(view, job.data, True) for view in views[:: -(-len(views) // _VIEWS_LOOKED_AT)]]
        if config.start == "hull":
            focus = focus_of([scaled_camera(view, job.data) for view in views])[0]
            cloud = _in_hull(pictures, focus + unit * np.array([[-1], [1]]) if box is None else box, count)
        else:
            cloud = _along_rays(pictures, unit, count)
    inside = np.ones(len(cloud.positions), bool) if box is None else _is_inside(cloud.positions, box)
    if not inside.any():
        fix = "correct data.box" if box is not None else "check the poses, or set model.start=random"
        raise InputError(f"model.start is {config.start}, which leaves no place to start from; {fix}.")
    kept = np.random.permutation(np.flatnonzero(inside))[: config.budget]
    return _balls(cloud.positions[kept] / unit, cloud.colours[kept], config.sh_degree)


def _is_inside(points: np.ndarray, box: np.ndarray) -> np.ndarray:
    return ((box[0] <= points) & (points <= box[1])).all(axis=1)


def _balls(positions: np.ndarray, colours: np.ndarray, degree: int) -> Gaussians:
    """Each is about as large as the gaps to its three nearest neighbours."""
    gaps = KDTree(positions).query(positions, k=4)[0][:, 1:].clip(1e-4, 0.2)
    scales, count = np.log(_SIZE * np.sqrt(np.square(gaps).mean(axis=1, keepdims=True))), len(positions)
    parts = [positions, scales.repeat(3, axis=1), np.random.randn(count, 4)]
    parts += [np.full(count, math.log(_OPACITY / (1 - _OPACITY))), (colours / 255 - 0.5) / SH_0]
    return Gaussians(
        *(torch.from_numpy(part).float() for part in [*parts, np.zeros((count, (degree + 1) ** 2 - 1, 3))])
    )


def _in_hull(pictures: list[Picture], box: np.ndarray, count: int) -> PointCloud:
    """Points that at least half of the cameras see, and none as background. Each round draws nearer to those found."""
    found = np.zeros((0, 3))
    for _ in range(_HULL_ROUNDS):
        points = np.random.uniform(box[0], box[1], (max(_HULL_TRIES, 4 * count), 3))
        sightings = np.zeros(len(points))
        for picture in pictures:
            if len(points):
                in_sight, pixels = picture.camera.pixels_of(points)
                sightings[in_sight] += 1
                clear = in_sight[(cast(torch.Tensor, picture.alpha)[pixels] == 0).numpy()]
                points, sightings = np.delete(points, clear, axis=0), np.delete(sightings, clear)
        if len(found := np.vstack([found, points[sightings >= len(pictures) / 2]])) >= count:
            break
        if len(found) >= _LEAST_POINTS:
            margin = 0.1 * np.ptp(found, axis=0).max()
            box = np.array([found.min(axis=0) - margin, found.max(axis=0) + margin]).clip(*box)
    return PointCloud(found[:count], np.full((len(found[:count]), 3), 128))


def _along_rays(pictures: list[Picture], unit: float, count: int) -> PointCloud:
    positions, colours = [], []
    for picture in pictures:
        pixels = torch.from_numpy(np.random.choice(picture.scored.nonzero()[:, 0], -(-count // len(pictures))))
        origins, directions = (part.numpy() for part in picture.camera.rays(pixels))
        depths = unit * np.exp(np.random.uniform(math.log(_NEAREST), math.log(_FARTHEST), (len(pixels), 1)))
        positions.append(origins + depths * directions)
        colours.append(picture.colours[pixels].numpy())
    return PointCloud(np.vstack(positions), np.vstack(colours))
