"""Neural Body: a learned code on each posed vertex, diffused into the space around the body."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise, product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_jobs.engine.transfers import to_device
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering import volume
from raytrain_jobs.tasks.rendering.config import NeuralBody
from raytrain_jobs.tasks.rendering.fields import base
from raytrain_jobs.tasks.rendering.views import Pose, padded_bounds

_MOST_VOXELS = 2**29
_RADIANS_PER_METRE = 12


@dataclass(frozen=True)
class Level:
    rows: Tensor
    neighbours: Tensor
    """[sites, 27]: the rows that a convolution within this level reads."""
    sources: Tensor | None
    """[sites, 27]: the rows of the finer level that the stride-2 convolution reads."""


def build_levels(active: Tensor, count: int) -> list[Level]:
    """A coarser site q is active if any finer site 2q + k is, with k in {-1, 0, 1} along each axis."""
    kernel = to_device(torch.tensor(list(product((-1, 0, 1), repeat=3))), active.device)
    lattices = [active]
    while len(lattices) < count:
        lattices.append(base.dilate(lattices[-1])[::2, ::2, ::2].contiguous())
    sizes = torch.stack([lattice.count_nonzero() for lattice in lattices]).tolist()  # one wait for all levels
    levels: list[Level] = []
    for lattice, size in zip(lattices, sizes, strict=True):
        rows, sites = base.number_sites(lattice), lattice.nonzero_static(size=size)[:, None]
        sources = base.look_up(levels[-1].rows, 2 * sites + kernel) if levels else None
        levels.append(Level(rows, base.look_up(rows, sites + kernel), sources))
    return levels


def with_empty_row(features: Tensor) -> Tensor:
    return F.pad(features, (0, 0, 1, 0))


class SparseConvolution(nn.Linear):
    """3 x 3 x 3, over the active sites of a lattice, as one gather and one matrix product."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(27 * inputs, outputs, bias=False)

    def forward(self, features: Tensor, table: Tensor) -> Tensor:  # type: ignore[override]
        """[input sites, inputs] to [len(table), outputs]."""
        return super().forward(with_empty_row(features).index_select(0, table.flatten()).view(len(table), -1))


class SparseBlock(nn.Module):
    """Normalises by the current frame alone, in training and inference."""

    def __init__(self, inputs: int, outputs: int, strided: bool) -> None:
        super().__init__()
        self.convolution = SparseConvolution(inputs, outputs)
        # It starts as a blur or as a mix of channels, neither of which minds where the voxels' borders fall.
        along = torch.tensor([0.5 * strided, 1, 0.5 * strided])
        taps = torch.einsum("i,j,k->ijk", along, along, along).view(27, 1)
        mix = nn.init.orthogonal_(torch.empty(outputs, inputs))
        self.convolution.weight.data.mul_(0.1).add_((taps * mix[:, None]).flatten(1))
        self.norm = nn.BatchNorm1d(outputs, eps=1e-3, track_running_stats=False)

    def forward(self, features: Tensor, table: Tensor) -> Tensor:
        return self.norm(self.convolution(features, table)).relu()


