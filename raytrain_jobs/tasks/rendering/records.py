"""What every layout is read into."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from raytrain_jobs.tasks.rendering.cameras import Camera

_BODY_PADDING = 0.05  # metres


def padded_bounds(points: Tensor) -> Tensor:
    return torch.stack([points.amin(0) - _BODY_PADDING, points.amax(0) + _BODY_PADDING])


@dataclass(frozen=True, eq=False)
class Pose:
    """A person in one frame."""

    frame: int
    """Counted from the first frame in use."""
    vertices: Tensor = field(repr=False)
    """[V, 3], in the world."""
    rotation: Tensor
    translation: Tensor

    @cached_property
    def box(self) -> Tensor:
        return padded_bounds(self.vertices)

    def to_body(self, points: Tensor) -> Tensor:
        with torch.autocast(points.device.type, enabled=False):
            return (points - self.translation.to(points)) @ self.rotation.to(points)

    # By value, so that a pose that comes back from a loader process finds its cached lattice.
    def __hash__(self) -> int:
        return hash(self.frame)

    def __eq__(self, other: object) -> bool:
        names = ("vertices", "rotation", "translation")
        return isinstance(other, Pose) and all(torch.equal(getattr(self, name), getattr(other, name)) for name in names)


@dataclass(frozen=True, eq=False)
class View:
    name: str
    image: Path
    camera: Camera
    """For the image as stored."""
    mask: Path | None = None
    """Black marks what to ignore in a scene, and the background of a person."""
    pose: Pose | None = None


@dataclass(frozen=True)
class Layout:
    splits: dict[str, list[View]]
    background: str = "black"
    box: list[list[float]] | None = None
    near: float | None = None
    depths: tuple[float, float] | None = None
    """Of the nearest thing that any camera sees, and of a typical one, where the data says."""
    format: str = "auto"
