"""What a run remembers of its training cameras, and the orbit around them."""

import math
from collections.abc import Iterator
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor, nn

from raytrain_jobs.tasks.rendering.cameras import Camera, focus_of
from raytrain_jobs.tasks.rendering.fields.base import take_stored_shapes
from raytrain_jobs.tasks.rendering.lenses import Lens
from raytrain_jobs.tasks.rendering.views import Pose

_WIDEST_GAP = math.radians(130)


class Rig(nn.Module):
    """What a run remembers of its training cameras and poses, so that it can render without them."""

    optics: Tensor
    """Width, height and focal length."""
    axes: Tensor
    """Rows: the focus; the way from it to the orbit's centre; two radii at right angles."""
    sweep: Tensor
    """The angle around the focus that the cameras cover."""
    bodies: Tensor
    """For each frame of a person: three rows of rotation, one of translation, and the vertices."""
    cameras: Tensor
    """For each training camera: its rotation, its translation, and a pinhole's width, height, fx, fy, cx and cy."""

    def __init__(self) -> None:
        super().__init__()
        for name, shape in (("optics", (3,)), ("axes", (4, 3)), ("sweep", ()), ("bodies", (0, 4, 3))):
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("cameras", torch.zeros(0, 18))
        self.register_load_state_dict_pre_hook(_allow_no_cameras)
        self.register_load_state_dict_pre_hook(take_stored_shapes)

    def training_cameras(self) -> list[Camera]:
        """As pinholes, in the order of their views. There are none in weights from before release 0.4."""
        return [
            Camera(Lens(round(row[12]), round(row[13]), *row[14:]), np.reshape(row[:9], (3, 3)), np.array(row[9:12]))
            for row in self.cameras.tolist()
        ]

    def list_cameras(self, cameras: list[Camera]) -> None:
        optics = attrgetter("width", "height", "fx", "fy", "cx", "cy")
        rows = [[*camera.rotation.flat, *camera.translation, *optics(camera.lens)] for camera in cameras]
        # The cameras of a person come again in every frame.
        self.cameras = torch.tensor([*dict.fromkeys(map(tuple, rows))] if len(self.bodies) else rows).to(self.optics)

    @property
    def focus(self) -> np.ndarray:
        return self.axes[0].cpu().double().numpy()

    @property
    def up(self) -> np.ndarray:
        return _unit(np.cross(*self.axes[2:].cpu().double().numpy() + 1e-9 * np.eye(3)[:2]))

    def poses(self) -> list[Pose | None]:
        """Of each frame. A still scene has one moment."""
        return [Pose(frame, rows[4:], rows[:3], rows[3]) for frame, rows in enumerate(self.bodies.cpu())] or [None]

    def remember(
        self, cameras: list[Camera], depth: float | None, poses: list[Pose], up: np.ndarray | None = None
    ) -> None:
        """Cameras that face one way look at no one point, so the scene's `depth` gives the focus."""
        if poses:
            self.bodies = torch.stack([torch.cat([p.rotation, p.translation[None], p.vertices]) for p in poses])
        self.list_cameras(cameras)
        focus = np.mean([c.origin + depth * c.rotation[2] for c in cameras], axis=0) if depth else focus_of(cameras)[0]
        is_monocular = bool(poses) and len(self.cameras) == 1  # then it is the person who shows every side
        focus = self.bodies[:, 4:].mean((0, 1)).double().numpy() if is_monocular else focus
        if up is None:  # the fields' distortion loss is scaled by the orbit's radius, so theirs must stay as it is
            up = _unit(-np.mean([camera.rotation[1] for camera in cameras], axis=0) - 1e-3 * cameras[0].rotation[1])
        offsets = np.array([camera.origin for camera in cameras]) - focus
        heights = offsets @ up
        level = offsets - heights[:, None] * up
        radius = float(np.median(np.linalg.norm(level, axis=1)))
        ahead = _unit(np.cross(up, np.eye(3)[np.abs(up).argmin()]))
        # The orbit starts in the middle of the cameras, opposite the widest gap between them.
        angles = np.sort(np.arctan2(level @ np.cross(up, ahead), level @ ahead))
        gaps = np.diff(angles, append=angles[0] + 2 * math.pi)
        middle = angles[gaps.argmax()] + gaps.max() / 2 + math.pi
        start = math.cos(middle) * ahead + math.sin(middle) * np.cross(up, ahead)
        lens = cameras[0].lens
        self.optics.copy_(torch.tensor([lens.width, lens.height, lens.fx]))
        axes = np.array([focus, np.median(heights) * up, radius * start, radius * np.cross(up, start)])
        self.axes.copy_(torch.tensor(axes))
        self.sweep.fill_(2 * math.pi - (gaps.max() if gaps.max() > _WIDEST_GAP and not is_monocular else 0))

    @property
    def size(self) -> tuple[int, int]:
        """(width, height)"""
        return round(float(self.optics[0])), round(float(self.optics[1]))

    def orbit(self, count: int) -> Iterator[Camera]:
        """All the way round, or to and fro where the cameras saw only one side."""
        focus, rise, first, second = self.axes.cpu().double().numpy()
        (width, height), focal, sweep = self.size, float(self.optics[2]), float(self.sweep)
        lens, up = Lens(width, height, focal, focal, (width - 1) / 2, (height - 1) / 2), np.cross(first, second)
        for turn in np.arange(count) * 2 * math.pi / count:
            angle = turn if sweep > 2 * math.pi - _WIDEST_GAP / 2 else sweep / 2 * math.sin(turn)
            origin = focus + rise + math.cos(angle) * first + math.sin(angle) * second
            forward = _unit(focus - origin)
            right = _unit(np.cross(forward, up))
            rotation = np.array([right, np.cross(forward, right), forward])
            yield Camera(lens, rotation, -rotation @ origin)


def _allow_no_cameras(rig: Rig, state: dict[str, Tensor], prefix: str, *unused: object) -> None:
    state.setdefault(f"{prefix}cameras", rig.cameras[:0])


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)
