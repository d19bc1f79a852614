"""Against the losses and gradients of the original trainers."""

import numpy as np
import pytest
import torch

from raytrain_jobs.tasks.counting import transport
from raytrain_jobs.tasks.counting.config import CountLossConfig, CountModelConfig
from raytrain_jobs.tasks.counting.losses import density_loss
from raytrain_jobs.tasks.counting.model import build_head
from raytrain_jobs.tasks.counting.points import bin_of, block_counts
from raytrain_jobs.tasks.counting.transport import solve_transport


def reference(shared, name):
    case = {key: torch.from_numpy(value) for key, value in np.load(shared / f"reference/counting/{name}.npz").items()}
    case["points"] = list(case["points"].split(case["n_points"].tolist()))
    size, reduction = (int(case["input_size"]),) * 2, int(case["reduction"])
    blocks = torch.stack([block_counts(points, size, reduction) for points in case["points"]])
    assert torch.equal(blocks, case["target_blocks"])
    return case


def head_of(case, head, loss):
    model = CountModelConfig(
        head=head, reduction=int(case["reduction"]), bins=case["bins"].tolist(), anchors=case["anchors"].tolist()
    )
    return build_head(model, loss)


def assert_losses(case, total, parts):
    expected = {key.removeprefix("info_"): float(value) for key, value in case.items() if key.startswith("info_")}
    found = {
        name: float(value.detach()) for name, value in (parts | {"loss": total}).items() if name != "transport_cost"
    }
    assert found.pop("ot_loss", 0) == pytest.approx(expected.pop("ot_loss", 0), abs=1e-3)
    assert found == pytest.approx(expected | {"loss": float(case["loss"])}, rel=1e-5)


def assert_gradient(found, expected):
    errors, sizes = (values.flatten(1).norm(dim=1) for values in (found - expected, expected))
    assert (errors <= 1e-4 * sizes).all(), errors / sizes


@pytest.mark.parametrize(
    "name", ["dm_regression", "dm_regression_r16", "dm_crop448", "dm_degenerate", "dm_all_empty", "dm_norm_coords"]
)
def test_dm_count(shared, name):
    case = reference(shared, name)
    density, config = (
        case["pred_density"].requires_grad_(),
        CountLossConfig(normalised_coordinates=bool(case["norm_cood"])),
    )
    total, parts = density_loss(density, case["target_blocks"], case["points"], int(case["reduction"]), config)
    assert_losses(case, total, parts)
    assert float(parts["transport_cost"]) == pytest.approx(float(case["ot_transport_cost"]), rel=1e-4)
    assert_gradient(torch.autograd.grad(parts["ot_loss"], density, retain_graph=True)[0], case["ot_grad"])
    assert_gradient(torch.autograd.grad(total, density)[0], case["grad_pred_density"])


@pytest.mark.parametrize("name", ["dace_dmcount", "dace_dmcount_r16", "dace_mae", "dace_mse"])
def test_dace(shared, name):
    case = reference(shared, name)
    head = head_of(
        case,
        "classification",
        CountLossConfig(count_term=name.split("_")[1], count_weight=float(case["weight_count_loss"])),
    )
    logits = case["logits"].requires_grad_()
    density = head.density(logits)
    density.retain_grad()
    total, parts = head.loss(logits, density, case["target_blocks"], case["points"])
    total.backward()
    assert torch.equal(bin_of(case["target_blocks"][:, 0], head._bins), case["target_class"].long())
    assert_losses(case, total, parts)
    assert_gradient(density.grad, case["grad_pred_density"])
    assert_gradient(logits.grad, case["grad_logits"])


@pytest.mark.parametrize(("name", "multiscale"), [("zip_plain", 0), ("zip_msmae", 1)])
def test_zip(shared, name, multiscale):
    case = reference(shared, name)
    head = head_of(case, "zip", CountLossConfig(multiscale_weight=multiscale))
    outputs = torch.cat([case["pi_logits"], case["logits"]], dim=1).requires_grad_()
    total, parts = head.loss(outputs, head.density(outputs), case["target_blocks"], case["points"])
    total.backward()
    torch.testing.assert_close(head.density(outputs), case["pred_density"])
    assert_losses(case, total, parts)
    assert_gradient(outputs.grad[:, :2], case["grad_pi_logits"])
    assert_gradient(outputs.grad[:, 2:], case["grad_logits"])


def test_the_batched_transport_equals_a_dense_one_on_an_oblong_map():
    generator = torch.Generator().manual_seed(0)
    shares = torch.rand(1, 5, 9, generator=generator, dtype=torch.float64)
    shares /= shares.sum()
    points = torch.rand(7, 2, generator=generator, dtype=torch.float64) * torch.tensor([72, 40])
    centres = (torch.cartesian_prod(torch.arange(5), torch.arange(9)).flip(1).double() + 0.5) * 8
    costs = torch.cdist(points, centres).square()
    kernel, u = torch.exp(-costs / 25), torch.full((7,), 1 / 7, dtype=torch.float64)
    for _ in range(6):
        v = shares.flatten() / (u @ kernel + 1e-16)
        u = (1 / 7) / (kernel @ v + 1e-16)
    found = solve_transport(shares, [points], 8, CountLossConfig(ot_regularisation=25, ot_iterations=6))
    torch.testing.assert_close(found.potential.flatten(), 25 * torch.log(v + 1e-16))
    torch.testing.assert_close(found.cost, (u[:, None] * kernel * v * costs).sum())


@pytest.mark.parametrize(("reduction", "regularisation"), [(8, 10), (16, 10), (8, 3), (4, 10), (4, 14)])
def test_the_windowed_and_the_separable_kernel_agree(monkeypatch, reduction, regularisation):
    generator = torch.Generator().manual_seed(0)
    shares = torch.rand(3, 20, 31, generator=generator)
    shares /= shares.sum(dim=(1, 2), keepdim=True)
    size = torch.tensor([31.0, 20]) * reduction
    corners = torch.tensor([[0.0, 0], [0, 1], [1, 1]]) * size
    points = [torch.rand(200, 2, generator=generator) * size, torch.zeros(0, 2), corners]
    config = CountLossConfig(ot_regularisation=regularisation)
    assert transport._has_windows(shares, reduction, config)
    windowed = solve_transport(shares, points, reduction, config)
    monkeypatch.setattr(transport, "_HAS_NUMBA", False)
    torch.testing.assert_close(windowed, solve_transport(shares, points, reduction, config), rtol=1e-3, atol=1e-2)
