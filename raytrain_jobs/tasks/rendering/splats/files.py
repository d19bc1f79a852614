"""The files that other programs open splats from."""

import logging
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.folder import write_whole
from raytrain_jobs.tasks.rendering.splats.gaussians import LEAST_ALPHA, SH_0, Gaussians
from raytrain_jobs.tasks.rendering.splats.model import SplatScene

log = logging.getLogger(__name__)


def write_splats(scene: SplatScene, shift: list[float], out: Path) -> Path:
    """In the data's coordinates, without the Gaussians that are too faint to colour any pixel."""
    if out.suffix and out.suffix.lower() not in (".ply", ".splat") and not out.is_dir():
        raise InputError(f"--out is {out}; for splats give a .ply file, a .splat file or a folder.")
    path = out if out.suffix and not out.is_dir() else out / "splats.ply"
    shown, unit = scene.gaussians.opacities.sigmoid() >= LEAST_ALPHA, scene.unit.cpu().double()
    own = Gaussians(*(values[shown].cpu().double() for values in scene.gaussians))
    means = own.means * unit + torch.tensor(shift, dtype=torch.float64)
    world = own._replace(means=means, scales=own.scales + unit.log(), rotations=F.normalize(own.rotations, dim=1))
    is_ply = path.suffix.lower() == ".ply"
    if any(shift) and not is_ply:
        raise InputError(f"--out is {path}, and that format would round coordinates as far out as {shift}; use .ply.")
    if any(shift):
        log.warning(
            "The positions are written as doubles, to keep them so far from zero. Not every viewer reads those."
        )
    write_whole(path, _ply(world, any(shift)) if is_ply else _splat(world))
    return path


def _ply(gaussians: Gaussians, is_far: bool) -> bytes:
    def numbered(name: str, values: torch.Tensor) -> dict[str, torch.Tensor]:
        return {f"{name}_{number}": column for number, column in enumerate(values.T)}

    columns = dict(zip("xyz", gaussians.means.T, strict=True)) | numbered("f_dc", gaussians.colours)
    columns |= numbered("f_rest", gaussians.harmonics.mT.flatten(1)) | {"opacity": gaussians.opacities}
    columns |= numbered("scale", gaussians.scales) | numbered("rot", gaussians.rotations)
    kinds = {name: ("double", "<f8") if is_far and name in "xyz" else ("float", "<f4") for name in columns}
    lines = ["ply", "format binary_little_endian 1.0", f"element vertex {len(gaussians.means)}"]
    lines += [*(f"property {kind} {name}" for name, (kind, _) in kinds.items()), "end_header", ""]
    rows = np.rec.fromarrays([column.numpy() for column in columns.values()], [(n, kinds[n][1]) for n in columns])
    return "\n".join(lines).encode() + rows.tobytes()


def _splat(gaussians: Gaussians) -> bytes:
    """32 bytes each, without harmonics. Viewers draw while they load, so the largest and most opaque come first."""
    opacities = gaussians.opacities.sigmoid()
    rgba = 255 * torch.column_stack([0.5 + SH_0 * gaussians.colours, opacities])
    small = torch.cat([rgba, 128 * gaussians.rotations + 128], dim=1).round().clamp(0, 255).to(torch.uint8)
    large = torch.cat([gaussians.means, gaussians.scales.exp()], dim=1).numpy().astype("<f4").view(np.uint8)
    order = (opacities.log() + gaussians.scales.sum(1)).argsort(descending=True, stable=True)
    return np.hstack([large, small.numpy()])[order.numpy()].tobytes()
