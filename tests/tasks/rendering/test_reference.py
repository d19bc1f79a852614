"""Against the outputs of Neural Body's own functions, and dense operations of torch."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation

import raytrain_jobs
from raytrain_jobs.console.progress import TrainingDisplay
from raytrain_jobs.events import Stepped
from raytrain_jobs.tasks.rendering import volume
from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.config import RenderDataConfig
from raytrain_jobs.tasks.rendering.fields.base import corners, encode, interpolate, number_sites
from raytrain_jobs.tasks.rendering.fields.body import SparseConvolution, build_levels, voxelise, with_empty_row
from raytrain_jobs.tasks.rendering.frames import frame_camera
from raytrain_jobs.tasks.rendering.lenses import Lens
from raytrain_jobs.tasks.rendering.training import distortion_loss, person_scores, scene_scores
from raytrain_jobs.tasks.rendering.views import Pose, padded_bounds
from tests.support import history
from tests.toy import ToyTask


@pytest.fixture
def load(shared):
    return lambda name: {k: torch.from_numpy(v) for k, v in np.load(shared / f"reference/rendering/{name}.npz").items()}


def close(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(torch.as_tensor(found).detach(), expected, rtol=0, atol=tolerance)


def test_rays_of_a_calibrated_camera(load):
    case = load("rays_krt")
    camera = Camera(
        Lens.from_matrix(case["K"].numpy(), 28, 32), case["R"].double().numpy(), case["T"][:, 0].double().numpy()
    )
    for found, key in zip(camera.all_rays(), ("ray_o", "ray_d"), strict=True):
        close(found, case[key].flatten(0, 1))


def test_blender_rays_go_through_pixel_centres(load):
    case = load("rays_blender")
    camera = frame_camera(
        {"camera_angle_x": float(case["camera_angle_x"]), "transform_matrix": case["c2w"].tolist()},
        16,
        16,
        RenderDataConfig(root="."),
    )
    for found, key in zip(camera.all_rays(), ("ray_o", "ray_d_centre"), strict=True):
        close(found, case[key].flatten(0, 1))


def test_distortion_both_ways(load):
    case = load("distortion")
    lens = Lens.from_matrix(case["K"].numpy(), 1024, 1024, tuple(case["D"].tolist()))
    close(lens.to_plane(case["pixels"].double().numpy()), case["xy"])
    points = F.pad(case["xy"].double(), (0, 1), value=1).numpy()
    close(Camera(lens, np.eye(3), np.zeros(3)).project(points), case["pixels"], 1e-4)


def test_a_fisheye_follows_the_angle_from_the_axis():
    camera = Camera(Lens(100, 100, 40, 40, 50, 50, distortion=(0.1, 0, 0, 0), fisheye=True), np.eye(3), np.zeros(3))
    pixel = np.array([[50 + 40 * 0.8 * (1 + 0.1 * 0.8**2), 50]])
    close(camera.lens.to_plane(pixel), [[np.tan(0.8), 0]])
    close(camera.project(np.array([[np.tan(0.8), 0, 1]])), pixel)


def test_halving_an_image_puts_each_ray_amid_four_old_ones():
    lens = Lens(8, 6, 10, 11, 3.2, 2.9)
    close(lens.scaled(0.5).to_plane(np.array([[1.0, 2.0]])), lens.to_plane(np.array([[2.5, 4.5]])))


def test_near_and_far(load):
    case = load("near_far")
    near, far = volume.intersect_box(case["ray_o"], case["ray_d"], case["bounds"])
    assert torch.equal(near < far, case["mask_at_box"])
    close(near[near < far], case["near"])
    close(far[near < far], case["far"])

    near, far = volume.intersect_box(case["edge_o"], case["edge_d"], case["edge_bounds"])
    case["edge_near"][2], case["edge_hit"][3] = 0, False  # the original's faults: inside the box, and a box behind
    assert torch.equal(near < far, case["edge_hit"])
    close(near[near < far], case["edge_near"][near < far])
    close(far[near < far], case["edge_far"][near < far])


def test_volume_rendering(load):
    case = load("volume_render")
    raw, depths = case["raw"].requires_grad_(), case["z_vals"]

    def render(last_gap, background):
        weights = volume.sample_weights(raw[..., 3].relu() * volume.gaps_between(depths, case["ray_d"], last_gap))
        return volume.composite(volume.Traced(weights, raw[..., :3].sigmoid(), depths), background) | {
            "weights": weights
        }

    maps = render(1e10, 0)
    for ours, theirs in {"rgb_map": "rgb", "acc_map": "acc", "depth_map": "depth", "weights": "weights"}.items():
        close(maps[ours], case[theirs])
    close(maps["disp_map"], case["disp"].nan_to_num(0))  # the original's NaN for an empty ray
    close(render(1e10, 1)["rgb_map"], case["rgb_white"])
    close(torch.autograd.grad(maps["rgb_map"].sum(), raw)[0], case["grad_raw"], 1e-4)
    assert render(None, 0)["acc_map"][1] < 0.01 < case["acc"][1]  # haze at the last sample is no wall


def test_importance_sampling(load):
    case = load("sample_pdf")
    found = volume.depths_by_weight(case["bins"], case["weights"], 12, jitter=False)
    close(found[:, :-1], case["samples"][:, :-1], 1e-4)
    close(found[:, -1], case["samples"][:, -1], 1e-3)


def test_jitter_stays_between_midpoints():
    depths = volume.even_depths(torch.full((2000,), 2.0), torch.full((2000,), 6.0), 3, jitter=True)
    close(torch.stack([depths.amin(0), depths.amax(0)]), [[2, 3, 5], [3, 5, 6]], 0.03)


def test_the_distortion_regulariser():
    weights, depths = torch.rand(4, 6), torch.rand(4, 6).cumsum(1)
    pairs = weights[:, :, None] * weights[:, None] * (depths[:, :, None] - depths[:, None]).abs()
    close(distortion_loss(volume.Traced(weights, None, depths)), pairs.sum() / 4, 1e-4)


def test_positional_encoding(load):
    case = load("positional_encoding")
    close(encode(case["x"], 10), case["x_L10"], 1e-4)
    close(encode(case["d"], 4), case["d_L4"])


def test_voxelising(load):
    case = load("voxelise")
    rotation = torch.tensor(Rotation.from_rotvec(case["Rh"][0].tolist()).as_matrix()).float()
    pose = Pose(0, case["vertices"], rotation, case["Th"][0])
    in_body = pose.to_body(pose.vertices)
    sites, shape = voxelise(in_body, case["body_bounds"], 0.005)
    assert (sites.flip(1).tolist(), shape[::-1]) == (case["coord_zyx"].tolist(), case["out_shape_zyx"].tolist())
    also_x_and_y = torch.tensor([[-0.05, -0.05, 0], [0.05, 0.05, 0]])  # the original pads only z
    close(pose.box, case["world_bounds"] + also_x_and_y)
    close(padded_bounds(in_body), case["body_bounds"] + also_x_and_y)


@pytest.mark.parametrize(("name", "background"), [("black", 0.0), ("white", 1.0)])
def test_metrics(load, name, background):
    case = load("metrics")
    rendered, truth, box = case["pred"].double().numpy(), case["gt"].double().numpy(), case["mask_at_box"].numpy()
    scores = person_scores(rendered, truth, box, background)
    close([scores["psnr"], scores["ssim_range2"]], case[f"{name}_box"][1:])
    close([scores["whole_psnr"], scores["whole_ssim_range2"]], case[f"{name}_whole"][1:])
    close(person_scores(rendered, truth, box, 0.0)["ssim"], case["black_box_ssim_range1"])
    close(scene_scores(rendered, truth, np.ones_like(box), background)["ssim"], case["full_ssim_gaussian_range1"])


def test_smoothed_losses(load, toy_job):
    case, shown = load("smoothed_value"), []
    values, step = iter(case["values"]), ToyTask.step

    def with_given_loss(self, model, batch):
        result = step(self, model, batch)
        result.loss = 0 * result.loss + (next(values) if model.training else 0)
        return result

    with (
        patch.object(ToyTask, "step", with_given_loss),
        patch.object(TrainingDisplay, "show", lambda _, e: shown.append(e)),
    ):
        run = raytrain_jobs.train(
            toy_job, "train={steps: 30, steps_per_epoch: 30, batch_size: 4}", "run.log_every=1"
        ).run
    medians, means, overall = case["median_avg_global"].T
    close([value for _, value in history(run, "train", "loss_median")], medians)
    close([event.losses["loss"] for event in shown if isinstance(event, Stepped)], means)
    close(history(run, "train_epoch", "loss")[0][1], overall[-1])


@pytest.mark.parametrize("stride", [1, 2])
def test_sparse_convolution_equals_a_dense_one_at_active_sites(stride):
    torch.manual_seed(0)
    active = torch.rand(8, 6, 10) < 0.08
    fine, coarse = build_levels(active, 2)
    features, layer = torch.randn(int(active.sum()), 3, requires_grad=True), SparseConvolution(3, 5)
    dense = torch.zeros(8, 6, 10, 3).index_put((active,), features).permute(3, 0, 1, 2)
    kernel = layer.weight.view(5, 3, 3, 3, 3).permute(0, 4, 1, 2, 3)
    reached = active if stride == 1 else F.max_pool3d(active[None].float(), 3, 2, 1)[0] > 0
    expected = F.conv3d(dense, kernel, stride=stride, padding=1).permute(1, 2, 3, 0)[reached]
    found = layer(features, fine.neighbours if stride == 1 else coarse.sources)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), features)[0] for out in (found, expected)))


@pytest.mark.parametrize("channels", [1, 4])
def test_sparse_interpolation_equals_grid_sample(channels):
    torch.manual_seed(0)
    active = torch.rand(4, 5, 6) < 0.5
    features, last = torch.randn(int(active.sum()), channels, requires_grad=True), torch.tensor([3, 4, 5])
    positions = (torch.rand(200, 3) * 1.2 - 0.1) * last
    dense = torch.zeros(4, 5, 6, channels).index_put((active,), features).permute(3, 0, 1, 2)[None]
    grid = (positions / last * 2 - 1).flip(1).view(1, -1, 1, 1, 3)
    expected = F.grid_sample(dense, grid, align_corners=True, padding_mode="border").view(channels, -1).T
    found = interpolate(with_empty_row(features), *corners(number_sites(active), positions))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), features)[0] for out in (found, expected)))
