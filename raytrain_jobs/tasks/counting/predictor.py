"""Counting's predictor: counts, density overlays and ONNX."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from raytrain_jobs.data.bands import as_picture
from raytrain_jobs.inference.onnx import write_onnx
from raytrain_jobs.inference.tiling import infer
from raytrain_jobs.tasks.common.band_predictor import BandPredictor
from raytrain_jobs.tasks.counting.config import CountingJob
from raytrain_jobs.tasks.counting.points import density_overlay


class CountingPredictor(BandPredictor[CountingJob]):
    """A result has a `count`, and a `density` by block, [h, w]."""

    export_formats = ("onnx",)
    table_file = "counts.csv"
    picture_files = ("overlays/{}.png",)

    def predict_batch(self, images: Tensor) -> list[dict[str, Any]]:
        densities = infer(self.model, images, self.job.model, self.job.model.reduction)[:, 0]
        return [{"count": round(float(density.double().sum()), 3), "density": density} for density in densities]

    def draw(self, image: Tensor, result: dict[str, Any]) -> list[Image.Image]:
        return [
            density_overlay(as_picture(image), result["density"], self.job.model.reduction, f"{result['count']:.1f}")
        ]

    def export(self, format: str, out: Path) -> Iterator[Path]:
        def outputs(maps: Tensor) -> dict[str, Tensor]:
            return {"count": maps[:, 0].sum(dim=(1, 2)), "density": maps[:, 0]}

        metadata = self.job.model.model_dump(include={"reduction", "bins", "anchors"})
        yield write_onnx(self.model, self.job, outputs, metadata, out)
