"""Rendering's predictor: the views of a camera file, an orbit, and meshes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, cast

import numpy as np
import torch
import trimesh
from skimage.measure import marching_cubes

from raytrain_jobs.data.images import to_pillow
from raytrain_jobs.errors import InputError
from raytrain_jobs.inference.outputs import refuse_to_overwrite, signed
from raytrain_jobs.inference.predictor import Predictor, PredictRequest
from raytrain_jobs.storage.folder import write_whole
from raytrain_jobs.tasks.rendering.cameras import Camera, ndc_to_world
from raytrain_jobs.tasks.rendering.config import RenderDataConfig, RenderingJob
from raytrain_jobs.tasks.rendering.data import RenderingData
from raytrain_jobs.tasks.rendering.fields.base import RadianceField
from raytrain_jobs.tasks.rendering.frames import Frame, frame_camera, frame_name, read_frames, reading_frame
from raytrain_jobs.tasks.rendering.lenses import with_true_rays
from raytrain_jobs.tasks.rendering.masks import in_silhouette
from raytrain_jobs.tasks.rendering.model import Renderer
from raytrain_jobs.tasks.rendering.pixels import colour_picture, depth_picture
from raytrain_jobs.tasks.rendering.views import Pose, View, in_field_coordinates

_ORBIT_VIEWS = 36
_ORBIT_FRAME_MILLISECONDS = 80
_MOST_POINTS = 2**28
_POINTS_AT_ONCE = 2**16
MESH_FORMATS = ("ply", "obj", "stl", "off", "glb", "gltf", "dae", "3mf")
_PRECISE_FORMATS = ("ply", "obj", "off", "glb", "gltf")
_LIBRARIES = {"dae": ("collada", "pycollada"), "3mf": ("lxml", "lxml")}


class RenderingPredictor(Predictor[RenderingJob]):
    """Its input is a camera. A result has an `image`, uint8 [H, W, 3], and a `depth` and an `opacity`, [H, W]."""

    options = ("orbit",)
    export_formats = ("mesh",)

    def predict_one(self, source: object) -> dict[str, Any]:
        if not isinstance(source, Mapping):
            raise InputError("A rendering run takes a camera: a dict with a transform_matrix and a camera_angle_x.")
        with reading_frame("The camera", 0):
            shot, pose = shot_of(self.model, self.job.data, dict(source))
        maps, size = self.model.render_view(shot, pose), (shot.lens.height, shot.lens.width)
        image = colour_picture(maps["rgb_map"], shot.lens.width).permute(1, 2, 0)
        return {"image": image, "depth": maps["depth_map"].view(size), "opacity": maps["acc_map"].view(size)}

    def predict_files(self, request: PredictRequest) -> tuple[list[Path], list[str]]:
        views = render_cameras(self.model, self.job.data, request.source, request.out) if request.source else ()
        written = chain(views, render_orbit(self.model, request.out) if request.orbit else ())
        return list(dict.fromkeys(request.with_progress(written, "Rendering"))), []

    def export(self, format: str, out: Path) -> Iterator[Path]:
        """A mesh file's name gets the scene, or a person's first frame. Any other is a folder for all frames."""
        poses, is_file = self.model.rig.poses(), out.suffix[1:].lower() in MESH_FORMATS and not out.is_dir()
        for pose in poses[:1] if is_file else poses:
            name = f"frame{self.job.data.first_frame + pose.frame:04d}.ply" if pose else "mesh.ply"
            trained = cast(RenderingData, self.task.data).records("train") if pose else []
            views = [view for view in trained if view.pose and view.pose.frame == pose.frame]
            write_mesh(self.model.field, self.job, views, out if is_file else out / name)
            yield out if is_file else out / name


def shot_of(model: Renderer, config: RenderDataConfig, frame: Frame) -> tuple[Camera, Pose | None]:
    """An entry of a camera file may say which `frame` of a person it shows; by default the first."""
    poses, first = model.rig.poses(), config.first_frame
    moment = int(frame.get("frame", first)) - first if poses[0] else 0
    if not 0 <= moment < len(poses):
        raise ValueError(f"its frame is {first + moment}, and the run has {first} to {first + len(poses) - 1}")
    stored_size = [round(side / config.scale) for side in model.rig.size]  # for a file that states none
    camera = in_field_coordinates(frame_camera(frame, stored_size[0], stored_size[1], config), config)
    camera = camera if config.reading == 1 else replace(camera, lens=with_true_rays(camera.lens))
    return _at_size(camera, *model.rig.size), poses[moment]


def render_cameras(model: Renderer, config: RenderDataConfig, source: Path, out: Path) -> Iterator[Path]:
    if source.is_dir():
        raise InputError(f"{source} is a folder; give a camera file, such as transforms_test.json.")
    frames, shots = read_frames(source, config)[1], []
    for number, frame in enumerate(frames):
        with reading_frame(source, number):
            shots.append(shot_of(model, config, frame))
    names = _output_names(frames)
    refuse_to_overwrite(folder / f"{name}.png" for name in names for folder in (out, out / "depth"))
    for name, (camera, pose) in zip(names, shots, strict=True):
        maps = model.render_view(camera, pose)
        write_whole(out / f"{name}.png", signed(to_pillow(colour_picture(maps["rgb_map"], camera.lens.width))))
        write_whole(out / "depth" / f"{name}.png", signed(to_pillow(depth_picture(maps, camera.lens))))
        yield out / f"{name}.png"


def _at_size(camera: Camera, width: int, height: int) -> Camera:
    """Keeps the width of the view. A camera of another shape sees more or less height, unstretched."""
    lens = camera.lens.resized(width, max(1, round(camera.lens.height * width / camera.lens.width)))
    return replace(camera, lens=replace(lens, height=height, cy=lens.cy + (height - lens.height) / 2))


def _output_names(frames: list[Frame]) -> list[str]:
    """The stems of the listed images, numbered where they are not all different."""
    stems = [PurePosixPath(frame_name(str(frame.get("file_path", "")))).name.lstrip(".") for frame in frames]
    if all(stems) and len(set(stems)) == len(stems):
        return stems
    return [f"{number:04d}_{stem}".rstrip("_") for number, stem in enumerate(stems)]


def render_orbit(model: Renderer, out: Path) -> Iterator[Path]:
    """A person moves through all frames during the turn."""
    poses = model.rig.poses()
    count, path, pictures = max(_ORBIT_VIEWS, len(poses)), out / "orbit.gif", []
    refuse_to_overwrite([path])
    for number, camera in enumerate(model.rig.orbit(count)):
        maps = model.render_view(camera, poses[number * len(poses) // count])
        pictures.append(to_pillow(colour_picture(maps["rgb_map"], camera.lens.width)))
        yield path
    film = {"save_all": True, "append_images": pictures[1:], "duration": _ORBIT_FRAME_MILLISECONDS, "loop": 0}
    write_whole(path, signed(pictures[0], "GIF", **film))


def write_mesh(field: RadianceField, job: RenderingJob, views: list[View], path: Path) -> None:
    """`views` are the training views of one frame of a person, or none for a scene."""
    format = path.suffix[1:].lower()
    if format in _LIBRARIES and find_spec(_LIBRARIES[format][0]) is None:
        fix = f"pip install {_LIBRARIES[format][1]}, or use .glb"
        raise InputError(f"--out is {path}, and that format needs a library; {fix}.")
    if any(job.data.shift) and format not in _PRECISE_FORMATS:
        problem = f"--out is {path}, and that format would round coordinates as far out as {job.data.origin}"
        raise InputError(f"{problem}; use one of {', '.join(_PRECISE_FORMATS)}.")
    posed = field.pose(views[0].pose if views else None)
    bounds = field.bounds(posed)
    lower, extent = bounds[0].cpu().numpy(), (bounds[1] - bounds[0]).cpu().numpy()
    voxel = job.model.mesh_voxel or (0.005 if views else float(extent.max()) / 256)
    level = job.model.mesh_density or (5.0 if views else 30 / float(np.ptp(np.array(job.data.box), axis=0).max()))
    shape = tuple(int(cells) + 1 for cells in extent / voxel)
    if math.prod(shape) > _MOST_POINTS:
        raise InputError(f"model.mesh_voxel is {voxel}, which needs a lattice of {shape}; raise it.")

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
    vertices = ndc_to_world(np.array(job.data.warp), vertices) if job.data.warp else vertices
    write_whole(path, _encode_mesh(vertices, faces, format, job.data.shift))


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
