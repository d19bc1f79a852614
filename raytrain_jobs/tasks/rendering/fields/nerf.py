"""The NeRF baseline: a coarse network, and a fine one that looks where the first found something."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_jobs.tasks.rendering import volume
from raytrain_jobs.tasks.rendering.config import Nerf
from raytrain_jobs.tasks.rendering.fields import base


class _Network(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.early = base.relu_layers(63, *[width] * min(depth, 5))
        self.late = base.relu_layers(width + 63, *[width] * (depth - 5))
        self.density = nn.Linear(width, 1)
        self.feature = nn.Linear(width, width)
        self.colour = base.relu_layers(width + 27, width // 2).append(nn.Linear(width // 2, 3))

    def forward(self, points: Tensor, towards: Tensor) -> tuple[Tensor, Tensor]:
        encoded = base.encode(points, 10)
        hidden = self.early(encoded)
        if len(self.late):
            hidden = self.late(torch.cat([encoded, hidden], dim=1))
        colours = self.colour(torch.cat([self.feature(hidden), base.encode(towards, 4)], dim=1))
        return base.activate_density(self.density(hidden))[:, 0], base.activate_colour(colours)


class NerfField(base.RadianceField):
    box: Tensor

    def __init__(self, config: Nerf, box: Tensor, near: float, own: Callable[[], nn.Module] | None = None) -> None:
        super().__init__()
        self._config, self._near = config, near
        self._scale = 3 / float((box[1] - box[0]).max())  # the networks see any scene at the size of Blender's
        self.register_buffer("box", box.clone())
        build = own or partial(_Network, config.width, config.depth)
        self.coarse = build()
        self.fine = build() if config.fine_samples else None

    def groups(self) -> dict[str, Iterable[nn.Parameter]]:
        return {name: network.parameters() for name, network in self.named_children()}

    def bounds(self, posed: None) -> Tensor:
        return self.box

    def _ask(self, network: nn.Module, points: Tensor, towards: Tensor) -> tuple[Tensor, Tensor]:
        density, colours = network((points - self.box.mean(0)) * self._scale, towards)
        return density * self._scale, colours

    def density(self, points: Tensor, posed: None) -> Tensor:
        return self._ask(self.coarse if self.fine is None else self.fine, points, torch.zeros_like(points))[0]

    def trace(self, origins: Tensor, directions: Tensor, posed: None) -> list[volume.Traced]:
        def trace_at(depths: Tensor, network: nn.Module) -> volume.Traced:
            points = origins[:, None] + depths[..., None] * directions[:, None]
            towards = F.normalize(directions, dim=1)[:, None].expand_as(points)
            density, colours = self._ask(network, points.flatten(0, 1), towards.flatten(0, 1))
            weights = volume.sample_weights(density.view_as(depths) * volume.gaps_between(depths, directions))
            return volume.Traced(weights, colours.view_as(points), depths)

        near, far = volume.intersect_box(origins, directions, self.box, self._near)
        coarse = trace_at(volume.even_depths(near, far, self._config.samples, self.training), self.coarse)
        if self.fine is None:
            return [coarse]
        edges, inner = volume.midpoints(coarse.depths), coarse.weights[:, 1:-1]
        more = volume.depths_by_weight(edges, inner, self._config.fine_samples, self.training)
        return [coarse, trace_at(torch.cat([coarse.depths, more], dim=1).sort(dim=1).values, self.fine)]
