"""A field's surface as a triangle mesh, in world units."""

import math
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import torch
import trimesh
from skimage.measure import marching_cubes

from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.folder import write_whole
from raytrain_jobs.tasks.rendering.config import RenderingJob
from raytrain_jobs.tasks.rendering.data import read_silhouette
from raytrain_jobs.tasks.rendering.fields.base import Field
from raytrain_jobs.tasks.rendering.records import View
from raytrain_jobs.tasks.rendering.warp import unwarp

_MOST_POINTS = 2**28
_POINTS_AT_ONCE = 2**16
MESH_FORMATS = ("ply", "obj", "stl", "off", "glb", "gltf", "dae", "3mf")
_LIBRARIES = {"dae": ("collada", "pycollada"), "3mf": ("lxml", "lxml")}


def write_mesh(field: Field, job: RenderingJob, views: list[View], path: Path) -> None:
    """`views` are the training views of one frame of a person, or none for a scene."""
    format = path.suffix[1:].lower()
    if format in _LIBRARIES and find_spec(_LIBRARIES[format][0]) is None:
        raise InputError(
            f"--out is {path}, and that format needs a library; pip install {_LIBRARIES[format][1]}, or use .glb."
        )
    posed = field.pose(views[0].pose if views else None)
    bounds = field.bounds(posed)
    lower, extent = bounds[0].cpu().numpy(), (bounds[1] - bounds[0]).cpu().numpy()
    voxel = job.model.mesh_voxel or (0.005 if views else float(extent.max()) / 256)
    level = job.model.mesh_density or (5.0 if views else 30 / float(np.ptp(np.array(job.data.box), axis=0).max()))
    shape = tuple(int(cells) + 1 for cells in extent / voxel)
    if math.prod(shape) > _MOST_POINTS:
        raise InputError(f"model.mesh_voxel is {voxel}, which needs a lattice of {shape}; raise it.")

    silhouettes = [cv2.dilate(read_silhouette(view), np.ones((5, 5), np.uint8)) for view in views]
    density = np.zeros(math.prod(shape), np.float32)
    for start in range(0, len(density), _POINTS_AT_ONCE):
        places = np.arange(start, min(start + _POINTS_AT_ONCE, len(density)))
        points = lower + voxel * np.stack(np.unravel_index(places, shape), axis=1)
        for view, silhouette in zip(views, silhouettes, strict=True):
            inside = _is_inside(silhouette, view.camera.project(points))
            places, points = places[inside], points[inside]
        density[places] = field.density(torch.from_numpy(points).to(bounds), posed).cpu().numpy()
    if not density.max() > level:
        raise InputError(
            f"The greatest density is {density.max():.3g}; train longer, or set model.mesh_density below that."
        )

    # A rim of empty space closes the surface where it touches the box.
    vertices, faces, *_ = marching_cubes(np.pad(density.reshape(shape), 1), level, gradient_direction="ascent")
    vertices = lower + voxel * (vertices - 1)
    mesh = trimesh.Trimesh(
        unwarp(np.array(job.data.warp), vertices) if job.data.warp else vertices, faces, process=False
    )
    content = mesh.export(file_type=format, **({"embed_buffers": True} if format == "gltf" else {}))
    if isinstance(content, dict):  # glTF's files by name, of which embedding leaves one
        (content,) = content.values()
    write_whole(path, content.encode() if isinstance(content, str) else content)


def _is_inside(silhouette: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """A camera says nothing about what is out of its sight."""
    columns, rows = pixels.round().clip(-1, 2**20).astype(int).T
    in_sight = (rows >= 0) & (rows < silhouette.shape[0]) & (columns >= 0) & (columns < silhouette.shape[1])
    return ~in_sight | (silhouette[rows * in_sight, columns * in_sight] > 0)
