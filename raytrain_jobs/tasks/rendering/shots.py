"""What a picture is drawn from: a camera, and for a person a pose."""

from dataclasses import replace
from pathlib import Path

from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.bodies import Motion, posed
from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.config import RenderDataConfig
from raytrain_jobs.tasks.rendering.frames import Frame, frame_camera, read_frames, reading_frame
from raytrain_jobs.tasks.rendering.lenses import with_true_rays
from raytrain_jobs.tasks.rendering.model import Renderer
from raytrain_jobs.tasks.rendering.views import Pose, in_field_coordinates

Shot = tuple[Camera, Pose | None]


def shot_of(model: Renderer, config: RenderDataConfig, frame: Frame) -> Shot:
    """An entry of a camera file may say which `frame` of a person it shows, or bring a pose of its own."""
    poses, first = model.rig.poses(), config.first_frame
    moment = int(frame.get("frame", first)) - first if poses[0] else 0
    if not 0 <= moment < len(poses):
        raise ValueError(f"its frame is {first + moment}, and the run has {first} to {first + len(poses) - 1}")
    stored_size = [round(side / config.scale) for side in model.rig.size]  # for a file that states none
    camera = in_field_coordinates(frame_camera(frame, stored_size[0], stored_size[1], config), config)
    camera = camera if config.reading == 1 else replace(camera, lens=with_true_rays(camera.lens))
    pose = poses[moment]
    if "vertices" in frame:  # it has the looks of its frame, or else of the last
        looks = moment if "frame" in frame else len(poses) - 1
        pose = _fitting(model, posed(looks, frame["vertices"], frame["Rh"], frame["Th"]), "The camera's entry")
    return _at_size(camera, *model.rig.size), pose


def _fitting(model: Renderer, pose: Pose, source: object) -> Pose:
    if not len(bodies := model.rig.bodies):
        raise InputError(f"{source} has a person's vertices, but the run is of a still scene; give cameras alone.")
    if len(pose.vertices) != (count := bodies.shape[1] - 4):
        raise InputError(f"{source} has {len(pose.vertices)} vertices; give the {count} of the body that was trained.")
    return pose


def read_shots(model: Renderer, config: RenderDataConfig, source: Path) -> tuple[list[Frame], list[Shot]]:
    """Of a camera file, or of a folder of poses, which the first training camera then looks at."""
    if source.is_dir() and (motion := Motion(source)).folder.is_dir():
        numbers, last = motion.numbers(), len(model.rig.bodies) - 1
        poses = [_fitting(model, motion.pose(number, last), motion.files(number)[0]) for number in numbers]
        camera = model.rig.training_cameras()[0]
        return [{"file_path": f"pose{number:04d}"} for number in numbers], [(camera, pose) for pose in poses]
    if source.is_dir():
        raise InputError(f"{source} is a folder; give a camera file, such as transforms_test.json.")
    frames, shots = read_frames(source, config)[1], []
    for number, frame in enumerate(frames):
        with reading_frame(source, number):
            shots.append(shot_of(model, config, frame))
    return frames, shots


def _at_size(camera: Camera, width: int, height: int) -> Camera:
    """Keeps the width of the view. A camera of another shape sees more or less height, unstretched."""
    lens = camera.lens.resized(width, max(1, round(camera.lens.height * width / camera.lens.width)))
    return replace(camera, lens=replace(lens, height=height, cy=lens.cy + (height - lens.height) / 2))


def in_time(model: Renderer, cameras: list[Camera]) -> list[Shot]:
    """A person moves through all frames on the way."""
    poses = model.rig.poses()
    return [(camera, poses[number * len(poses) // len(cameras)]) for number, camera in enumerate(cameras)]
