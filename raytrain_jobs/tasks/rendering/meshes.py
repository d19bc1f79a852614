"""Meshes of a field or of splats, in the formats that `export` writes."""

import math
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import trimesh
from skimage.measure import marching_cubes

from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.folder import write_whole
from raytrain_jobs.tasks.rendering.cameras import ndc_to_world
from raytrain_jobs.tasks.rendering.config import FieldSection, RenderingJob
from raytrain_jobs.tasks.rendering.data import RenderingData
from raytrain_jobs.tasks.rendering.fields.base import RadianceField
from raytrain_jobs.tasks.rendering.masks import in_silhouette
from raytrain_jobs.tasks.rendering.model import Renderer
from raytrain_jobs.tasks.rendering.splats.model import SplatScene
from raytrain_jobs.tasks.rendering.splats.surface import fused_surface, usual_box
from raytrain_jobs.tasks.rendering.views import View

_MOST_POINTS = 2**28
_POINTS_AT_ONCE = 2**16
MESH_FORMATS = ("ply", "obj", "stl", "off", "glb", "gltf", "dae", "3mf")
_PRECISE_FORMATS = ("ply", "obj", "off", "glb", "gltf")
_LIBRARIES = {"dae": ("collada", "pycollada"), "3mf": ("lxml", "lxml")}


def export_meshes(model: Renderer | SplatScene, job: RenderingJob, data: RenderingData, out: Path) -> Iterator[Path]:
    """A mesh file's name gets the scene, or a person's first frame. Any other is a folder for all frames."""
    poses, is_file = model.rig.poses(), out.suffix[1:].lower() in MESH_FORMATS and not out.is_dir()
    for pose in poses[:1] if is_file else poses:
        name = f"frame{job.data.first_frame + pose.frame:04d}.ply" if pose else "mesh.ply"
        trained = data.records("train") if pose else []
        views = [view for view in trained if pose and view.pose and view.pose.frame == pose.frame]
        write_mesh(model, job, views, out if is_file else out / name)
        yield out if is_file else out / name


def write_mesh(model: Renderer | SplatScene, job: RenderingJob, views: list[View], path: Path) -> None:
    """`views` are the training views of one frame of a person, or none for a scene."""
    format = path.suffix[1:].lower()
    if format in _LIBRARIES and find_spec(_LIBRARIES[format][0]) is None:
        fix = f"pip install {_LIBRARIES[format][1]}, or use .glb"
        raise InputError(f"--out is {path}, and that format needs a library; {fix}.")
    if any(job.data.shift) and format not in _PRECISE_FORMATS:
        problem = f"--out is {path}, and that format would round coordinates as far out as {job.data.origin}"
        raise InputError(f"{problem}; use one of {', '.join(_PRECISE_FORMATS)}.")
    if isinstance(model, SplatScene):
        box = usual_box(model) if job.data.box == "auto" else np.array(job.data.box) - job.data.shift
        vertices, faces = fused_surface(model, box[0], *_lattice(box[1] - box[0], job.model.mesh_voxel))
    else:
        vertices, faces = _density_surface(model.field, job, views)
    write_whole(path, _encode_mesh(vertices, faces, format, job.data.shift))


def _lattice(extent: np.ndarray, voxel: float | None) -> tuple[float, tuple[int, ...]]:
    voxel = voxel or float(extent.max()) / 256
    shape = tuple(int(cells) + 1 for cells in extent / voxel)
    if math.prod(shape) > _MOST_POINTS:
        raise InputError(f"model.mesh_voxel is {voxel}, which needs a lattice of {shape}; raise it.")
    return voxel, shape


def _density_surface(field: RadianceField, job: RenderingJob, views: list[View]) -> tuple[np.ndarray, np.ndarray]:
    posed, config = field.pose(views[0].pose if views else None), cast(FieldSection, job.model)
    bounds = field.bounds(posed)
    lower, extent = bounds[0].cpu().numpy(), (bounds[1] - bounds[0]).cpu().numpy()
    voxel, shape = _lattice(extent, config.mesh_voxel or (0.005 if views else None))
    level = config.mesh_density or (5.0 if views else 30 / float(np.ptp(np.array(job.data.box), axis=0).max()))
    silhouettes = [in_silhouette(view, job.data.reading) for view in views]
    density = np.zeros(math.prod(shape), np.float32)
    for start in range(0, len(density), _POINTS_AT_ONCE):
        places = np.arange(start, min(start + _POINTS_AT_ONCE, len(density)))
        points = lower + voxel * np.stack(np.unravel_index(places, shape), axis=1)
        for locate in silhouettes:
            in_sight, inside = locate(points)
            kept = inside | ~in_sight  # a camera says nothing about what is out of its sight
            places, points = places[kept], points[kept]
        density[places] = field.density(torch.from_numpy(points).to(bounds), posed).cpu().numpy()
    if not (most := density.max()) > level:
        raise InputError(f"The greatest density is {most:.3g}; train longer, or set model.mesh_density below that.")
    # A rim of empty space closes the surface where it touches the box.
    vertices, faces, *_ = marching_cubes(np.pad(density.reshape(shape), 1), level, gradient_direction="ascent")
    vertices = lower + voxel * (vertices - 1)
    return ndc_to_world(np.array(job.data.warp), vertices) if job.data.warp else vertices, faces


def _encode_mesh(vertices: np.ndarray, faces: np.ndarray, format: str, shift: list[float]) -> bytes:
    """trimesh writes PLY and glTF in float32, which cannot hold georeferenced vertices."""
    mesh: trimesh.Trimesh | trimesh.Scene = trimesh.Trimesh(vertices, faces, process=False)
    if any(shift) and format == "ply":
        lines = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
        lines += [f"property double {axis}" for axis in "xyz"]
        lines += [f"element face {len(faces)}", "property list uchar int vertex_indices", "end_header", ""]
        rows = np.empty(len(faces), [("count", "u1"), ("corners", "<i4", 3)])
        rows["count"], rows["corners"] = 3, faces
        return "\n".join(lines).encode() + (vertices + np.array(shift)).astype("<f8").tobytes() + rows.tobytes()
    if any(shift):
        mesh = trimesh.Scene(mesh) if format in ("glb", "gltf") else mesh  # a scene's node holds the shift
        mesh.apply_translation(shift)
    options: dict[str, Any] = {"embed_buffers": True} if format == "gltf" else {}
    content = mesh.export(file_type=format, **options)
    if isinstance(content, dict):  # glTF's files by name, of which embedding leaves one
        (content,) = content.values()
    return content.encode() if isinstance(content, str) else content
