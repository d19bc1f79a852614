"""What the fields have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_jobs.tasks.rendering.records import Pose
from raytrain_jobs.tasks.rendering.volume import Traced


class Field(nn.Module, ABC):
    """`posed` is what `pose` returned: the work that all rays of one frame share."""

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(take_stored_shapes)

    def pose(self, pose: Pose | None) -> Any:
        return None

    @abstractmethod
    def trace(self, origins: Tensor, directions: Tensor, posed: Any) -> list[Traced]:
        """One result a pass, the final one last."""

    @abstractmethod
    def density(self, points: Tensor, posed: Any) -> Tensor:
        """[P, 3] in the world to [P]."""

    @abstractmethod
    def bounds(self, posed: Any) -> Tensor:
        """The box, [2, 3], outside which there is nothing."""

    @abstractmethod
    def groups(self) -> dict[str, Iterable[nn.Parameter]]: ...

    def adapt(self, step: int) -> None:
        """May change the field before a training step."""


def take_stored_shapes(field: nn.Module, state: dict[str, Tensor], prefix: str, *unused: Any) -> None:
    """Sizes that come from the data or from training are not in the job, so stored weights bring them."""
    for name, own in [*field.named_parameters(recurse=False), *field.named_buffers(recurse=False)]:
        if (stored := state.get(prefix + name)) is not None and stored.shape != own.shape:
            resized = own.new_empty(stored.shape)
            setattr(field, name, nn.Parameter(resized, own.requires_grad) if isinstance(own, nn.Parameter) else resized)


def encode(values: Tensor, octaves: int) -> Tensor:
    """[P, 3] to [P, 3 + 6 * octaves]: x, then sin and cos of x, 2x, 4x..."""
    angles = values[:, None] * 2.0 ** torch.arange(octaves, device=values.device)[:, None]
    return torch.cat([values, torch.cat([angles.sin(), angles.cos()], dim=2).flatten(1)], dim=1)


def activate_density(raw: Tensor) -> Tensor:
    """Unlike ReLU, it cannot start dead. The factor lets a surface form in a few thousand steps."""
    return 30 * F.softplus(raw.float() - 4)


def activate_colour(raw: Tensor) -> Tensor:
    """A little wider than 0..1. A plain sigmoid must saturate to show white, and then learns no pattern on it."""
    return 1.1 * raw.float().sigmoid() - 0.05


def relu_layers(*widths: int) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        linear = nn.Linear(inputs, outputs)
        nn.init.kaiming_uniform_(linear.weight, nonlinearity="relu")
        layers.extend([linear, nn.ReLU(inplace=True)])
    return layers
