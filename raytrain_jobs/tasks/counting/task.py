"""Binds counting's parts to the loop's contract."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms.v2.functional import pil_to_tensor

from raytrain_jobs.engine.task import Batch, Headline, Samples, StepResult, Summary, Task, Totals
from raytrain_jobs.errors import InputError
from raytrain_jobs.runs.tables import csv_bytes
from raytrain_jobs.tasks.counting.augment import augment
from raytrain_jobs.tasks.counting.blocks import block_counts, resolve_bins
from raytrain_jobs.tasks.counting.config import CountingJob
from raytrain_jobs.tasks.counting.data import block_histogram, check_points, load_record
from raytrain_jobs.tasks.counting.heads import Head, build_head
from raytrain_jobs.tasks.counting.layouts import Record, Splits, read_layout
from raytrain_jobs.tasks.counting.metrics import summarise_errors, tally_errors
from raytrain_jobs.tasks.counting.model import Counter
from raytrain_jobs.tasks.counting.pictures import density_overlay
from raytrain_jobs.vision.images import images_to_predict, read_image, refuse_to_overwrite, write_prediction
from raytrain_jobs.vision.norm import prepare_for_training
from raytrain_jobs.vision.splits import pick_split, warn_of_shared_images
from raytrain_jobs.vision.tiles import infer


class CountingTask(Task[CountingJob]):
    job_type = CountingJob
    headline = Headline("mae", higher_is_better=False)

    @cached_property
    def _splits(self) -> Splits:
        return read_layout(Path(self.job.data.root), self.job.data.format)

    @cached_property
    def _head(self) -> Head:
        return build_head(self.job.model, self.job.loss)

    def _records(self, split: str) -> list[Record]:
        return pick_split(self._splits, split, self.job.data)

    def resolve(self) -> None:
        train = self._records("train")
        warn_of_shared_images(train, self._records("val"))
        check_points(train + self._records("val"))
        heads = sum(len(record.points) for record in train)
        if not heads:
            raise InputError(f"The training images in {self.job.data.root} have no labelled point; check the labels.")
        if self.job.data.baseline_count == "auto":
            self.job.data.baseline_count = round(heads / len(train), 5)
        resolve_bins(self.job.model, block_histogram(train, self.job.model.reduction))

    def training_samples(self) -> Samples:
        records, config = self._records("train"), self.job.data.augment
        return Samples([record.name for record in records], lambda index: augment(load_record(records[index]), config))

    def scoring_samples(self, split: str) -> Samples:
        records, guess = self._records(split), {"guess": self.job.data.baseline_count}
        return Samples([record.name for record in records], lambda index: load_record(records[index]) | guess)

    def collate(self, samples: list[Batch]) -> Batch:
        points, size = [sample.pop("points") for sample in samples], samples[0]["image"].shape[-2:]
        blocks = torch.stack([block_counts(of_image, size, self.job.model.reduction) for of_image in points])
        return super().collate(samples) | {"points": points, "blocks": blocks}

    def build_model(self, first_start: bool) -> nn.Module:
        config = self.job.model
        model = Counter(config, self._head, first_start and config.pretrained)
        if first_start:
            bias = self._head.first_bias(block_histogram(self._records("train"), config.reduction))
            model.cls.get_parameter("bias").data.copy_(bias)
        return prepare_for_training(model, model.body, config)

    def parameter_groups(self, model: Any) -> dict[str, Iterable[nn.Parameter]]:
        return {name: getattr(model, name).parameters() for name in self.job.trained_groups()}

    def step(self, model: nn.Module, batch: Batch) -> StepResult:
        return self._scored(model(batch["image"]), batch)

    def evaluate(self, model: nn.Module, batch: Batch) -> StepResult:
        return self._scored(infer(model, batch["image"], self.job.model, self.job.model.reduction), batch)

    def _scored(self, maps: Tensor, batch: Batch) -> StepResult:
        density, outputs = maps[:, :1], maps[:, 1:]
        with torch.autocast(maps.device.type, enabled=False):  # the transport's constants vanish in float16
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

    def predict(self, model: nn.Module, source: Path, out: Path) -> Iterator[Path]:
        images, device, config = images_to_predict(source, out), next(model.parameters()).device, self.job.model
        table, overlays = out / "counts.csv", {name: out / "overlays" / f"{name}.png" for name in images}
        refuse_to_overwrite(overlays.values())
        if table.exists() and not ((out / "overlays").is_dir() and table.read_bytes().startswith(b"image,count\r\n")):
            raise InputError(f"{table} exists and is not an earlier prediction; choose another --out.")
        rows = []
        try:
            for name, path in images.items():
                image = read_image(path)
                density = infer(model, image[None].to(device), config, config.reduction)[0, 0]
                count = float(density.double().sum())
                write_prediction(density_overlay(image, density, config.reduction, f"{count:.1f}"), overlays[name])
                rows.append({"image": name + path.suffix, "count": round(count, 3)})
                yield table
        finally:  # an unreadable image does not lose the counts before it
            if rows:
                table.write_bytes(csv_bytes(rows))
