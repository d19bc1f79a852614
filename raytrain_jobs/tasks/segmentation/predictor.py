"""Segmentation's predictor: masks, overlays, probabilities, polygons and ONNX."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from raytrain_jobs.errors import InputError
from raytrain_jobs.inference.georeference import georeference_of
from raytrain_jobs.inference.onnx import write_onnx
from raytrain_jobs.inference.outputs import Predicted, Rows, signed
from raytrain_jobs.inference.predictor import Entry, Wanted
from raytrain_jobs.inference.tables import Table
from raytrain_jobs.tasks.common.band_predictor import BandPredictor
from raytrain_jobs.tasks.segmentation import polygons
from raytrain_jobs.tasks.segmentation.config import SegmentationJob
from raytrain_jobs.tasks.segmentation.masks import mask_picture, overlay_picture, palette
from raytrain_jobs.tasks.segmentation.model import best_classes
from raytrain_jobs.tasks.segmentation.strips import logit_strips

_AREAS, _COCO, _GEOJSON = "areas.csv", "coco.json", "polygons/{}.geojson"


class SegmentationPredictor(BandPredictor[SegmentationJob]):
    """A result has a `mask`, [H, W], and `probabilities`, [classes, H, W]."""

    options = (*BandPredictor.options, "probabilities", "polygons")
    export_formats = ("onnx",)
    picture_files = ("{}.png", "overlays/{}.png")

    def predict_batch(self, images: Tensor) -> list[dict[str, Any]]:
        return self._predict(images, torch.int64, torch.float32)

    def predict_wanted(self, images: Tensor, wanted: Wanted) -> list[dict[str, Any]]:
        mask_type = torch.uint8 if len(self.job.data.class_names) < 256 else torch.uint16  # with a value for no data
        return self._predict(images, mask_type, torch.float16 if wanted.probabilities else None)

    def _predict(self, images: Tensor, mask_type: torch.dtype, share_type: torch.dtype | None) -> list[dict[str, Any]]:
        count, size = len(images), images.shape[-2:]
        maps = {"mask": torch.empty(count, *size, dtype=mask_type)}
        if share_type:
            maps["probabilities"] = torch.empty(count, len(self.job.data.class_names), *size, dtype=share_type)
        for top, logits in logit_strips(self.model, images, self.job.model):
            rows = slice(top, top + logits.shape[-2])
            maps["mask"][:, rows] = best_classes(logits)
            if share_type:
                maps["probabilities"][:, :, rows] = logits.softmax(dim=1)
        return [{name: of_batch[number] for name, of_batch in maps.items()} for number in range(count)]

    def draw_overlay(self, image: Tensor, result: dict[str, Any]) -> Image.Image:
        return overlay_picture(image, result["mask"], len(self.job.data.class_names))

    def tables(self, wanted: Wanted, is_video: bool) -> list[Table]:
        areas = Table(_AREAS, bool(wanted.polygons) or is_video, "--polygons")
        return [areas, polygons.CocoTable(_COCO, wanted.polygons == "coco", "--polygons coco")]

    def rows(self, result: dict[str, Any], size: tuple[int, ...], wanted: Wanted) -> Rows:
        return {_AREAS: polygons.area_rows(result["mask"].numpy(), self.job.data.class_names)}

    def file_names(self, name: str, wanted: Wanted) -> list[str]:
        return super().file_names(name, wanted) + [_GEOJSON.format(name)] * (wanted.polygons == "geojson")

    def outputs(self, entry: Entry, path: Path, image: Tensor, result: dict[str, Any], wanted: Wanted) -> Predicted:
        names, mask, rows = self.job.data.class_names, result["mask"].numpy(), Rows()
        mask_file, overlay_file, geojson_file = (one.format(entry.name) for one in (*self.picture_files, _GEOJSON))
        files: dict[str, Any] = {mask_file: signed(mask_picture(result["mask"], len(names)))}
        if wanted.probabilities:
            np.save(content := io.BytesIO(), result["probabilities"].numpy())
            files[f"probabilities/{entry.name}.npy"] = content.getvalue()
        try:
            place, notices = georeference_of(path, self.job.data)
            missing = place.missing_pixels(entry.page) if place else None
        except InputError as error:
            place, notices = None, [f"{error} Until then it has no GeoTIFF mask, and any polygons are in pixels."]
        if place and missing is not None:
            nodata = np.iinfo(mask.dtype).max
            mask = np.where(missing, mask.dtype.type(nodata), mask)
            if entry.geotiff:
                files[entry.geotiff] = place.geotiff(mask, nodata, palette(len(names)).tolist(), names)
            else:
                notices.append(f"{entry.name}.tif and .mask.tif are taken, so it has no GeoTIFF; choose another --out.")
        if wanted.polygons:
            patches, rows[_AREAS] = polygons.find_patches(mask, len(names)), polygons.area_rows(mask, names, place)
            if wanted.polygons == "coco":
                rows[_COCO] = polygons.coco_rows(patches, names, mask.shape)
            else:
                files[geojson_file] = polygons.geojson_bytes(patches, names, place)
        if wanted.overlays:  # last, so that its bytes are not held while the rest is made
            files[overlay_file] = self.encode_overlay(image, result)
        outdated = [overlay_file, geojson_file, entry.geotiff or f"{entry.name}.tif"]
        return Predicted(entry.name, entry.image, files, rows, outdated, notices=notices)

    def export(self, format: str, out: Path) -> Iterator[Path]:
        def outputs(logits: Tensor) -> dict[str, Tensor]:
            return {"mask": logits.argmax(dim=1), "probabilities": logits.softmax(dim=1)}

        yield write_onnx(self.model, self.job, outputs, {"classes": self.job.data.class_names}, out)