def voxelise(points: Tensor, bounds: Tensor, voxel_size: float) -> tuple[Tensor, list[int]]:
    """Each point's site, and the lattice's shape, in multiples of 32 so that it halves evenly."""
    shape = [(int(cells) // 32 + 1) * 32 for cells in ((bounds[1] - bounds[0]) / voxel_size).ceil()]
    return ((points - bounds[0]) / voxel_size).round().long(), shape


@dataclass(frozen=True)
class _Lattice:
    lower: Tensor
    """In the body's coordinates."""
    vertex_rows: Tensor
    vertex_counts: Tensor
    """Of each row of the finest level."""
    levels: list[Level]


@lru_cache(maxsize=16)
def _lattice_of(pose: Pose, voxel_size: float, level_count: int, device: torch.device) -> _Lattice:
    vertices = pose.to_body(pose.vertices)
    bounds = padded_bounds(vertices)
    sites, shape = voxelise(vertices, bounds, voxel_size)
    if shape[0] * shape[1] * shape[2] > _MOST_VOXELS or min(shape) < 2**level_count:
        raise InputError(
            f"model.voxel_size is {voxel_size}, which gives a lattice of {shape} for {level_count} levels "
            "(model.widths); change one of them, and check that the vertices are in metres."
        )
    sites, lower = to_device([sites, bounds[0]], device)
    active = torch.zeros(shape, dtype=torch.bool, device=device)
    levels = build_levels(active.index_put_(sites.unbind(1), active.new_ones(())), level_count)
    rows = base.look_up(levels[0].rows, sites).long() - 1
    counts = rows.new_zeros(len(levels[0].neighbours)).index_add_(0, rows, torch.ones_like(rows))
    return _Lattice(lower, rows, counts, levels)


@dataclass(frozen=True)
class _Posed:
    pose: Pose
    lattice: _Lattice
    tables: list[Tensor]
    """Features of every level but the finest."""


def _smooth_codes(vertices: Tensor, width: int) -> Tensor:
    """Random waves over the body. Unrelated codes would look like noise whenever vertices change voxels."""
    return 0.3 * torch.sin(vertices @ (_RADIANS_PER_METRE * torch.randn(3, width)) + 6.283 * torch.rand(width))


class NeuralBodyField(base.RadianceField):
    def __init__(self, config: NeuralBody, vertices: Tensor, frame_count: int) -> None:
        super().__init__()
        self._config, widths, width = config, config.widths, config.head_width
        self.vertex_codes = nn.Parameter(_smooth_codes(vertices, widths[0]))
        self.frame_codes = nn.Parameter(torch.zeros(frame_count, config.frame_code))
        self.strided = nn.ModuleList(SparseBlock(*pair, strided=True) for pair in pairwise(widths))
        self.within = nn.ModuleList(
            nn.ModuleList(SparseBlock(channels, channels, strided=False) for _ in range(count))
            for channels, count in zip(widths, config.layers or [], strict=True)
        )
        self.trunk = base.relu_layers(sum(widths[1:]), width, width, width)
        self.to_density = nn.Linear(width, 1)
        self.to_feature = nn.Linear(width, width)
        self.with_frame = nn.Linear(width + config.frame_code, width)
        inputs = width + (27 + 63) * config.view_dependent
        self.to_colour = base.relu_layers(inputs, width // 2).append(nn.Linear(width // 2, 3))

    def groups(self) -> dict[str, Iterable[nn.Parameter]]:
        head = nn.ModuleList([self.trunk, self.to_density, self.to_feature, self.with_frame, self.to_colour])
        diffusion = nn.ModuleList([self.strided, self.within])
        return {"codes": self.parameters(recurse=False), "diffusion": diffusion.parameters(), "head": head.parameters()}

    def pose(self, pose: Pose | None) -> _Posed:
        count = len(self.vertex_codes)
        if pose is None or len(pose.vertices) != count:
            raise InputError(f"Neural Body needs {count} posed vertices in every frame; check data.root.")
        lattice = _lattice_of(pose, self._config.voxel_size, len(self._config.widths), self.vertex_codes.device)
        sharing = lattice.vertex_counts[:, None]  # vertices in one voxel are averaged
        features = self.vertex_codes.new_zeros(len(sharing), self.vertex_codes.shape[1])
        features = features.index_add(0, lattice.vertex_rows, self.vertex_codes) / sharing
        tables = []
        for number, level in enumerate(lattice.levels):
            if number:
                features = self.strided[number - 1](features, level.sources)
            for block in self.within[number].children():
                features = block(features, level.neighbours)
            tables.append(with_empty_row(features))
        return _Posed(pose, lattice, tables[1:])

    def bounds(self, posed: _Posed) -> Tensor:
        return to_device(posed.pose.box, self.vertex_codes.device)

    def _hidden(self, points: Tensor, posed: _Posed) -> tuple[Tensor, Tensor]:
        """Which of the points are evaluated, and the trunk's output for those."""
        positions = (posed.pose.to_body(points) - posed.lattice.lower) / self._config.voxel_size
        levels = posed.lattice.levels[1:]
        chosen = torch.arange(len(points), device=points.device)
        if self._config.skip_empty:
            number = min(2, len(levels))  # its active sites reach about six voxels from a vertex
            chosen = base.look_up(levels[number - 1].rows, (positions / 2**number).round().long()).nonzero()[:, 0]
        features = [
            base.interpolate(table, *base.corners(level.rows, positions[chosen] / 2**number))
            for number, (level, table) in enumerate(zip(levels, posed.tables, strict=True), start=1)
        ]
        return chosen, self.trunk(torch.cat(features, dim=1))

    def _density_of(self, points: Tensor, chosen: Tensor, hidden: Tensor) -> Tensor:
        return points.new_zeros(len(points)).index_put((chosen,), base.activate_density(self.to_density(hidden))[:, 0])

    def density(self, points: Tensor, posed: _Posed) -> Tensor:
        return self._density_of(points, *self._hidden(points, posed))

    def trace(self, origins: Tensor, directions: Tensor, posed: _Posed) -> list[volume.Traced]:
        near, far = volume.intersect_box(origins, directions, self.bounds(posed))
        depths = volume.even_depths(near, far, self._config.samples, self.training)
        points = (origins[:, None] + depths[..., None] * directions[:, None]).flatten(0, 1)
        chosen, hidden = self._hidden(points, posed)
        thickness = self._density_of(points, chosen, hidden).view_as(depths) * volume.gaps_between(depths, directions)

        # Poses beyond the training frames borrow the last frame's appearance.
        code = self.frame_codes[min(posed.pose.frame, len(self.frame_codes) - 1)].expand(len(hidden), -1)
        feature = self.with_frame(torch.cat([self.to_feature(hidden), code.to(hidden.dtype)], dim=1))
        if self._config.view_dependent:
            towards = base.encode(F.normalize(directions, dim=1), 4)[chosen // depths.shape[1]]
            feature = torch.cat([feature, towards, base.encode(points[chosen], 10)], dim=1)
        found = base.activate_colour(self.to_colour(feature))
        colours = torch.zeros_like(points).index_put((chosen,), found).unflatten(0, depths.shape)
        return [volume.Traced(volume.sample_weights(thickness), colours, depths)]
