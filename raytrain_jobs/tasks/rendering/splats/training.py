"""The training of splats: L1 with SSIM on whole views, and densification between the steps."""

import math
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn

from raytrain_jobs.engine import task
from raytrain_jobs.engine.sampling import Plan
from raytrain_jobs.engine.schedules import learning_rate
from raytrain_jobs.engine.task import Batch, MovedRows, StepResult, Totals
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.rendering.cameras import face_forward, level_up
from raytrain_jobs.tasks.rendering.config import Splats
from raytrain_jobs.tasks.rendering.splats import mcmc, ssim
from raytrain_jobs.tasks.rendering.splats.gaussians import Gaussians
from raytrain_jobs.tasks.rendering.splats.model import SplatScene, choose_rasterizer, developed
from raytrain_jobs.tasks.rendering.splats.start import first_gaussians, scene_unit
from raytrain_jobs.tasks.rendering.training import ViewTraining
from raytrain_jobs.tasks.rendering.views import scaled_camera

_NOISE_EVERY = 4  # at every step, it would take a fifth of the time


class SplatTraining(ViewTraining):
    """A step's output is its totals. The published recipe's intervals shrink with a run of under 30,000 steps."""

    _degree: int | None = None
    """Of the harmonics that the present step trains."""

    @property
    def config(self) -> Splats:
        return cast(Splats, self.job.model)

    @cached_property
    def _plan(self) -> Plan:
        return Plan(self.job, len(self.data.records("train")), self.job.micro_batch_size)

    def build_model(self, first_start: bool) -> nn.Module:
        scene = SplatScene(self.job)
        if first_start:
            layout, cameras = self.data.layout, [scaled_camera(v, self.job.data) for v in self.data.records("train")]
            scene.set_unit(unit := scene_unit(cameras, layout))
            scene.replace(first_gaussians(self.job, layout, unit))
            depth = unit if layout.depths and face_forward(cameras, layout.depths[0]) else None
            scene.rig.remember(cameras, depth, [], level_up(cameras))
            if scene.exposures is not None:
                scene.exposures = nn.Parameter(torch.zeros(len(cameras), 2, 3))
        return scene

    def transferable(self, model: SplatScene, tensors: dict[str, Tensor], changed: set[str]) -> dict[str, Tensor]:
        self.require_same_origin(changed)
        if not tensors.keys() >= {*Gaussians._fields, "unit"}:
            return {}
        given, own = Gaussians(*(tensors[name] for name in Gaussians._fields)), model.gaussians
        if len(given.means) > self.config.budget:
            raise InputError(f"model.init_from has {len(given.means)} Gaussians; raise model.budget to that.")
        ratio, missing = tensors["unit"] / model.unit, own.harmonics.shape[1] - given.harmonics.shape[1]
        harmonics = nn.functional.pad(given.harmonics, (0, 0, 0, missing))  # which also cuts
        model.replace(given._replace(means=given.means * ratio, scales=given.scales + ratio.log(), harmonics=harmonics))
        return {name: values.detach() for name, values in model.gaussians._asdict().items()} | {"unit": model.unit}

    def parameter_groups(self, model: SplatScene) -> dict[str, Any]:
        return model.groups()

    @torch.no_grad()
    def adapt(self, model: SplatScene, step: int) -> MovedRows | None:
        config, total = self.config, self._plan.total_steps
        self._degree = None if config.init_from else min(config.sh_degree, step // min(1000, math.ceil(total / 10)))
        if config.noise and step % _NOISE_EVERY == 1:
            lr = cast(float, self.job.optimizer.lr)
            ratio = self.job.optimizer.group_lr.get("means", lr) / lr
            rate = learning_rate(self._plan, step) * ratio * self.job.rate_factors(step / total)["means"]
            mcmc.jitter(model.gaussians, config.noise * rate * math.sqrt(_NOISE_EVERY))
        every, end = config.densify_every or min(100, max(3, total // 60)), config.densify_until * total
        if step % every or not total / 60 < step < end:
            return None
        before = model.gaussians
        count = mcmc.grown_count(len(before.means), config.budget, int(0.7 * end - step) // every + 1)
        after, rows = mcmc.densify(before, count)
        model.replace(after)
        return MovedRows(dict(zip(before, model.gaussians, strict=True)), rows)

    def step(self, model: SplatScene, batch: Batch) -> StepResult:
        losses, totals = zip(*(self._fit(model, view) for view in batch["views"]), strict=True)
        parts = {name: torch.stack([one[name] for one in losses]).mean() for name in losses[0]}
        gaussians, weights = model.gaussians, self.job.loss
        penalty = weights.opacity * gaussians.opacities.sigmoid().mean() + weights.scale * gaussians.scales.exp().mean()
        parts["gaussians"] = penalty.new_full((), len(gaussians.means))
        summed = {name: torch.stack([one[name] for one in totals]).sum(0) for name in totals[0]}
        return StepResult(summed, parts.pop("loss"), parts, reg_loss=penalty)

    def _fit(self, model: SplatScene, view: Batch) -> tuple[dict[str, Tensor], Totals]:
        camera, background = view["meta"]["camera"], model.background
        size = (camera.lens.height, camera.lens.width)
        truth = view["colours"].T.contiguous().unflatten(1, size) / 255
        behind: Tensor | float = background
        if self.config.random_background:
            behind = torch.rand(3, 1, 1, device=truth.device)
            truth = truth + (1 - view["alpha"].view(size) / 255) * (behind - background)
        image = developed(model.draw(camera, self._degree), behind, model.exposure_of(view["meta"]["index"]))
        usable = None if view["usable"] is None else view["usable"].view(size)
        losses, error = self._losses(image, truth, usable)
        values = truth.new_full((), truth.numel()) if usable is None else 3 * usable.sum()
        return losses, {"ray_squares": error.square().sum().double(), "ray_values": values.double()}

    def _losses(self, image: Tensor, truth: Tensor, usable: Tensor | None) -> tuple[dict[str, Tensor], Tensor]:
        """Also each pixel's error. Masked pixels count as right."""
        if usable is not None:  # both, as SSIM's window would else carry hidden colours out of the mask
            image, truth = image * usable, truth * usable
        error = image - truth
        if self.own_loss:
            pair = (one.flatten(1).T if usable is None else one[:, usable].T for one in (image, truth))
            loss, parts = task.named_loss(self.own_loss(*pair))
            return task.with_losses({"loss": loss}, parts), error.detach()
        share, l1 = self.job.loss.ssim, error.abs().mean()
        if not share:
            return {"loss": l1, "l1": l1.clone()}, error.detach()
        unlike = 1 - self._ssim(image, truth)
        return {"loss": (1 - share) * l1 + share * unlike, "l1": l1, "ssim_loss": unlike}, error.detach()

    def _ssim(self, image: Tensor, truth: Tensor) -> Tensor:
        if not image.is_cpu or choose_rasterizer(self.job, image.device) != "numba":
            return ssim.ssim(image, truth)
        from raytrain_jobs.tasks.rendering.splats.cpu.ssim import ssim as compiled_ssim

        return compiled_ssim(image, truth)

    def evaluate(self, model: SplatScene, batch: Batch) -> StepResult:
        camera = batch["meta"]["camera"]
        maps, size = model.render_view(camera, None, model.exposure_near(camera)), (camera.lens.height, -1)
        image, truth = (colours.T.unflatten(1, size) for colours in (maps["rgb_map"], batch["colours"]))
        losses = self._losses(image, truth, batch["scored"].view(size))[0]
        return StepResult(maps, losses.pop("loss"), losses)

    def tally(self, output: dict[str, Tensor], batch: Batch) -> Totals:
        return output if "views" in batch else super().tally(output, batch)
