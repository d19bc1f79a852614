"""Splats drawn without this package: gsplat's projection and harmonics, and a loop over the Gaussians."""

import torch
from gsplat.cuda import _torch_impl as reference


def rasterization(means, quats, scales, opacities, colors, viewmats, Ks, width, height, **options):
    """What `gsplat.rasterization` documents, for one camera, on a CPU."""
    assert options["render_mode"] == "RGB+D"
    covariances = reference._quat_scale_to_covar_preci(quats, scales, compute_preci=False)[0]
    settings = {"eps2d": options["eps2d"], "near_plane": options["near_plane"], "calc_compensations": True}
    seen = reference._fully_fused_projection(means, covariances, viewmats, Ks, width, height, **settings)
    _, centres, depths, conics, compensations = (values[0] for values in seen)
    towards = means - torch.linalg.inv(viewmats[0])[:3, 3]
    colours = (reference._spherical_harmonics(options["sh_degree"], towards, colors) + 0.5).clamp(min=0)
    opacities = opacities * compensations if options["rasterize_mode"] == "antialiased" else opacities
    y, x = torch.meshgrid(torch.arange(height) + 0.5, torch.arange(width) + 0.5, indexing="ij")
    sums, light, is_open = means.new_zeros(height, width, 4), means.new_ones(height, width), x > 0
    for n in (n for n in depths.argsort(stable=True) if depths[n] > options["near_plane"]):
        dx, dy, (a, b, c) = x - centres[n, 0], y - centres[n, 1], conics[n]
        alpha = (opacities[n] * torch.exp(-(a * dx * dx + c * dy * dy) / 2 - b * dx * dy)).clamp(max=0.999)
        alpha = alpha * (alpha >= 1 / 255)
        is_open = is_open & (light * (1 - alpha) > 1e-4)
        sums = sums + (alpha * is_open * light)[..., None] * torch.cat([colours[n], depths[n, None]])
        light = light * (1 - alpha * is_open)
    return sums[None], 1 - light[None, ..., None], {}
