"""Counting's predictor: counts, points, density overlays and ONNX."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from raytrain_jobs.inference.onnx import write_onnx
from raytrain_jobs.inference.tiling import infer
from raytrain_jobs.tasks.common.band_predictor import BandPredictor
from raytrain_jobs.tasks.counting.config import CountingJob
from raytrain_jobs.tasks.counting.localisation import find_points
from raytrain_jobs.tasks.counting.pictures import density_overlay


class CountingPredictor(BandPredictor[CountingJob]):
    """A result has a `count`, a `density` by block, [h, w], and `points`, [N, 2].

    By category, `density` is [categories, h, w], and it also has their `counts`, and the points' `categories`, [N].
    """

    options = (*BandPredictor.options, "points")
    export_formats = ("onnx",)
    table_file = "counts.csv"
    picture_files = ("overlays/{}.png",)

    def predict_batch(self, images: Tensor) -> list[dict[str, Any]]:
        maps = infer(self.model, images, self.job.model, self.job.model.reduction)[:, : self.job.data.density_maps]
        return [self._result(density, images.shape[-2:]) for density in maps]

    def _result(self, density: Tensor, size: tuple[int, ...]) -> dict[str, Any]:
        points = [find_points(one, self.job.model.reduction, size) for one in density.cpu()]
        counts = self._counts(density.double())
        result = {"count": round(float(counts.sum()), 3), "density": density[0], "points": torch.cat(points)}
        if not self.job.data.by_category:
            return result
        categories = torch.repeat_interleave(torch.tensor([len(of) for of in points]))
        return result | {"density": density, "counts": counts, "categories": categories}

    def _counts(self, density: Tensor) -> Tensor:
        sums = density.sum(dim=(-2, -1))
        return sums.round() if self.job.model.whole_counts else sums

    def table_row(self, result: dict[str, Any]) -> dict[str, Any]:
        counts = zip(self.job.data.category_names, result.get("counts", ()), strict=True)
        return super().table_row(result) | {f"count_{name}": round(float(count), 3) for name, count in counts}

    def point_rows(self, result: dict[str, Any]) -> list[dict[str, Any]]:
        rows = super().point_rows(result)
        if not (names := self.job.data.category_names):
            return rows
        return [row | {"category": names[n]} for row, n in zip(rows, result["categories"].tolist(), strict=True)]

    @property
    def point_columns(self) -> tuple[str, ...]:
        return ("x", "y", "category") if self.job.data.by_category else ("x", "y")

    def draw(self, image: Tensor, result: dict[str, Any]) -> list[Image.Image]:
        names, density = self.job.data.category_names, result["density"]
        points = [result["points"]] if "points" in result else []
        if names and points:
            points = [result["points"][result["categories"] == number] for number in range(len(names))]
        maps = density if names else density[None]
        return [density_overlay(image, maps, self.job.model.reduction, points, names or [""])]

    def export(self, format: str, out: Path) -> Iterator[Path]:
        names = self.job.data.category_names

        def outputs(maps: Tensor) -> dict[str, Tensor]:
            if not names:
                return {"count": self._counts(maps[:, 0]), "density": maps[:, 0]}
            counts = self._counts(maps[:, : len(names)])
            return {"count": counts.sum(dim=1), "density": maps[:, : len(names)], "counts": counts}

        metadata = self.job.model.model_dump(include={"reduction", "bins", "anchors"})
        yield write_onnx(self.model, self.job, outputs, metadata | ({"categories": names} if names else {}), out)
