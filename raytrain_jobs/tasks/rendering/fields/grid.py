"""A voxel grid that grows: it keeps values only near surfaces, and skips empty space when tracing."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_jobs.engine.transfers import constant
from raytrain_jobs.tasks.rendering.config import Grid
from raytrain_jobs.tasks.rendering.fields.base import RadianceField, corners, dilate, interpolate, number_sites
from raytrain_jobs.tasks.rendering.volume import Traced, intersect_box, sample_weights, transmittance

_SAMPLE_SPACING = 0.7  # in voxels
_OCCUPANCY_EVERY = 50
_SOLID_THICKNESS = 0.02  # of one sample
_VISIBLE = 1e-3  # less light or weight than this is left out


class VoxelGrid(RadianceField):
    lower: Tensor
    """The world position of site (0, 0, 0)."""
    voxel: Tensor
    active: Tensor
    """The sites that have a row in the tables."""
    occupied: Tensor
    """The sites near which samples are taken."""
    rows: Tensor

    def __init__(self, config: Grid, box: Tensor, near: float) -> None:
        super().__init__()
        self._growth, self._near = {pair[0]: pair[1] for pair in config.growth}, near
        self._density_scale = 30 / float((box[1] - box[0]).max())  # the same recipe in any units
        voxel, shape = _lattice_over(box, config.resolution)
        self.register_buffer("lower", box[0].clone())
        self.register_buffer("voxel", voxel)
        self.register_buffer("active", torch.ones(shape, dtype=torch.bool))
        self.register_buffer("occupied", self.active.clone())
        self.register_buffer("rows", number_sites(self.active), persistent=False)
        self.densities = nn.Parameter(torch.zeros(math.prod(shape) + 1, 1))
        self.colours = nn.Parameter(torch.zeros(math.prod(shape) + 1, 12))
        self.register_load_state_dict_post_hook(_renumber)

    def groups(self) -> dict[str, Iterable[nn.Parameter]]:
        return {"density": [self.densities], "colour": [self.colours]}

    def bounds(self, posed: None = None) -> Tensor:
        return torch.stack([self.lower, self.lower + self.voxel * (constant(self.active.shape, self.lower) - 1)])

    @property
    def _most_samples(self) -> int:
        """On a ray along the lattice's diagonal."""
        return math.ceil(math.hypot(*self.active.shape) / _SAMPLE_SPACING)

    def _activate(self, raw: Tensor) -> Tensor:
        """Applied after interpolating, so that a surface can be sharper than a voxel. Zero is nearly clear."""
        return self._density_scale * F.softplus(4 * raw[:, 0] - 6)

    def density(self, points: Tensor, posed: None) -> Tensor:
        return self._activate(interpolate(self.densities, *corners(self.rows, (points - self.lower) / self.voxel)))

    def trace(self, origins: Tensor, directions: Tensor, posed: None) -> list[Traced]:
        gap, ray_count = _SAMPLE_SPACING * self.voxel, len(origins)
        with torch.no_grad():
            ray, depths, positions = self._march(origins, directions)
            rows, shares = corners(self.rows, positions)
            # A first look, without gradients, drops what lies behind a surface.
            slots = _Slots(ray, ray_count, self._most_samples)
            light = transmittance(slots.scatter(self._activate(interpolate(self.densities, rows, shares)) * gap))
            lit = (slots.collect(light) > _VISIBLE).nonzero()[:, 0]
            ray, depths, rows, shares = (values.index_select(0, lit) for values in (ray, depths, rows, shares))
        slots = _Slots(ray, ray_count, self._most_samples)
        weights = sample_weights(slots.scatter(self._activate(interpolate(self.densities, rows, shares)) * gap))

        # At first everything is faint, and all of it needs a colour to learn from.
        least_weight = 0.0 if self.training and len(self.densities) > self.active.numel() else _VISIBLE
        seen = (slots.collect(weights.detach()) > least_weight).nonzero()[:, 0]
        plain, by_direction = interpolate(self.colours, rows[seen], shares[seen]).split([3, 9], dim=1)
        towards = F.normalize(directions, dim=1)[ray[seen]]
        colours = torch.sigmoid(plain + 0.3 * (by_direction.view(-1, 3, 3) * towards[:, None]).sum(2))
        return [Traced(weights, slots.scatter(colours, seen, fill=0.5), slots.scatter(depths))]

    def _march(self, origins: Tensor, directions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The ray, depth and lattice position of each sample near an occupied site, in order along the rays."""
        near, far = intersect_box(origins, directions, self.bounds(), self._near)
        stride = _SAMPLE_SPACING * self.voxel / directions.norm(dim=1)
        first = near + stride * (torch.rand_like(near) if self.training else 0.5)
        counts = ((far - first) / stride).ceil()
        start = (origins + first[:, None] * directions - self.lower) / self.voxel
        advance = directions * (stride / self.voxel)[:, None]
        steps = torch.arange(_room_for(counts, self._most_samples), device=origins.device, dtype=torch.float32)
        site = torch.zeros((), dtype=torch.int32, device=origins.device)
        for axis, size in enumerate(self.occupied.shape):
            along = torch.addcmul(start[:, axis, None] + 0.5, advance[:, axis, None], steps)
            site = along.clamp_(0, size - 1).int().add_(site, alpha=size)
        is_occupied = self.occupied.flatten().index_select(0, site.flatten()).view(site.shape)
        ray, step = (is_occupied & (steps < counts[:, None])).nonzero().unbind(1)
        positions = torch.addcmul(start.index_select(0, ray), advance.index_select(0, ray), step[:, None].float())
        return ray, first[ray] + stride[ray] * step, positions

    @torch.no_grad()
    def adapt(self, step: int) -> None:
        if step in self._growth:
            self._grow(self._growth[step])
        elif step % _OCCUPANCY_EVERY == 0 and step > min(self._growth, default=200):
            self.occupied = dilate(self._solid()) & self.active

    def _solid(self) -> Tensor:
        """Where there is something. While there is nothing yet, everything stays in."""
        is_solid = self._activate(self.densities) * _SAMPLE_SPACING * self.voxel > _SOLID_THICKNESS
        solid = is_solid[self.rows] & self.active
        return solid if solid.any() else self.active

    def _grow(self, resolution: int) -> None:
        kept = dilate(self._solid())
        sites = kept.nonzero()
        box = self.lower + self.voxel * torch.stack([sites.amin(0), sites.amax(0)])
        voxel, shape = _lattice_over(box, resolution)

        def old_positions(new_sites: Tensor, axis: int | slice = slice(None)) -> Tensor:
            return (box[0, axis] + voxel * new_sites - self.lower[axis]) / self.voxel

        for axis, size in enumerate(shape):
            nearest = old_positions(torch.arange(size, device=kept.device), axis).round().long()
            kept = kept.index_select(axis, nearest.clamp(0, kept.shape[axis] - 1))
        parts = [corners(self.rows, old_positions(sites)) for sites in kept.nonzero().split(2**20)]
        for name in ("densities", "colours"):
            table = torch.cat([interpolate(getattr(self, name), *part) for part in parts])
            setattr(self, name, nn.Parameter(F.pad(table, (0, 0, 1, 0))))
        self.lower, self.voxel, self.active, self.occupied = box[0].clone(), voxel, kept, kept.clone()
        _renumber(self)


def _renumber(grid: VoxelGrid, *unused: object) -> None:
    grid.rows = number_sites(grid.active)


def _lattice_over(box: Tensor, resolution: int) -> tuple[Tensor, list[int]]:
    """The size of cubic voxels, about resolution cubed of them, and the number of sites along each axis."""
    extent = box[1] - box[0]
    voxel = extent.prod() ** (1 / 3) / resolution
    return voxel, [max(2, math.ceil(cells - 1e-3) + 1) for cells in (extent / voxel).tolist()]


def _room_for(counts: Tensor, bound: int) -> int:
    """At least the largest count. A GPU computes the padding up to `bound` sooner than the host could ask it."""
    return max(1, int(counts.max())) if counts.is_cpu else bound


class _Slots:
    """Lays a list of samples, sorted by ray, out as [rays, room for the samples of any ray]."""

    def __init__(self, ray: Tensor, ray_count: int, most_samples: int) -> None:
        numbers = torch.arange(ray_count + 1, device=ray.device)
        starts = torch.searchsorted(ray.contiguous(), numbers)
        self._shape = (ray_count, _room_for(starts.diff(), most_samples))
        row_shift = numbers * self._shape[1] - starts
        self._places = torch.arange(len(ray), device=ray.device) + row_shift[ray]

    def scatter(self, values: Tensor, only: Tensor | None = None, fill: float = 0.0) -> Tensor:
        flat = values.new_full((math.prod(self._shape), *values.shape[1:]), fill)
        return flat.index_put((self._places if only is None else self._places[only],), values).unflatten(0, self._shape)

    def collect(self, laid_out: Tensor) -> Tensor:
        return laid_out.flatten()[self._places]
