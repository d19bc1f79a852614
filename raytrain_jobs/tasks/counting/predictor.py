"""Counting's predictor: counts, points, counts by zone, density overlays and ONNX."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from raytrain_jobs.inference.georeference import Georeference, georeference_of
from raytrain_jobs.inference.onnx import write_onnx
from raytrain_jobs.inference.outputs import Predicted, Rows
from raytrain_jobs.inference.predictor import Entry, Wanted
from raytrain_jobs.inference.tables import Table
from raytrain_jobs.inference.tiling import infer
from raytrain_jobs.tasks.common.band_predictor import BandPredictor
from raytrain_jobs.tasks.counting.config import CountingJob
from raytrain_jobs.tasks.counting.localisation import find_points
from raytrain_jobs.tasks.counting.pictures import density_overlay

_POINTS, _REGIONS = "points.csv", "regions.csv"


class CountingPredictor(BandPredictor[CountingJob]):
    """A result has a `count`, a `density` by block, [h, w], and `points`, [N, 2].

    By category, `density` is [categories, h, w], and it also has their `counts`, and the points' `categories`, [N].
    """

    options = (*BandPredictor.options, "points", "regions")
    export_formats = ("onnx",)
    table_file = "counts.csv"
    picture_files = ("overlays/{}.png",)

    def predict_batch(self, images: Tensor) -> list[dict[str, Any]]:
        return self.predict_wanted(images, Wanted(points=True))

    def predict_wanted(self, images: Tensor, wanted: Wanted) -> list[dict[str, Any]]:
        maps = infer(self.model, images, self.job.model, self.job.model.reduction)[:, : self.job.data.density_maps]
        return [self._result(density, images.shape[-2:], wanted.points) for density in maps.cpu()]

    def _result(self, density: Tensor, size: tuple[int, ...], with_points: bool) -> dict[str, Any]:
        counts, by_category = self._counts(density.double()), self.job.data.by_category
        result = {"count": round(float(counts.sum()), 3), "density": density if by_category else density[0]}
        result |= {"counts": counts} if by_category else {}
        if with_points:
            points = [find_points(one, self.job.model.reduction, size) for one in density]
            result["points"] = torch.cat(points)
            if by_category:
                result["categories"] = torch.repeat_interleave(torch.tensor([len(of) for of in points]))
        return result

    def _counts(self, density: Tensor) -> Tensor:
        sums = density.sum(dim=(-2, -1))
        return sums.round() if self.job.model.whole_counts else sums

    def tables(self, wanted: Wanted, is_video: bool) -> list[Table]:
        columns = ("x", "y", "category") if self.job.data.by_category else ("x", "y")
        points = Table(_POINTS, wanted.points, "--points", columns)
        return [Table(self.table_file), points, Table(_REGIONS, bool(wanted.regions), "--regions")]

    def rows(
        self, result: dict[str, Any], size: tuple[int, ...], wanted: Wanted, place: Georeference | None = None
    ) -> Rows:
        names = self.job.data.category_names
        rows = {self.table_file: [{"count": result["count"]} | self._by_category(result.get("counts", ()))]}
        if wanted.points:
            points = [{"x": round(x, 2), "y": round(y, 2)} for x, y in result["points"].tolist()]
            for row, number in zip(points, result["categories"].tolist() if names else (), strict=False):
                row["category"] = names[number]
            rows[_POINTS] = points
        if wanted.regions:
            maps = (result["density"] if names else result["density"][None]).double().numpy()
            rows[_REGIONS] = [
                {"region": zone, "pixels": pixels, "count": round(float(sums.sum()), 3)} | self._by_category(sums)
                for zone, pixels, sums in wanted.regions.sums(maps, self.job.model.reduction, size, place)
            ]
        return rows

    def _by_category(self, counts: Iterable[Any]) -> dict[str, float]:
        named = zip(self.job.data.category_names, counts, strict=False)
        return {f"count_{name}": round(float(count), 3) for name, count in named}

    def outputs(self, entry: Entry, path: Path, image: Tensor, result: dict[str, Any], wanted: Wanted) -> Predicted:
        place, notices = georeference_of(path, self.job.data) if wanted.regions else (None, [])
        rows, overlay_file = (
            self.rows(result, image.shape[-2:], wanted, place),
            self.picture_files[0].format(entry.name),
        )
        files = {overlay_file: self.encode_overlay(image, result)} if wanted.overlays else {}
        return Predicted(entry.name, entry.image, files, rows, [overlay_file], notices=notices + self.notices(rows))

    def notices(self, rows: Rows) -> list[str]:
        if _REGIONS not in rows or any(row["pixels"] for row in rows[_REGIONS]):
            return []
        return ["Some images touch no zone. Zones are in longitude and latitude on a GeoTIFF, and else in pixels."]

    def draw_overlay(self, image: Tensor, result: dict[str, Any]) -> Image.Image:
        names, density = self.job.data.category_names, result["density"]
        points = [result["points"]] if "points" in result else []
        if names and points:
            points = [result["points"][result["categories"] == number] for number in range(len(names))]
        maps = density if names else density[None]
        return density_overlay(image, maps, self.job.model.reduction, points, names or [""])

    def export(self, format: str, out: Path) -> Iterator[Path]:
        names = self.job.data.category_names

        def outputs(maps: Tensor) -> dict[str, Tensor]:
            if not names:
                return {"count": self._counts(maps[:, 0]), "density": maps[:, 0]}
            counts = self._counts(maps[:, : len(names)])
            return {"count": counts.sum(dim=1), "density": maps[:, : len(names)], "counts": counts}

        metadata = self.job.model.model_dump(include={"reduction", "bins", "anchors"})
        yield write_onnx(self.model, self.job, outputs, metadata | ({"categories": names} if names else {}), out)
