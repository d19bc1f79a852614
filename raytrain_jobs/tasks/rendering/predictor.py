"""Rendering's predictor: the views of a camera file, an orbit, and meshes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, cast

from torch import Tensor

from raytrain_jobs.data.images import to_pillow
from raytrain_jobs.engine.task import TaskParts
from raytrain_jobs.errors import InputError
from raytrain_jobs.inference.outputs import refuse_to_overwrite, signed
from raytrain_jobs.inference.predictor import Predictor, PredictRequest
from raytrain_jobs.storage.folder import write_whole
from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.config import RenderDataConfig, RenderingJob
from raytrain_jobs.tasks.rendering.data import RenderingData
from raytrain_jobs.tasks.rendering.exports import export, export_formats
from raytrain_jobs.tasks.rendering.frames import Frame, frame_camera, frame_name, read_frames, reading_frame
from raytrain_jobs.tasks.rendering.lenses import with_true_rays
from raytrain_jobs.tasks.rendering.model import Renderer
from raytrain_jobs.tasks.rendering.pixels import colour_picture, depth_picture
from raytrain_jobs.tasks.rendering.views import Pose, in_field_coordinates

_ORBIT_VIEWS = 36
_ORBIT_FRAME_MILLISECONDS = 80


class RenderingPredictor(Predictor[RenderingJob]):
    """Its input is a camera. A result has an `image`, uint8 [H, W, 3], and a `depth` and an `opacity`, [H, W]."""

    options = ("orbit",)

    def __init__(self, task: TaskParts, tensors: dict[str, Tensor]) -> None:
        super().__init__(task, tensors)
        self.export_formats = export_formats(self.job)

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
        return export(format, self.model, self.job, cast(RenderingData, self.task.data), out)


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
