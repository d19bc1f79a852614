"""Views: the cameras, images and poses that every rendering format is read into."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raytrain_jobs.engine.kernels import full_float32
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.config import Exif, RenderDataConfig

log = logging.getLogger(__name__)

PERSON_KEYS = ("train_cameras", "frames", "test_frames", "val_frame_step", "silhouette_share", "boundary_band")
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
        translation, rotation = (part.to(points, non_blocking=True) for part in (self.translation, self.rotation))
        with full_float32(points.device):
            return (points - translation) @ rotation

    @classmethod
    def from_arrays(cls, frame: int, *vertices_rotation_translation: np.ndarray) -> "Pose":
        return cls(frame, *(torch.tensor(values, dtype=torch.float32) for values in vertices_rotation_translation))

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader process would move tensors to shared memory, and keep a file open for each as long as it lives."""
        return Pose.from_arrays, (self.frame, self.vertices.numpy(), self.rotation.numpy(), self.translation.numpy())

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
    exif: Exif = "auto"
    """Unless `ignore`, the image and its masks are turned by their tags."""
    dynamic_mask: Path | None = None
    """instant-ngp's: all but black is ignored."""
    crop_radius: float = 0.0
    """Of a fisheye's image circle, in widths of the image."""
    alpha: Path | None = None
    clear_greys: tuple[int, ...] = ()
    """Pixels of these greys are transparent."""

    @property
    def masks(self) -> list[Path]:
        return [path for path in (self.mask, self.dynamic_mask, self.alpha) if path]

    @property
    def files(self) -> list[Path]:
        return [self.image, *self.masks]


class PointCloud(NamedTuple):
    positions: np.ndarray
    """[N, 3]"""
    colours: np.ndarray
    """[N, 3], up to 255."""


@dataclass(frozen=True)
class SceneLayout:
    splits: dict[str, list[View]]
    background: str = "black"
    box: list[list[float]] | None = None
    near: float | None = None
    depths: tuple[float, float] | None = None
    """Of the nearest thing that any camera sees, and of a typical one, where the data says."""
    format: str = "auto"
    folder: Path | None = None
    """Where the layout was found."""
    sources: Sequence[Path] = ()
    """The files that were read beside those of the views, with the poses' first."""
    choices: Mapping[str, str] = field(default_factory=dict)
    """The keys of `data` that the reader settled."""
    points: Callable[[], PointCloud] | None = None
    """Reads the 3D points that came with the poses."""

    @property
    def has_matrices(self) -> bool:
        """Whether the poses came as a `transform_matrix`, which `data.poses` describes."""
        return self.format not in ("colmap", "llff", "zju_mocap", "easymocap", "people_snapshot")


def with_validation(splits: dict[str, list[View]], config: RenderDataConfig) -> dict[str, list[View]]:
    if splits.get("val") and config.holdout_every != RenderDataConfig.model_fields["holdout_every"].default:
        problem = f"data.holdout_every is {config.holdout_every}, but the data names its validation views"
        raise InputError(f"{problem}; remove it.")
    if splits.get("val"):
        return splits
    views, every = splits.get("train", []), config.holdout_every
    return splits | {"train": [view for number, view in enumerate(views) if number % every], "val": views[::every]}


def pick_views(layout: SceneLayout, split: str, config: RenderDataConfig) -> list[View]:
    if split == "all":
        return [view for views in layout.splits.values() for view in views]
    if split == "test" and not layout.splits.get("test"):
        log.warning("The data has no test views, so these are the held-out views that picked the best weights.")
        split = "val"
    if not layout.splits.get(split):
        raise InputError(f"{config.root} has no {split} views with images; add some, or check the listed paths.")
    return layout.splits[split]


def background_value(config: RenderDataConfig) -> float:
    return 1.0 if config.background == "white" else 0.0


def in_field_coordinates(camera: Camera, config: RenderDataConfig) -> Camera:
    return camera.shifted(np.array(config.origin)) if isinstance(config.origin, list) else camera


def scaled_camera(view: View, config: RenderDataConfig) -> Camera:
    """The camera that rays come from."""
    return in_field_coordinates(replace(view.camera, lens=view.camera.lens.scaled(config.scale)), config)
