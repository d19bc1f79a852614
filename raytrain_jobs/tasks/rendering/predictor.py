"""Rendering's predictor: the views of a camera file, videos, exports and the viewer."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, cast

import numpy as np
from torch import Tensor

from raytrain_jobs.config.text_files import read_json
from raytrain_jobs.data.images import to_pillow
from raytrain_jobs.engine.task import TaskParts
from raytrain_jobs.errors import InputError
from raytrain_jobs.inference.outputs import refuse_to_overwrite, signed
from raytrain_jobs.inference.predictor import HasViewer, Predictor, PredictRequest
from raytrain_jobs.inference.video import mp4_bytes
from raytrain_jobs.storage.folder import write_whole
from raytrain_jobs.tasks.rendering.camera_paths import (
    FRAME_RATE,
    MOST_SECONDS,
    MOST_SIDE,
    NORMALISATION_FILE,
    Film,
    is_camera_path,
    read_camera_path,
    through,
)
from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.config import RenderDataConfig, RenderingJob, Splats
from raytrain_jobs.tasks.rendering.data import RenderingData
from raytrain_jobs.tasks.rendering.frames import Frame, frame_name, reading_frame
from raytrain_jobs.tasks.rendering.meshes import export_meshes
from raytrain_jobs.tasks.rendering.model import Renderer
from raytrain_jobs.tasks.rendering.pixels import colour_picture, depth_picture
from raytrain_jobs.tasks.rendering.shots import Shot, in_time, read_shots, shot_of
from raytrain_jobs.tasks.rendering.splats.files import write_splats
from raytrain_jobs.tasks.rendering.views import Pose, in_field_coordinates, scaled_camera

log = logging.getLogger(__name__)

_ORBIT_VIEWS = 36
_ORBIT_FRAME_MILLISECONDS = 80
_ORBIT_SECONDS = 6
_OTHER_VIDEOS = (".mov", ".mkv", ".webm", ".avi", ".m4v", ".gif")


class RenderingPredictor(Predictor[RenderingJob], HasViewer):
    """Its input is a camera. A result has an `image`, uint8 [H, W, 3], and a `depth` and an `opacity`, [H, W]."""

    options = ("orbit", "fly_through", "seconds", "width")

    def __init__(self, task: TaskParts, tensors: dict[str, Tensor]) -> None:
        super().__init__(task, tensors)
        self.export_formats = ("mesh", "splats") if isinstance(self.job.model, Splats) else ("mesh",)
        config = self.job.data
        unseen = config.first_frame + len(tensors.get("rig.bodies", ()))
        if config.test_frames and config.test_frames[0] < unseen:
            problem = f"data.test_frames is {config.test_frames}, but the run was trained up to frame {unseen - 1}"
            raise InputError(f"{problem}; give later frames, or train with a data.frames that ends earlier.")
        # With one camera and no data.frames, the eighth before the test frames validates.
        derives_val = len(tensors.get("rig.cameras", ())) == 1 and not (config.frames or config.train_cameras)
        if derives_val and config.test_frames and config.test_frames[0] * 7 // 8 < unseen:
            log.warning("With these data.test_frames, the val split has frames that were trained on; score test.")

    def predict_one(self, source: object) -> dict[str, Any]:
        if not isinstance(source, Mapping):
            raise InputError("A rendering run takes a camera: a dict with a transform_matrix and a camera_angle_x.")
        with reading_frame("The camera", 0):
            shot, pose = shot_of(self.model, self.job.data, dict(source))
        maps, size = self.model.render_view(shot, pose), (shot.lens.height, shot.lens.width)
        image = colour_picture(maps["rgb_map"], shot.lens.width).permute(1, 2, 0)
        return {"image": image, "depth": maps["depth_map"].view(size), "opacity": maps["acc_map"].view(size)}

    def predict_files(self, request: PredictRequest) -> list[Path]:
        source, out, model, config = request.source, request.out, self.model, self.job.data
        is_file, is_path = out.suffix.lower() == ".mp4" and not out.is_dir(), bool(source and is_camera_path(source))
        if source and source.is_dir() and len(model.rig.bodies):
            self.training_cameras()  # the first of them looks at a folder of poses
        films = self._films(request, is_file, is_path)
        files = [out] if is_file else [out / f"{name}.mp4" for name in films]
        refuse_to_overwrite(files)
        views = render_cameras(model, config, source, out) if source and not (is_file or is_path) else ()
        stills = chain(views, render_orbit(model, out) if request.orbit and not is_file else ())
        written = list(dict.fromkeys(request.with_progress(stills, "Rendering")))
        for path, (shots, rate) in zip(files, films.values(), strict=True):
            frames = (
                _frame(model, camera, pose, request.width) for camera, pose in request.with_progress(shots, "Rendering")
            )
            write_whole(path, mp4_bytes(frames, rate))
        return written + files

    def _films(self, request: PredictRequest, is_file: bool, is_path: bool) -> dict[str, tuple[list[Shot], float]]:
        """The shots and the frame rate of each video that is asked for, by name."""
        source, seconds, rig, config = request.source, request.seconds, self.model.rig, self.job.data
        _check_video_options(request, is_file, is_path)
        films = {}
        if source and is_path:
            film = read_camera_path(
                source, self._nerfstudio_file() if source.with_name(NORMALISATION_FILE).exists() else {}
            )
            films[source.stem] = film._replace(cameras=[in_field_coordinates(one, config) for one in film.cameras])
        elif source and is_file:
            return {source.stem: (read_shots(self.model, config, source)[1], FRAME_RATE)}
        if request.orbit and is_file:
            films["orbit"] = Film(list(rig.orbit(math.ceil(FRAME_RATE * (seconds or _ORBIT_SECONDS)))))
        if request.fly_through:
            cameras = self.training_cameras()
            count = math.ceil(FRAME_RATE * (seconds or min(max(len(cameras) / 6, _ORBIT_SECONDS), 30)))
            films["fly-through"] = Film(through(cameras, rig.focus, next(rig.orbit(1)).lens, count))
        return {name: (in_time(self.model, film.cameras), film.rate) for name, film in films.items()}

    def _nerfstudio_file(self) -> Frame:
        """The top of the data's transforms.json, which says how its poses were turned from COLMAP's."""
        if self.job.data.format not in ("auto", "transforms") or self.job.data.factory:
            return {}
        layout = cast(RenderingData, self.task.data).layout
        return read_json(layout.sources[0]) if layout.format == "transforms" else {}

    def training_cameras(self) -> list[Camera]:
        """Weights from before release 0.4 do not have them, so they come from the data."""
        if not len(self.model.rig.cameras):
            views = cast(RenderingData, self.task.data).records("train")
            self.model.rig.list_cameras([scaled_camera(view, self.job.data) for view in views])
        return self.model.rig.training_cameras()

    def open_viewer(self, host: str, port: int) -> Any:
        from raytrain_jobs.tasks.rendering.viewer import Viewer

        return Viewer(self.model, self.training_cameras(), self.job.data.first_frame, host, port)

    def export(self, format: str, out: Path) -> Iterator[Path]:
        if format == "splats":
            return iter([write_splats(self.model, self.job.data.shift, out)])
        return export_meshes(self.model, self.job, cast(RenderingData, self.task.data), out)


def _check_video_options(request: PredictRequest, is_file: bool, is_path: bool) -> None:
    if request.out.suffix.lower() in _OTHER_VIDEOS and (request.fly_through or is_path) and not request.out.is_dir():
        raise InputError(f"--out is {request.out}; give an .mp4 file, or a folder.")
    is_timed = request.fly_through or (request.orbit and is_file)
    if is_file and bool(request.source) + request.orbit + request.fly_through > 1:
        raise InputError("--out is one video; give only one of an input, --orbit and --fly-through.")
    if request.seconds is not None and not is_timed:
        raise InputError("--seconds is for --fly-through, and for --orbit with --out NAME.mp4; leave it out.")
    if request.width is not None and not (is_file or is_path or is_timed):
        raise InputError("--width is for videos; leave it out, or give --out NAME.mp4.")
    for name, most in (("seconds", MOST_SECONDS), ("width", MOST_SIDE)):
        if (value := getattr(request, name)) is not None and not 0 < value <= most:
            raise InputError(f"--{name} is {value}; give more than 0, and at most {most}.")


def _frame(model: Renderer, camera: Camera, pose: Pose | None, width: int | None) -> np.ndarray:
    lens = camera.lens.scaled(width / camera.lens.width) if width else camera.lens
    maps = model.render_view(replace(camera, lens=lens), pose)
    return colour_picture(maps["rgb_map"], lens.width).permute(1, 2, 0).cpu().numpy()


def render_cameras(model: Renderer, config: RenderDataConfig, source: Path, out: Path) -> Iterator[Path]:
    frames, shots = read_shots(model, config, source)
    names = _output_names(frames)
    refuse_to_overwrite(folder / f"{name}.png" for name in names for folder in (out, out / "depth"))
    for name, (camera, pose) in zip(names, shots, strict=True):
        maps = model.render_view(camera, pose)
        write_whole(out / f"{name}.png", signed(to_pillow(colour_picture(maps["rgb_map"], camera.lens.width))))
        write_whole(out / "depth" / f"{name}.png", signed(to_pillow(depth_picture(maps, camera.lens))))
        yield out / f"{name}.png"


def _output_names(frames: list[Frame]) -> list[str]:
    """The stems of the listed images, numbered where they are not all different."""
    stems = [PurePosixPath(frame_name(str(frame.get("file_path", "")))).name.lstrip(".") for frame in frames]
    if all(stems) and len(set(stems)) == len(stems):
        return stems
    return [f"{number:04d}_{stem}".rstrip("_") for number, stem in enumerate(stems)]


def render_orbit(model: Renderer, out: Path) -> Iterator[Path]:
    count, path, pictures = max(_ORBIT_VIEWS, len(model.rig.bodies)), out / "orbit.gif", []
    refuse_to_overwrite([path])
    for camera, pose in in_time(model, list(model.rig.orbit(count))):
        maps = model.render_view(camera, pose)
        pictures.append(to_pillow(colour_picture(maps["rgb_map"], camera.lens.width)))
        yield path
    film = {"save_all": True, "append_images": pictures[1:], "duration": _ORBIT_FRAME_MILLISECONDS, "loop": 0}
    write_whole(path, signed(pictures[0], "GIF", **film))
