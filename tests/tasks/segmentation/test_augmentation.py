import random

import numpy as np
import pytest
import torch
from scipy import ndimage

from raytrain_jobs.tasks.segmentation.augmentation import augment
from raytrain_jobs.tasks.segmentation.config import SegAugmentConfig
from raytrain_jobs.tasks.segmentation.masks import IGNORED

SIDE = 64


def draws(sample, count, **settings):
    config = SegAugmentConfig(**{"crop": SIDE, "method": "scale_crop", "scale": [1.0, 1.0], "flip": 0.0} | settings)
    random.seed(0)
    torch.manual_seed(0)
    return [augment(sample, config) for _ in range(count)]


def quadrants(dtype=torch.uint8, bands=3):
    halves = torch.arange(SIDE, dtype=torch.int16) // (SIDE // 2)
    mask = 2 * halves[:, None] + halves
    return {"image": (40 + 50 * mask).to(dtype).repeat(bands, 1, 1), "mask": mask}


def test_flips_and_turns_give_each_orientation_of_both_image_and_mask():
    mask = quadrants()["mask"].numpy()
    assert np.array_equal(draws(quadrants(), 1, vertical_flip=1.0)[0]["mask"], mask[::-1])
    turned = draws(quadrants(), 30, rotate90=1.0)
    assert {one["mask"].numpy().tobytes() for one in turned} == {np.rot90(mask, k).tobytes() for k in range(4)}
    assert all(torch.equal(one["image"][0], 40 + 50 * one["mask"]) for one in turned)


@pytest.mark.parametrize(("dtype", "bands"), [(torch.uint8, 3), (torch.float32, 5)])
def test_blur_noise_and_warps_of_photographs_and_other_bands(dtype, bands):
    sample = quadrants(dtype, bands)
    plain = sample["image"].float()
    (blurred,) = draws(sample, 1, blur_probability=1.0)
    candidates = (ndimage.gaussian_filter(plain[0], sigma, radius=3) for sigma in np.arange(0.3, 1.51, 0.01))
    assert min(abs(one - blurred["image"][0].numpy()).max() for one in candidates) < 1
    assert torch.equal(blurred["mask"], sample["mask"])

    deviations = [float((one["image"] - plain).std()) for one in draws(sample, 30, gaussian_noise=0.04)]
    assert min(deviations) < 2
    assert max(deviations) == pytest.approx(0.04 * 255, rel=0.1)

    for one in draws(sample, 5, elastic=6.0):
        assert (one["image"].dtype, one["mask"].dtype) == (dtype, torch.int16)
        labelled = one["mask"] != IGNORED
        assert (((one["image"][0].float() - 40) / 50).round() == one["mask"])[labelled].float().mean() > 0.95
        assert not labelled.all()
    assert torch.equal(sample["image"], plain.to(dtype))


def test_a_warp_moves_pixels_as_far_as_it_says():
    columns = torch.arange(SIDE, dtype=torch.int16).expand(SIDE, -1)
    warped = draws({"image": torch.zeros(3, SIDE, SIDE), "mask": columns}, 100, elastic=4.0)
    moves = torch.tensor([float(one["mask"][SIDE // 2, SIDE // 2]) for one in warped])
    assert moves.std() == pytest.approx(4 / 2, rel=0.25)  # the centre is the mean of four nodes


@pytest.mark.parametrize("method", ["scale_crop", "resized_crop"])
@pytest.mark.parametrize("corner", [(0, 0), (150, 90), (196, 296)])
def test_crops_find_a_rare_class_wherever_it_is(method, corner):
    mask = torch.zeros(200, 300, dtype=torch.int16)
    mask[corner[0] : corner[0] + 4, corner[1] : corner[1] + 4] = 2
    sample = {"image": torch.zeros(3, 200, 300, dtype=torch.uint8), "mask": mask}
    size = {"method": method} | ({"scale": [0.05, 0.06]} if method == "resized_crop" else {})

    def share_with_it(sampling):
        return np.mean([2 in one["mask"] for one in draws(sample, 40, rare_class_sampling=sampling, **size)])

    assert share_with_it(0.0) < 0.3 and share_with_it(1.0) > 0.9


def test_a_mask_without_labels_is_cropped_anywhere():
    sample = quadrants() | {"mask": torch.full((SIDE, SIDE), IGNORED, dtype=torch.int16)}
    assert torch.equal(draws(sample, 1, rare_class_sampling=1.0)[0]["image"], sample["image"])


def test_what_is_off_draws_nothing():
    draws(quadrants(), 1)
    found = random.random(), torch.rand(1)
    random.seed(0)
    torch.manual_seed(0)
    random.uniform(1, 1), random.uniform(0, 0), random.randint(0, 0), random.randint(0, 0), random.random()
    assert found == (random.random(), torch.rand(1))  # after a zoom, an aspect, a corner and a flip
