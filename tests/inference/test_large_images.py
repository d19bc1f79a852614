"""Strips give what the whole image gives."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F

from raytrain_jobs.inference import tiling
from raytrain_jobs.tasks.segmentation import strips
from raytrain_jobs.tasks.segmentation.config import SegModelConfig


class Uneven(torch.nn.Conv2d):
    """Each window gives other values, so that a wrong average shows."""

    def forward(self, image):
        return (
            super().forward(image.float() / 255)
            + (image / 255).mean() * torch.arange(self.out_channels)[:, None, None] * 2
        )


def averaged(model, image, window, stride):
    height, width = image.shape[-2:]
    total, visits = torch.zeros(len(image), 5, height, width), torch.zeros(height, width)
    starts = [sorted({*range(0, max(0, side - window), stride), max(0, side - window)}) for side in (height, width)]
    for top, left in product(*starts):
        part = ..., slice(top, top + window), slice(left, left + window)
        total[part] += model(image[part])
        visits[part] += 1
    return total / visits


@pytest.fixture
def in_strips(monkeypatch):
    monkeypatch.setattr(strips, "MOST_WHOLE_PIXELS", 0)
    torch.manual_seed(0)
    model = Uneven(3, 5, 3, padding=1).requires_grad_(False)

    def run(image, **keys):
        parts = [(top, one.clone()) for top, one in strips.logit_strips(model, image, SegModelConfig(**keys))]
        heights = [one.shape[-2] for _, one in parts]
        assert max(heights) <= tiling.STRIP_ROWS
        assert [top for top, _ in parts] == [sum(heights[:number]) for number in range(len(parts))]
        return torch.cat([one for _, one in parts], dim=-2)

    return model, run


@pytest.mark.parametrize("size", [(301, 170), (40, 333), (96, 96), (97, 20)])
@pytest.mark.parametrize(("overlap", "stride"), [(0.25, 72), (0.0, 96), (0.75, 24)])
def test_strips_have_the_bits_of_windows_averaged_over_the_whole_image(in_strips, size, overlap, stride):
    (model, run), image = in_strips, torch.randint(256, (2, 3, *size), dtype=torch.uint8)
    assert torch.equal(run(image, window=96, window_overlap=overlap), averaged(model, image, 96, stride))


@pytest.mark.parametrize("scales", [[1.0], [0.3, 1.0, 1.75]])
def test_strips_are_averaged_over_flips_and_scales(in_strips, scales):
    (model, run), image, views = in_strips, torch.randint(256, (1, 3, 301, 170), dtype=torch.uint8), []
    for scale, axes in product(scales, [[], [3]]):
        scaled = F.interpolate(image.float(), (round(301 * scale), round(170 * scale)), mode="bilinear").flip(axes)
        views.append(F.interpolate(averaged(model, scaled, 96, 72).flip(axes), (301, 170), mode="bilinear").softmax(1))
    found = run(image, window=96, scales=scales, flip=True).exp()
    torch.testing.assert_close(found, sum(views) / len(views), atol=2e-5, rtol=0)
