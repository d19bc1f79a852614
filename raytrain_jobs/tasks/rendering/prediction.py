"""Renders new views: those of a camera file, or an orbit."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.folder import write_whole
from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.config import Data
from raytrain_jobs.tasks.rendering.layouts.transforms import Frame, frame_camera, frame_name, read_frames, reading_frame
from raytrain_jobs.tasks.rendering.model import Renderer
from raytrain_jobs.tasks.rendering.pictures import colour_picture, depth_picture
from raytrain_jobs.tasks.rendering.records import Pose
from raytrain_jobs.vision.images import to_pillow
from raytrain_jobs.vision.outputs import refuse_to_overwrite, signed

_ORBIT_VIEWS = 36
_ORBIT_FRAME_MILLISECONDS = 80


def shot_of(model: Renderer, config: Data, frame: Frame) -> tuple[Camera, Pose | None]:
    """An entry of a camera file may say which `frame` of a person it shows; by default the first."""
    poses, first = model.rig.poses(), config.first_frame
    moment = int(frame.get("frame", first)) - first if poses[0] else 0
    if not 0 <= moment < len(poses):
        raise ValueError(f"its frame is {first + moment}, and the run has {first} to {first + len(poses) - 1}")
    stored_size = [round(side / config.scale) for side in model.rig.size]  # for a file that states none
    return _at_size(frame_camera(frame, *stored_size), *model.rig.size), poses[moment]


def render_cameras(model: Renderer, config: Data, source: Path, out: Path) -> Iterator[Path]:
    if source.is_dir():
        raise InputError(f"{source} is a folder; give a camera file, such as transforms_test.json.")
    frames, shots = read_frames(source), []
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
