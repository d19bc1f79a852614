"""Binds segmentation's parts to the loop's contract."""

from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from raytrain_jobs.engine.task import Batch, Headline, StepResult, Suggestions, Summary, Totals, named_loss
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.segmentation import data
from raytrain_jobs.tasks.segmentation.augment import augment
from raytrain_jobs.tasks.segmentation.config import SegmentationJob
from raytrain_jobs.tasks.segmentation.layouts import read_layout
from raytrain_jobs.tasks.segmentation.losses import segmentation_loss
from raytrain_jobs.tasks.segmentation.masks import IGNORED
from raytrain_jobs.tasks.segmentation.metrics import confusion_matrix, summarise_confusion
from raytrain_jobs.tasks.segmentation.model import build_model, smp_options
from raytrain_jobs.tasks.segmentation.pictures import mask_picture, overlay
from raytrain_jobs.tasks.segmentation.records import Layout, Record
from raytrain_jobs.vision.backbones import resize
from raytrain_jobs.vision.images import to_pillow
from raytrain_jobs.vision.task import BackboneTask
from raytrain_jobs.vision.tiles import infer

_TORCH_IGNORES = -100


class SegmentationTask(BackboneTask[SegmentationJob]):
    job_type = SegmentationJob
    headline = Headline("miou", higher_is_better=True)
    settled_keys = ("data.classes", "data.ignore", "data.mask_values")
    class_keys = ("data.classes",)
    picture_files = ("{}.png", "overlays/{}.png")

    @cached_property
    def layout(self) -> Layout:
        return read_layout(self.job, self.root)

    @cached_property
    def _scan(self) -> tuple[data.Pixels, list[int]]:
        return data.scan_masks(self.job.data, self.layout, self.records("train") + self.records("val"))

    def checksums_of(self, split: str) -> list[int]:
        checksums, train_count = self._scan[1], len(self.records("train"))
        return checksums[:train_count] if split == "train" else checksums[train_count:]

    @property
    def _class_count(self) -> int:
        return len(self.job.data.class_names)

    def resolve(self) -> None:
        super().resolve()
        if self.job.model.options and not self.job.model.factory:
            smp_options(self.job.model)
        train, val = self.records("train"), self.records("val")
        self._pixels = data.resolve_data(self.job.data, self.layout, train, val, self._scan[0])
        weights = self.job.loss.class_weights
        if weights is not None and (len(weights) != self._class_count or not any(weights)):
            raise InputError(
                f"loss.class_weights is {weights}; give one for each of the {self._class_count} classes, not all 0."
            )

    def check(self) -> None:
        super().check()
        config, test = self.job.data, self.splits.get("test", [])
        values, _ = data.scan_masks(config, self.layout, test)
        if isinstance(config.classes, list) and config.mask_values != "auto":
            data.count_classes(config, self.layout, test, values)

    def statistics(self) -> list[dict[str, Any]]:
        return data.class_table(self.job.data.class_names, self._pixels)

    def suggest(self) -> Suggestions:
        return super().suggest() | {
            "data.augment.method": ("scale_crop", ""),
            "model.architecture": ("fpn", "or deeplabv3, unet, segformer..."),
        }

    def load_record(self, record: Record) -> Batch:
        return data.load_record(record, self.layout, self.job.data)

    def augment(self, sample: Batch) -> Batch:
        return augment(sample, self.job.data.augment)

    def build_model(self, first_start: bool) -> nn.Module:
        return build_model(self.job, self.wants_pretrained(first_start))

    def step(self, model: nn.Module, batch: Batch) -> StepResult:
        return self._scored(model(batch["image"]), batch)

    def evaluate(self, model: nn.Module, batch: Batch) -> StepResult:
        return self._scored(self._infer(model, batch["image"]), batch)

    def _infer(self, model: nn.Module, image: Tensor) -> Tensor:
        """Logits. Where views are averaged, these are the logarithms of the mean probabilities."""
        config, size = self.job.model, image.shape[-2:]
        views = list(product(config.scales, [[], [3]] if config.flip else [[]]))
        if views == [(1.0, [])]:
            return infer(model, image, config)
        total = torch.zeros((), device=image.device)
        for scale, axes in views:
            scaled = resize(image.float(), tuple(max(1, round(side * scale)) for side in size))
            total = resize(infer(model, scaled.flip(axes), config).flip(axes), size).softmax(dim=1).add_(total)
        return total.div_(len(views)).clamp_(min=1e-30).log_()

    def _scored(self, logits: Tensor, batch: Batch) -> StepResult:
        labels = batch["mask"].long()
        if self.own_loss:
            loss, terms = named_loss(self.own_loss(logits, labels.masked_fill(labels == IGNORED, _TORCH_IGNORES)))
        else:
            loss, terms = segmentation_loss(logits, labels, self.job.loss)
        return StepResult(_best_classes(logits.detach()), loss, terms)

    def tally(self, output: Tensor, batch: Batch) -> Totals:
        confusion = confusion_matrix(batch["mask"].long(), output, self._class_count)
        return {"confusion": confusion, "samples": confusion.new_full((), len(output))}

    def summarise(self, totals: Totals) -> Summary:
        summary = summarise_confusion(totals["confusion"], self.job.data.class_names)
        metrics = summary.metrics | {"total_samples": float(totals["samples"])}
        return replace(summary, metrics=metrics, confusion=totals["confusion"].tolist())

    def score_sample(self, totals: Totals) -> dict[str, float]:
        metrics = summarise_confusion(totals["confusion"], []).metrics
        return {name: metrics[name] for name in ("miou", "overall_acc") if name in metrics}

    def preview(self, output: Tensor, batch: Batch) -> Tensor:
        """The image, its labels and the prediction, side by side."""
        image = batch["image"][0].cpu()
        return torch.cat([image, *(overlay(image, mask[0], self._class_count) for mask in (batch["mask"], output))], 2)

    def draw_sample(self, sample: Batch) -> Tensor:
        return torch.cat([sample["image"], overlay(sample["image"], sample["mask"], self._class_count)], 2)

    def predict_image(self, model: nn.Module, image: Tensor) -> dict[str, Any]:
        logits = self._infer(model, image[None])
        return {"mask": _best_classes(logits)[0], "probabilities": logits[0].softmax(dim=0)}

    def draw_prediction(self, image: Tensor, result: dict[str, Any]) -> list[Image.Image]:
        mask = result["mask"]
        return [mask_picture(mask, self._class_count), to_pillow(overlay(image, mask, self._class_count))]

    def graph_outputs(self, maps: Tensor) -> dict[str, Tensor]:
        return {"mask": maps.argmax(dim=1), "probabilities": maps.softmax(dim=1)}

    def graph_metadata(self) -> dict[str, Any]:
        return {"classes": self.job.data.class_names}


def _best_classes(logits: Tensor) -> Tensor:
    return logits.max(dim=1).indices  # several times as fast as argmax on a CPU
