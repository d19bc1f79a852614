"""Binds segmentation's parts to the loop's contract."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from raytrain_jobs.engine.task import Batch, Headline, Samples, StepResult, Summary, Task, Totals
from raytrain_jobs.errors import InputError
from raytrain_jobs.tasks.segmentation.augment import augment
from raytrain_jobs.tasks.segmentation.config import SegmentationJob
from raytrain_jobs.tasks.segmentation.data import load_record, resolve_classes
from raytrain_jobs.tasks.segmentation.layouts import Layout, Record, read_layout
from raytrain_jobs.tasks.segmentation.losses import segmentation_loss
from raytrain_jobs.tasks.segmentation.masks import overlay, write_mask
from raytrain_jobs.tasks.segmentation.metrics import confusion_matrix, summarise_confusion
from raytrain_jobs.tasks.segmentation.model import build_model, smp_options
from raytrain_jobs.vision.images import images_to_predict, read_image, refuse_to_overwrite, to_pillow, write_prediction
from raytrain_jobs.vision.splits import pick_split
from raytrain_jobs.vision.tiles import infer


class SegmentationTask(Task[SegmentationJob]):
    job_type = SegmentationJob
    headline = Headline("miou", higher_is_better=True)

    @cached_property
    def _layout(self) -> Layout:
        return read_layout(Path(self.job.data.root), self.job.data.format)

    @property
    def _class_count(self) -> int:
        return len(self.job.data.class_names)

    def _records(self, split: str) -> list[Record]:
        return pick_split(self._layout.splits, split, self.job.data)

    def resolve(self) -> None:
        if self.job.model.options:
            smp_options(self.job.model)
        resolve_classes(self.job.data, self._layout, self._records("train"), self._records("val"))
        weights = self.job.loss.class_weights
        if weights is not None and (len(weights) != self._class_count or not any(weights)):
            raise InputError(
                f"loss.class_weights is {weights}; give one for each of the {self._class_count} classes, not all 0."
            )

    def training_samples(self) -> Samples:
        whole = self.scoring_samples("train")
        return Samples(whole.names, lambda index: augment(whole.load(index), self.job.data.augment))

    def scoring_samples(self, split: str) -> Samples:
        records = self._records(split)
        return Samples([record.name for record in records], lambda index: load_record(records[index], self.job.data))

    def build_model(self, first_start: bool) -> nn.Module:
        return build_model(self.job, first_start)

    def parameter_groups(self, model: Any) -> dict[str, Iterable[nn.Parameter]]:
        return {name: getattr(model, name).parameters() for name in self.job.trained_groups()}

    def step(self, model: nn.Module, batch: Batch) -> StepResult:
        return self._scored(model(batch["image"]), batch)

    def evaluate(self, model: nn.Module, batch: Batch) -> StepResult:
        return self._scored(infer(model, batch["image"], self.job.model), batch)

    def _scored(self, logits: Tensor, batch: Batch) -> StepResult:
        loss, terms = segmentation_loss(logits, batch["mask"], self.job.loss)
        return StepResult(_best_classes(logits.detach()), loss, terms)

    def tally(self, output: Tensor, batch: Batch) -> Totals:
        confusion = confusion_matrix(batch["mask"], output, self._class_count)
        return {"confusion": confusion, "samples": confusion.new_full((), len(output))}

    def summarise(self, totals: Totals) -> Summary:
        summary = summarise_confusion(totals["confusion"], self.job.data.class_names)
        return replace(summary, metrics=summary.metrics | {"total_samples": float(totals["samples"])})

    def score_sample(self, totals: Totals) -> dict[str, float]:
        metrics = self.summarise(totals).metrics
        return {name: metrics[name] for name in ("miou", "overall_acc") if name in metrics}

    def preview(self, output: Tensor, batch: Batch) -> Tensor:
        """The image, its labels and the prediction, side by side."""
        image = batch["image"][0].cpu()
        return torch.cat([image, *(overlay(image, mask[0], self._class_count) for mask in (batch["mask"], output))], 2)

    def predict(self, model: nn.Module, source: Path, out: Path) -> Iterator[Path]:
        images, device = images_to_predict(source, out), next(model.parameters()).device
        targets = {name: (out / f"{name}.png", out / "overlays" / f"{name}.png") for name in images}
        refuse_to_overwrite(path for pair in targets.values() for path in pair)
        for name, (mask_path, overlay_path) in targets.items():
            image = read_image(images[name])
            mask = _best_classes(infer(model, image[None].to(device), self.job.model))[0]
            write_mask(mask, self._class_count, mask_path)
            write_prediction(to_pillow(overlay(image, mask, self._class_count)), overlay_path)
            yield mask_path


def _best_classes(logits: Tensor) -> Tensor:
    return logits.max(dim=1).indices  # several times as fast as argmax on a CPU
