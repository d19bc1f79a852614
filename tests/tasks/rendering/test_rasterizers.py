import inspect
from dataclasses import replace

import gsplat
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from skimage.metrics import structural_similarity

from raytrain_jobs.engine.worker import torch_threads
from raytrain_jobs.tasks.rendering.lenses import Lens, with_true_rays
from raytrain_jobs.tasks.rendering.splats import gsplat_rasterizer, mcmc, ssim, torch_rasterizer
from raytrain_jobs.tasks.rendering.splats.cpu import rasterizer as compiled
from raytrain_jobs.tasks.rendering.splats.cpu import ssim as compiled_ssim
from raytrain_jobs.tasks.rendering.splats.faces import faces_of, through_lens
from raytrain_jobs.tasks.rendering.splats.gaussians import Frustum, Gaussians
from tests.tasks.rendering import dense_splats

TURN = Rotation.from_rotvec([0.3, 0.2, -0.5]).as_matrix()
FRUSTUM = Frustum(70, 45, 60, 55, 30.2, 20, TURN, np.array([0.1, 0, 2.0]), near=0.2, degree=3)


@pytest.fixture(autouse=True)
def _one_thread():
    with torch_threads(1):
        yield


def cloud(count, log_size=-2.0, spread=3.0, dtype=torch.float32):
    """Some are behind the camera, some far beside the view, some opaque, and some have negative colours."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(count, *shape, generator=generator).to(dtype)

    parts = (0.8 * draw(3), 0.6 * draw(3) + log_size, draw(4), spread * draw(), 1.5 * draw(3), 0.3 * draw(15, 3))
    return Gaussians(*(part.requires_grad_() for part in parts))


def picture_and_gradients(rasterize, gaussians, frustum):
    picture = rasterize(gaussians, frustum)
    weights = torch.randn(picture.shape, generator=torch.Generator().manual_seed(1))
    return [picture.detach(), *torch.autograd.grad((picture * weights).sum(), gaussians, materialize_grads=True)]


def assert_alike(found, expected, tolerance=1e-4):
    """Where an alpha is within rounding of its cut-off, a few values differ by more."""
    for one, other in zip(found, expected, strict=True):
        assert (one - other).abs().quantile(0.98) <= tolerance * other.abs().max()
        assert (one - other).norm() <= 10 * tolerance * other.norm()


SETTINGS = [{}, {"antialias": True, "degree": 1}, {"dilation": 0.05, "degree": 0}, {"degree": 2, "width": 33}]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_rasterisers_agree_with_each_other_and_with_gsplats_arithmetic(settings, monkeypatch):
    def stand_in(**arguments):
        inspect.signature(real).bind(**arguments)
        return dense_splats.rasterization(**arguments)

    real, gaussians, frustum = gsplat.rasterization, cloud(301), replace(FRUSTUM, **settings)
    monkeypatch.setattr(gsplat, "rasterization", stand_in)
    expected = picture_and_gradients(gsplat_rasterizer.rasterize, gaussians, frustum)
    assert expected[0][3].max() > 0.9998  # pixels finish early
    for module in (torch_rasterizer, compiled):
        assert_alike(picture_and_gradients(module.rasterize, gaussians, frustum), expected)


@pytest.mark.parametrize("antialias", [False, True])
def test_gradients_are_the_finite_differences(antialias):
    gaussians, frustum = cloud(12, -1.2, 1.0, torch.float64), replace(FRUSTUM, antialias=antialias)
    weights = torch.randn(4, 45, 70, generator=torch.Generator().manual_seed(2))

    def loss(*parts, rasterize=torch_rasterizer.rasterize):
        return (rasterize(Gaussians(*parts), frustum)[:4] * weights).sum()

    singles = [part.detach().float().requires_grad_() for part in gaussians]
    analytic = [torch.autograd.grad(loss(*gaussians), gaussians)]
    analytic += [torch.autograd.grad(loss(*singles, rasterize=compiled.rasterize), singles)]
    for number, part in enumerate(gaussians):
        way = torch.randn(part.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(number))
        ends = [loss(*gaussians[:number], part + step * way, *gaussians[number + 1 :]).item() for step in (1e-8, -1e-8)]
        slopes = [float((gradients[number] * way).sum()) for gradients in analytic]
        assert slopes == pytest.approx([(ends[0] - ends[1]) / 2e-8] * 2, rel=1e-3)
        assert abs(slopes[0]) > 0.1


@pytest.mark.slow  # it compiles the threaded kernels
def test_threads_change_no_bit():
    alone = picture_and_gradients(compiled.rasterize, cloud(999), FRUSTUM)
    for threads in (2, 7):
        with torch_threads(threads):
            assert_alike(picture_and_gradients(compiled.rasterize, cloud(999), FRUSTUM), alone, tolerance=0)
            assert torch.get_num_threads() == threads


def test_bands_of_rows_give_the_whole_picture(monkeypatch):
    whole = picture_and_gradients(torch_rasterizer.rasterize, cloud(100), FRUSTUM)
    monkeypatch.setattr(torch_rasterizer, "PAIRS_AT_ONCE", 3000)
    assert_alike(picture_and_gradients(torch_rasterizer.rasterize, cloud(100), FRUSTUM), whole)


@pytest.mark.parametrize("module", [compiled, torch_rasterizer])
def test_nothing_in_sight_gives_nothing_and_a_broken_gaussian_spoils_no_other(module):
    behind = replace(FRUSTUM, translation=np.array([0, 0, -50.0]))
    assert not any(values.any() for values in picture_and_gradients(module.rasterize, cloud(20), behind))
    broken = Gaussians(*(part.detach().clone() for part in cloud(20)))
    broken.means[0], broken.means[1], broken.scales[2], broken.opacities[3] = torch.nan, 1e30, torch.nan, -200
    rest = Gaussians(*(part[4:] for part in broken))
    torch.testing.assert_close(module.rasterize(broken, FRUSTUM), module.rasterize(rest, FRUSTUM))


@pytest.mark.parametrize("size", [(11, 11), (20, 27), (33, 48)])
def test_ssim_is_scikit_images(size):
    generator = torch.Generator().manual_seed(0)
    truth, noise = torch.rand(2, 3, *size, generator=generator)
    image = (0.7 * truth + 0.2 * noise).requires_grad_()
    window = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1, "channel_axis": 0}
    expected = structural_similarity(image.detach().numpy(), truth.numpy(), **window)
    values = [module.ssim(image, truth) for module in (ssim, compiled_ssim)]
    assert [value.item() for value in values] == pytest.approx([expected] * 2, abs=1e-5)
    assert_alike(*(torch.autograd.grad(3 * value, image) for value in values))


LENSES = {
    "barrel": Lens(60, 40, 50, 52, 31, 19, distortion=(-0.2, 0.05, 0.01, -0.01)),
    "skewed": Lens(60, 40, 50, 52, 31, 19, skew=6.0),
    "fisheye": with_true_rays(Lens(80, 80, 22, 22, 39.5, 39.5, distortion=(0.01, 0, 0, 0), fisheye=True)),
    "panorama": Lens(128, 64, 128 / 2 / np.pi, 64 / np.pi, 63.5, 31.5, model="EQUIRECTANGULAR"),
}


@pytest.mark.parametrize("name", LENSES)
def test_a_gaussian_shows_where_its_lens_projects_it(name):
    lens = LENSES[name]

    def draw(pinhole, turn):
        optics = (pinhole.width, pinhole.height, pinhole.fx, pinhole.fy, pinhole.cx, pinhole.cy)
        return compiled.rasterize(ball, Frustum(*optics, turn, np.zeros(3)))

    for column, row in [(0.1, 0.45), (0.5, 0.5), (0.8, 0.25), (0.45, 0.8)]:
        pixel = np.array([column * lens.width, row * lens.height]).astype(int)
        point = 3 * lens.directions(pixel[None] @ (1, lens.width))
        parts = [torch.tensor(point).float(), torch.full((1, 3), -2.5), torch.ones(1, 4), torch.ones(1)]
        ball = Gaussians(*parts, torch.ones(1, 3), torch.zeros(1, 0, 3))
        _, _, _, opacity, depth = through_lens(lens, draw).numpy()
        centre = [(opacity * along).sum() / opacity.sum() for along in np.indices(opacity.shape)[::-1]]
        assert centre == pytest.approx(pixel, abs=0.15)
        assert depth[*pixel[::-1]] / opacity[*pixel[::-1]] == pytest.approx(3, rel=1e-3)
    assert faces_of(replace(LENSES["barrel"], distortion=(1e-4, 0, 0, 0))) is None


def test_copies_in_one_place_cover_what_the_one_did():
    opacities, ways = torch.tensor([[0.02, 0.5, 0.95, 0.999], [2, 3, 7, 51]], dtype=torch.float64)
    each, factors = mcmc.shared(opacities, ways)
    x = torch.linspace(-9, 9, 9001, dtype=torch.float64)[:, None]
    together = 1 - (1 - each * torch.exp(-0.5 * (x / factors) ** 2)) ** ways
    torch.testing.assert_close(together[4500], opacities)
    torch.testing.assert_close(together.sum(0), (opacities * torch.exp(-0.5 * x**2)).sum(0), rtol=1e-4, atol=0)


def test_faint_gaussians_move_onto_others_by_their_opacity():
    gaussians = Gaussians(*(part.detach() for part in cloud(4)))
    gaussians.opacities[:] = torch.tensor([0.9, 0.001, 0.3, 0.0051]).logit()
    torch.manual_seed(0)
    grown, sources = mcmc.densify(gaussians, 84)
    copies = (grown.means[:, None] == gaussians.means).all(2).sum(0).tolist()
    assert (copies[1], copies[3], sum(copies)) == (0, 1, 84)
    assert copies[0] / copies[2] == pytest.approx(3, rel=0.35)
    assert sources.tolist() == [-1, -1, -1, 3] + [-1] * 80
    assert all(torch.equal(new[3], old[3]) for new, old in zip(grown, gaussians, strict=True))


def test_noise_moves_only_the_faint_and_along_their_long_axis():
    count, turned = 400, torch.tensor([1.0, 0, 0, 1])  # a quarter turn about z
    scales, opacities = torch.tensor([1.0, 0.1, 0.1]).log(), torch.tensor([0.005, 0.6]).logit().repeat(count // 2)
    gaussians = Gaussians(
        torch.zeros(count, 3), scales.repeat(count, 1), turned.repeat(count, 1), opacities, None, None
    )
    torch.manual_seed(0)
    mcmc.jitter(gaussians, 2.0)
    assert gaussians.means[::2].std(0).tolist() == pytest.approx([0.01, 1, 0.01], rel=0.2)
    assert not gaussians.means[1::2].any()
