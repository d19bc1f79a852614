"""Segmentation's predictor: masks, overlays, probabilities and ONNX."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from raytrain_jobs.data.images import to_pillow
from raytrain_jobs.inference.onnx import write_onnx
from raytrain_jobs.tasks.common.band_predictor import BandPredictor
from raytrain_jobs.tasks.segmentation.config import SegmentationJob
from raytrain_jobs.tasks.segmentation.masks import mask_picture, overlay
from raytrain_jobs.tasks.segmentation.model import best_classes, infer_logits


class SegmentationPredictor(BandPredictor[SegmentationJob]):
    """A result has a `mask`, [H, W], and `probabilities`, [classes, H, W]."""

    options = ("probabilities", "workers")
    export_formats = ("onnx",)
    picture_files = ("{}.png", "overlays/{}.png")

    def predict_batch(self, images: Tensor) -> list[dict[str, Any]]:
        logits = infer_logits(self.model, images, self.job.model)
        pairs = zip(best_classes(logits), logits.softmax(dim=1), strict=True)
        return [{"mask": mask, "probabilities": probabilities} for mask, probabilities in pairs]

    def draw(self, image: Tensor, result: dict[str, Any]) -> list[Image.Image]:
        mask, count = result["mask"], len(self.job.data.class_names)
        return [mask_picture(mask, count), to_pillow(overlay(image, mask, count))]

    def export(self, format: str, out: Path) -> Iterator[Path]:
        def outputs(logits: Tensor) -> dict[str, Tensor]:
            return {"mask": logits.argmax(dim=1), "probabilities": logits.softmax(dim=1)}

        yield write_onnx(self.model, self.job, outputs, {"classes": self.job.data.class_names}, out)
