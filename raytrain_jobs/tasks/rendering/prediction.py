"""Renders new views: those of a camera file, or an orbit."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.config import Data
from raytrain_jobs.tasks.rendering.layouts.transforms import Frame, frame_camera, frame_name, read_frames, reading_frame
from raytrain_jobs.tasks.rendering.model import Renderer
from raytrain_jobs.tasks.rendering.pictures import colour_picture, depth_picture
from raytrain_jobs.tasks.rendering.records import Pose
from raytrain_jobs.vision.images import refuse_to_overwrite, to_pillow, write_prediction

_ORBIT_VIEWS = 36
_ORBIT_FRAME_MILLISECONDS = 80


def render_cameras(model: Renderer, config: Data, source: Path, poses: list[Pose | None], out: Path) -> Iterator[Path]:
    """A frame of the file may say which `frame` of a person it shows; by default the first."""
    if source.is_dir():
        raise InputError(f"{source} is a folder; give a camera file, such as transforms_test.json.")
    frames, shots, first = read_frames(source), [], config.first_frame
    stored_size = [round(side / config.scale) for side in model.rig.size]  # for a file that states none
    for number, frame in enumerate(frames):
        with reading_frame(source, number):
            moment = int(frame.get("frame", first)) - first if poses[0] else 0
            if not 0 <= moment < len(poses):
                raise ValueError(f"its frame is {first + moment}, and the run has {first} to {first + len(poses) - 1}")
            shots.append((_at_size(frame_camera(frame, *stored_size), *model.rig.size), poses[moment]))
    names = _output_names(frames)
    refuse_to_overwrite(folder / f"{name}.png" for name in names for folder in (out, out / "depth"))
    for name, (camera, pose) in zip(names, shots, strict=True):
        maps = model.render_view(camera, pose)
        write_prediction(to_pillow(colour_picture(maps["rgb_map"], camera.lens.width)), out / f"{name}.png")
        write_prediction(to_pillow(depth_picture(maps, camera.lens)), out / "depth" / f"{name}.png")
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


def render_orbit(model: Renderer, poses: list[Pose | None], out: Path) -> Iterator[Path]:
    """A person moves through all frames during the turn."""
    count, path, pictures = max(_ORBIT_VIEWS, len(poses)), out / "orbit.gif", []
    refuse_to_overwrite([path])
    for number, camera in enumerate(model.rig.orbit(count)):
        maps = model.render_view(camera, poses[number * len(poses) // count])
        pictures.append(to_pillow(colour_picture(maps["rgb_map"], camera.lens.width)))
        yield path
    write_prediction(
        pictures[0], path, save_all=True, append_images=pictures[1:], duration=_ORBIT_FRAME_MILLISECONDS, loop=0
    )
