"""The training views on a GPU. The host only draws pixel numbers, and the device makes their rays."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from raytrain_jobs.engine.task import Batch, DeviceSamples
from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.config import RenderDataConfig
from raytrain_jobs.tasks.rendering.lenses import Lens
from raytrain_jobs.tasks.rendering.pixels import Picture, draw_places, load_picture
from raytrain_jobs.tasks.rendering.views import View, scaled_camera

_COLOUR_BYTES, _DIRECTION_BYTES = 3, 24
_POOL_BYTES = 16  # two pools of int32, and their copy while they are joined


class DeviceRays(DeviceSamples):
    """A ray is its pixel's colour, that pixel's direction through the lens, and its view's pose.

    Views with the same lens share the directions. They are turned in float64, as in `Camera.rays`, for the same bits.
    """

    def __init__(self, views: list[View], rays_per_view: int, config: RenderDataConfig) -> None:
        self._views, self._rays_per_view, self._config = views, rays_per_view, config

    @cached_property
    def _cameras(self) -> list[Camera]:
        return [scaled_camera(view, self._config) for view in self._views]

    @cached_property
    def _lenses(self) -> list[Lens]:
        return list(dict.fromkeys(camera.lens for camera in self._cameras))

    @property
    def nbytes(self) -> int:
        pairs = zip(self._views, self._cameras, strict=True)
        of_views = sum(_area(camera.lens) * (_COLOUR_BYTES + _POOL_BYTES * _has_pools(view)) for view, camera in pairs)
        return of_views + _DIRECTION_BYTES * sum(map(_area, self._lenses))

    def fill(self, device: torch.device, threads: int, on_copied: Callable[[str], None]) -> None:
        cameras, lenses = self._cameras, self._lenses
        colour_starts = list(accumulate((_area(camera.lens) for camera in cameras), initial=0))
        lens_starts = list(accumulate(map(_area, lenses), initial=0))
        self._colours = torch.empty(colour_starts.pop(), 3, dtype=torch.uint8, device=device)
        self._directions = torch.empty(lens_starts.pop(), 3, dtype=torch.float64, device=device)
        self._pool_sizes: list[list[int]] = []
        self._pool_starts: list[list[int]] = []
        pools = [torch.zeros(1, dtype=torch.int32, device=device)]  # for views without a mask to read, and ignore
        self._pools_end = 1
        with ThreadPoolExecutor(threads) as executor:
            for start, local in zip(lens_starts, executor.map(_all_directions, lenses), strict=True):
                self._directions[start : start + len(local)].copy_(local)
            for first in range(0, len(cameras), threads):  # a few at a time, so that the host never holds them all
                views = self._views[first : first + threads]
                pictures = executor.map(partial(load_picture, config=self._config), views)
                for view, start, picture in zip(views, colour_starts[first:], pictures, strict=False):
                    self._colours[start : start + len(picture.colours)].copy_(picture.colours)
                    pools += self._note_pools(picture, device)
                    on_copied(view.name)
        self._pools = torch.cat(pools)
        lens_start = dict(zip(lenses, lens_starts, strict=True))
        self._colour_starts = torch.tensor(colour_starts).to(device)
        self._lens_starts = torch.tensor([lens_start[camera.lens] for camera in cameras]).to(device)
        self._is_masked = torch.tensor([starts != [0] for starts in self._pool_starts]).to(device)
        self._origins = torch.from_numpy(np.array([camera.origin for camera in cameras])).float().to(device)
        self._rotations = torch.from_numpy(np.array([camera.rotation for camera in cameras], np.float64)).to(device)
        self._levels = (torch.arange(256) / 255).to(device)  # a GPU divides by multiplying, which rounds otherwise

    def _note_pools(self, picture: Picture, device: torch.device) -> list[Tensor]:
        self._pool_sizes.append(picture.pool_sizes)
        pools = [pool.to(device) for pool in picture.pools if pool is not None]
        *starts, self._pools_end = accumulate(map(len, pools), initial=self._pools_end)
        self._pool_starts.append(starts or [0])
        return pools

    def load(self, index: int) -> Batch:
        """`draws`, [rays, 2]: the view, and a place among the pools, or without a mask the pixel itself."""
        view, drawn = self._views[index], draw_places(self._pool_sizes[index], self._rays_per_view, self._config)
        places = torch.cat([start + part for start, part in zip(self._pool_starts[index], drawn, strict=True)])
        draws = torch.stack([torch.full_like(places, index), places], dim=1)
        return {"draws": draws, "meta": {"pose": view.pose, "view": view.name}}

    def gather(self, draws: Batch) -> Batch:
        views, places = draws["draws"].unbind(1)
        is_masked = self._is_masked[views]
        pixels = torch.where(is_masked, self._pools[places * is_masked], places)
        local, rotation = self._directions[self._lens_starts[views] + pixels], self._rotations[views]
        directions = local[:, :1] * rotation[:, 0] + local[:, 1:2] * rotation[:, 1] + local[:, 2:] * rotation[:, 2]
        colours = self._levels[self._colours[self._colour_starts[views] + pixels].long()]
        rays = {"origins": self._origins[views], "directions": directions.float(), "colours": colours}
        return rays | {"meta": draws["meta"]}


def _has_pools(view: View) -> bool:
    return bool(view.mask or view.dynamic_mask or view.crop_radius or view.camera.lens.blind_share)


def _area(lens: Lens) -> int:
    return lens.width * lens.height


def _all_directions(lens: Lens) -> Tensor:
    return torch.from_numpy(lens.directions(np.arange(_area(lens))))
