"""A scene of Gaussians, with what is needed to turn it into pictures."""

import pkgutil
from collections.abc import Iterable
from dataclasses import replace
from importlib.util import find_spec
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.config import RenderingJob, Splats
from raytrain_jobs.tasks.rendering.fields.base import take_stored_shapes
from raytrain_jobs.tasks.rendering.lenses import Lens
from raytrain_jobs.tasks.rendering.rig import Rig
from raytrain_jobs.tasks.rendering.splats.faces import through_lens
from raytrain_jobs.tasks.rendering.splats.gaussians import Frustum, Gaussians, Rasterizer
from raytrain_jobs.tasks.rendering.views import Pose, background_value

_MODULES = {"numba": "cpu.rasterizer", "torch": "torch_rasterizer", "gsplat": "gsplat_rasterizer"}
_NEAR = 0.01


def choose_rasterizer(job: RenderingJob, device: torch.device) -> str:
    choice, on_gpu = cast(Splats, job.model).rasterizer, device.type == "cuda"
    if choice == "auto":
        return "numba" if not on_gpu else "gsplat" if find_spec("gsplat") and not job.train.exact else "torch"
    if choice != "torch" and on_gpu != (choice == "gsplat"):
        raise InputError(f"model.rasterizer is {choice}, which does not run on {device.type}; set it to auto.")
    if choice == "gsplat" and not find_spec("gsplat"):
        raise InputError("model.rasterizer is gsplat, which is not installed; install this package's [gsplat] extra.")
    return choice


class SplatScene(nn.Module):
    """The Gaussians are measured in a `unit` of the scene's size, so that one recipe fits any coordinates."""

    unit: Tensor
    """The typical distance from a camera to what it sees."""

    def __init__(self, job: RenderingJob) -> None:
        """It has one blank Gaussian, until `replace` or stored weights bring the real ones."""
        super().__init__()
        self._job, self.config, self.background = job, cast(Splats, job.model), background_value(job.data)
        self.replace(Gaussians(*map(torch.zeros, self.shapes(1))))
        self.exposures = nn.Parameter(torch.zeros(1, 2, 3)) if self.config.exposure else None
        """Of each training view: the logarithm of a gain, and an offset, by channel."""
        self.register_buffer("unit", torch.ones(()))
        self.rig, self._unit, self._rasterizers = Rig(), 1.0, dict[torch.device, Rasterizer]()
        self.register_load_state_dict_pre_hook(take_stored_shapes)
        self.register_load_state_dict_post_hook(_note_unit)
        self.register_load_state_dict_post_hook(_require_shapes)

    @property
    def gaussians(self) -> Gaussians:
        return Gaussians(*map(self.get_parameter, Gaussians._fields))

    def shapes(self, count: int) -> list[tuple[int, ...]]:
        return [(count, *row) for row in ((3,), (3,), (4,), (), (3,), ((self.config.sh_degree + 1) ** 2 - 1, 3))]

    def replace(self, gaussians: Gaussians) -> None:
        for name, values in gaussians._asdict().items():
            setattr(self, name, nn.Parameter(values.detach().contiguous(), requires_grad=values.numel() > 0))

    def set_unit(self, unit: float) -> None:
        self.unit.fill_(unit)
        _note_unit(self)

    def groups(self) -> dict[str, Iterable[nn.Parameter]]:
        return {name: [parameter] for name, parameter in self.named_parameters()}

    def draw(self, camera: Camera, degree: int | None = None) -> Tensor:
        """[5, H, W], as a `Rasterizer` gives it, with depth in units of the scene."""
        config, device, near = self.config, self.unit.device, self._job.data.near
        if device not in self._rasterizers:
            module = _MODULES[choose_rasterizer(self._job, device)]
            self._rasterizers[device] = pkgutil.resolve_name(f"{__package__}.{module}:rasterize")
        near = _NEAR if near == "auto" else max(_NEAR / 100, near / self._unit)
        settings = (near, config.dilation, config.antialias, config.sh_degree if degree is None else degree)

        def with_pinhole(lens: Lens, turn: np.ndarray) -> Tensor:
            optics = (lens.width, lens.height, lens.fx, lens.fy, lens.cx, lens.cy)
            frustum = Frustum(*optics, turn @ camera.rotation, turn @ camera.translation / self._unit, *settings)
            return self._rasterizers[device](self.gaussians, frustum)

        with torch.autocast(device.type, enabled=False):
            return through_lens(camera.lens, with_pinhole)

    def render_view(self, camera: Camera, pose: Pose | None, exposure: Tensor | None = None) -> dict[str, Tensor]:
        """Maps by pixel, [H * W, ...]."""
        lens, side = camera.lens, self.config.supersampling
        sums = F.avg_pool2d(self.draw(replace(camera, lens=lens.resized(lens.width * side, lens.height * side))), side)
        colours, opacity, depth = developed(sums, self.background, exposure), sums[3], sums[4] * self._unit
        maps = {"acc_map": opacity, "depth_map": depth, "disp_map": opacity / depth.clamp(min=1e-10)}
        return {"rgb_map": colours.flatten(1).T.contiguous()} | {name: map.flatten() for name, map in maps.items()}

    def exposure_of(self, view: int) -> Tensor | None:
        """Their mean is held at zero, so that the Gaussians keep the capture's typical colours."""
        return None if self.exposures is None else self.exposures[view] - self.exposures.mean(0)

    def exposure_near(self, camera: Camera) -> Tensor | None:
        """For a held-out view: between those of the nearest training cameras. It looks at no pixel."""
        if self.exposures is None:
            return None
        rows = [(one.origin / self._unit, one.rotation[2]) for one in (camera, *self.rig.training_cameras())]
        places = torch.from_numpy(np.array(rows)).flatten(1)
        nearest = (places[1:] - places[0]).norm(dim=1).topk(min(2, len(places) - 1), largest=False)
        shares = F.normalize(1 / (nearest.values + 1e-6), p=1, dim=0).tolist()
        pairs = zip(shares, nearest.indices.tolist(), strict=True)
        return torch.stack([share * cast(Tensor, self.exposure_of(view)) for share, view in pairs]).sum(0)


def _note_unit(scene: SplatScene, *unused: object) -> None:
    """Kept on the host, so that a step need not ask the device for it."""
    scene._unit = float(scene.unit)


def _require_shapes(scene: SplatScene, *unused: object) -> None:
    """The compiled kernels check no bounds."""
    if (found := [tuple(values.shape) for values in scene.gaussians]) != scene.shapes(len(scene.gaussians.means)):
        raise InputError(f"The weights' Gaussians have the shapes {found}, which do not go together; restore the file.")


def developed(sums: Tensor, background: Tensor | float, exposure: Tensor | None) -> Tensor:
    """From a rasteriser's sums to a picture, [3, H, W]."""
    colours, opacity, _ = sums.split([3, 1, 1])
    if exposure is not None:
        colours = colours * exposure[0, :, None, None].exp() + opacity * exposure[1, :, None, None]
    return colours + (1 - opacity) * background if isinstance(background, Tensor) or background else colours
