"""PSNR and SSIM by the two conventions of the field. Images are [H, W, 3] in 0..1, and masks [H, W]."""

import math

import numpy as np
from skimage.metrics import structural_similarity

_BOX_WINDOW = 7


def psnr(mse: float) -> float:
    return -10 * math.log10(max(mse, 1e-10))


def _psnr_over(mask: np.ndarray, rendered: np.ndarray | float, truth: np.ndarray) -> float:
    return psnr(float(np.square(rendered - truth)[mask].mean()))


def _blank_scores(truth: np.ndarray, mask: np.ndarray, background: float) -> dict[str, float]:
    return {
        "blank_psnr": _psnr_over(mask, background, truth),
        "flat_psnr": _psnr_over(mask, truth[mask].mean(0), truth),
    }


def scene_scores(rendered: np.ndarray, truth: np.ndarray, mask: np.ndarray, background: float) -> dict[str, float]:
    """Over the whole image, less what is masked out; SSIM has a Gaussian window."""
    _, local = structural_similarity(
        np.where(mask[..., None], rendered, truth),
        truth,
        data_range=1,
        channel_axis=2,
        gaussian_weights=True,
        use_sample_covariance=False,
        full=True,
    )
    inner = (slice(5, -5),) * 2
    ssim = local[inner][mask[inner]].mean() if mask[inner].any() else local[mask].mean()
    return {"psnr": _psnr_over(mask, rendered, truth), "ssim": float(ssim)} | _blank_scores(truth, mask, background)


def person_scores(rendered: np.ndarray, truth: np.ndarray, box: np.ndarray, background: float) -> dict[str, float]:
    """Neural Body's convention: over the pixels whose rays hit the body's box.

    Its published SSIM takes the range of colours to be 2, which inflates it: that is `ssim_range2`.
    """
    canvases = [np.where(box[..., None], image, background) for image in (rendered, truth)]
    crop = tuple(_extent(box.max(axis=axis)) for axis in (1, 0))

    def ssim(part: tuple[slice, ...], data_range: int) -> float:
        return float(
            structural_similarity(*(canvas[part] for canvas in canvases), data_range=data_range, channel_axis=2)
        )

    return {
        "psnr": _psnr_over(box, rendered, truth),
        "ssim": ssim(crop, 1),
        "ssim_range2": ssim(crop, 2),
        "whole_psnr": _psnr_over(np.ones_like(box), *canvases),
        "whole_ssim_range2": ssim((), 2),
    } | _blank_scores(truth, box, background)


def _extent(marked: np.ndarray) -> slice:
    """From the first marked place to the last, and no narrower than SSIM's window."""
    places = marked.nonzero()[0]
    start = min(places[0], len(marked) - _BOX_WINDOW)
    return slice(start, max(places[-1] + 1, start + _BOX_WINDOW))
