"""Binds counting's parts to the loop's contract."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.v2.functional import pil_to_tensor
from torchvision.utils import draw_keypoints

from raytrain_jobs.engine.evaluation import checksum
from raytrain_jobs.engine.task import Batch, Headline, Samples, StepResult, Suggestions, Summary, Totals, named_loss
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.counting import data
from raytrain_jobs.tasks.counting.augment import augment
from raytrain_jobs.tasks.counting.blocks import block_counts, resolve_bins
from raytrain_jobs.tasks.counting.config import CountingJob
from raytrain_jobs.tasks.counting.heads import Head, build_head
from raytrain_jobs.tasks.counting.layouts import read_layout
from raytrain_jobs.tasks.counting.metrics import summarise_errors, tally_errors
from raytrain_jobs.tasks.counting.model import build_model
from raytrain_jobs.tasks.counting.pictures import density_overlay
from raytrain_jobs.tasks.counting.records import Layout, Record
from raytrain_jobs.vision.task import BackboneTask
from raytrain_jobs.vision.tiles import infer


class CountingTask(BackboneTask[CountingJob]):
    job_type = CountingJob
    headline = Headline("mae", higher_is_better=False)
    class_keys = ("model.bins", "model.head", "model.reduction")
    table_file = "counts.csv"
    picture_files = ("overlays/{}.png",)

    @cached_property
    def layout(self) -> Layout:
        return read_layout(self.job, self.root)

    @cached_property
    def _head(self) -> Head:
        return build_head(self.job.model, self.job.loss)

    @cached_property
    def _histogram(self) -> Tensor:
        return data.block_histogram(self.job.data.root, self.records("train"), self.job.model.reduction)

    def resolve(self) -> None:
        super().resolve()
        train = self.records("train")
        data.check_points(self.job.data.root, train + self.records("val"))
        heads = sum(len(record.points) for record in train)
        if not heads:
            raise InputError(f"The training images in {self.job.data.root} have no labelled point; check the labels.")
        if self.job.data.baseline_count == "auto":
            self.job.data.baseline_count = round(heads / len(train), 5)
        resolve_bins(self.job.model, self._histogram)

    def check(self) -> None:
        super().check()
        data.check_points(self.job.data.root, self.splits.get("test", []))

    def statistics(self) -> list[dict[str, Any]]:
        return data.count_table(self.splits)

    def suggest(self) -> Suggestions:
        return super().suggest() | {
            "data.augment.scale": ([0.85, 1.25], ""),
            "data.augment.overshoot": (0.6, "shows the edges more often"),
            "model.stages": (4, ""),
            "model.decoder": ([64], ""),
            "loss.ot_weight": (0.02, ""),
            "train.ema": (0.99, ""),
        }

    def load_record(self, record: Record) -> Batch:
        return data.load_record(record)

    def checksums_of(self, split: str) -> list[int]:
        # Tools export the same points in any order.
        return [checksum(record.points[np.lexsort(record.points.T)]) for record in self.records(split)]

    def augment(self, sample: Batch) -> Batch:
        return augment(sample, self.job.data.augment)

    def scoring_samples(self, split: str) -> Samples:
        whole = super().scoring_samples(split)
        return Samples(whole.names, lambda index: whole.load(index) | {"guess": self.job.data.baseline_count})

    def collate(self, samples: list[Batch]) -> Batch:
        points, size = [sample.pop("points") for sample in samples], samples[0]["image"].shape[-2:]
        blocks = torch.stack([block_counts(of_image, size, self.job.model.reduction) for of_image in points])
        return super().collate(samples) | {"points": points, "blocks": blocks}

    def build_model(self, first_start: bool) -> nn.Module:
        model = build_model(self.job, self._head, self.wants_pretrained(first_start))
        if first_start:
            model.get_parameter("cls.bias").data.copy_(self._head.first_bias(self._histogram))
        return model

    def step(self, model: nn.Module, batch: Batch) -> StepResult:
        return self._scored(model(batch["image"]), batch)

    def evaluate(self, model: nn.Module, batch: Batch) -> StepResult:
        return self._scored(infer(model, batch["image"], self.job.model, self.job.model.reduction), batch)

    def _scored(self, maps: Tensor, batch: Batch) -> StepResult:
        density, outputs = maps[:, :1], maps[:, 1:]
        with torch.autocast(maps.device.type, enabled=False):  # the transport's constants vanish in float16
            if self.own_loss:
                loss, parts = named_loss(self.own_loss(density, batch["blocks"], batch["points"]))
            else:
                loss, parts = self._head.loss(outputs, density, batch["blocks"], batch["points"])
        return StepResult(density.detach(), loss, parts)

    def tally(self, output: Tensor, batch: Batch) -> Totals:
        predicted, labelled = (maps.double().sum(dim=(1, 2, 3)) for maps in (output, batch["blocks"]))
        totals = tally_errors(predicted, labelled) | {"predicted": predicted.sum(), "labelled": labelled.sum()}
        # The constant guess is for whole images, not for training crops.
        return totals | (tally_errors(batch["guess"], labelled, "baseline_") if "guess" in batch else {})

    def summarise(self, totals: Totals) -> Summary:
        metrics, baseline = summarise_errors(totals), summarise_errors(totals, "baseline_")
        table = [
            {"predictor": "model", **metrics},
            {"predictor": f"always {self.job.data.baseline_count:.1f}", **baseline},
        ]
        return Summary(metrics | {f"baseline_{name}": value for name, value in baseline.items()}, table)

    def score_sample(self, totals: Totals) -> dict[str, float]:
        return {
            "count": int(totals["labelled"]),
            "predicted": float(totals["predicted"]),
            "mae": float(totals["absolute"]),
        }

    def preview(self, output: Tensor, batch: Batch) -> Tensor:
        """The labels and the prediction, side by side."""
        maps = {"labelled": batch["blocks"][0, 0], "predicted": output[0, 0]}
        pictures = (
            density_overlay(batch["image"][0], density, self.job.model.reduction, f"{name} {density.sum():.1f}")
            for name, density in maps.items()
        )
        return torch.cat([pil_to_tensor(picture) for picture in pictures], dim=2)

    def draw_sample(self, sample: Batch) -> Tensor:
        return draw_keypoints(sample["image"].contiguous(), sample["points"][None], colors="red", radius=2)

    def predict_image(self, model: nn.Module, image: Tensor) -> dict[str, Any]:
        density = infer(model, image[None], self.job.model, self.job.model.reduction)[0, 0]
        return {"count": round(float(density.double().sum()), 3), "density": density}

    def draw_prediction(self, image: Tensor, result: dict[str, Any]) -> list[Image.Image]:
        return [density_overlay(image, result["density"], self.job.model.reduction, f"{result['count']:.1f}")]

    def graph_outputs(self, maps: Tensor) -> dict[str, Tensor]:
        return {"count": maps[:, 0].sum(dim=(1, 2)), "density": maps[:, 0]}

    def graph_metadata(self) -> dict[str, Any]:
        return self.job.model.model_dump(include={"reduction", "bins", "anchors"})
