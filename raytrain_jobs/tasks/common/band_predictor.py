"""A predictor that reads its input as the training images were read."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image
from torch import Tensor

from raytrain_jobs.data.bands import as_input, read_input
from raytrain_jobs.data.images import bands_of, read_header
from raytrain_jobs.data.tiff import is_tiff, tiff_info
from raytrain_jobs.errors import InputError
from raytrain_jobs.inference.outputs import signed
from raytrain_jobs.inference.predictor import ImagePredictor
from raytrain_jobs.tasks.common.labelled_images import ImageJobT

log = logging.getLogger(__name__)


class BandPredictor(ImagePredictor[ImageJobT]):
    is_thread_safe = True

    def as_image(self, source: object) -> Tensor:
        config = self.job.data
        if config.takes_photographs or not isinstance(source, np.ndarray | Image.Image):
            return super().as_image(source)
        if isinstance(source, Image.Image):
            kept = None if isinstance(config.channels, list) or source.mode not in ("LA", "RGBA") else -1
            return as_input(bands_of(source)[:kept], None, config, "The image")
        if source.ndim not in (2, 3) or source.dtype.kind not in "uif":
            raise InputError("An array must be [H, W] or [H, W, bands], with the numbers that the training files hold.")
        return as_input(np.moveaxis(np.atleast_3d(source), -1, 0), None, config, "The array, read as [H, W, bands],")

    def read(self, path: Path, page: int | None) -> Tensor:
        image = read_input(path, page, self.job.data)
        if image.is_floating_point() and ((image < -128) | (image > 383)).float().mean() > 0.9:
            log.warning("Nearly all values of %s lie far from those of the training images (data.scaling).", path)
        return image

    def encode_overlay(self, image: Tensor, result: dict[str, Any]) -> bytes:
        # The default level takes several times as long, for a file that is a tenth smaller.
        return signed(cast(Image.Image, self.draw_overlay(image, result)), compress_level=1)

    def slices(self, path: Path) -> list[int | None]:
        config = self.job.data
        with suppress(InputError):  # reading it says what is wrong
            if config.reading > 1 and config.pages in ("auto", "slices") and is_tiff(path):
                header, takes_one = read_header(path), config.channels == "auto" and len(config.scaling or [0]) == 1
                as_bands = config.pages == "slices" and takes_one and not tiff_info(path).is_picture
                count = header.pages if header.pages > 1 or not as_bands else header.bands
                return [None] if count == 1 else [*range(count)]
        return [None]
