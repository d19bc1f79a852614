"""From image files to the content of output files, in this process or in a Ray worker."""

import io
import logging
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.data_paths import data_path
from raytrain_jobs.vision.images import find_images, read_image, stem_below
from raytrain_jobs.vision.outputs import is_prediction, refuse_to_overwrite, signed
from raytrain_jobs.vision.task import ImageTask

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Predicted:
    name: str
    image: str
    files: dict[str, bytes] = field(default_factory=dict)
    row: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def images_to_predict(source: Path, out: Path) -> dict[str, str]:
    """Paths below `source`, by the name of their output. Sub-folders stay apart, and earlier output is left out."""
    if source.is_file():
        return {source.stem: source.name}
    out = out.resolve()
    paths = [path for path in find_images(source) if not (path.resolve().is_relative_to(out) and is_prediction(path))]
    if not paths:
        raise InputError(f"{source} holds no images; give an image, or a folder of PNG or JPEG files.")
    uses = Counter(stem_below(path, source).casefold() for path in paths)
    below = {path.relative_to(source).as_posix(): stem_below(path, source) for path in paths}
    return {name if uses[stem.casefold()] > 1 else stem: name for name, stem in below.items()}


def refuse_other_files(task: ImageTask, images: dict[str, str], out: Path, with_probabilities: bool) -> None:
    targets = Counter(pattern.format(name) for name in images for pattern in task.picture_files)
    for name in (name for name, count in targets.items() if count > 1):
        raise InputError(f"Two predictions would both be {name}; rename the input's folder of that name.")
    refuse_to_overwrite(out / name for name in (*targets, task.table_file))
    for name in images if with_probabilities else ():
        if (path := out / f"probabilities/{name}.npy").exists() and not (out / f"{name}.png").exists():
            raise InputError(f"{path} exists and is not an earlier prediction; choose another --out.")


def remove_probabilities(out: Path, new: Predicted) -> None:
    """Those of an earlier prediction, which would pass for the new mask's."""
    mask, name = f"{new.name}.png", f"probabilities/{new.name}.npy"
    if mask not in new.files or not (out / name).exists():
        return
    is_ours = False
    with suppress(OSError, ValueError, EOFError), Image.open(out / mask) as earlier:
        stored = np.load(out / name, mmap_mode="r")
        is_ours = stored.dtype == np.float16 and stored.shape[1:] == earlier.size[::-1]
    if is_ours:
        (out / name).unlink()
    if name not in new.files:
        what = "are removed with the masks that they belong to" if is_ours else "are not of these masks, and stay"
        log.warning("Earlier files in %s %s; --probabilities writes new ones.", out / "probabilities", what)


class FilePredictor:
    def __init__(self, task: ImageTask, model: nn.Module, location: str, with_probabilities: bool) -> None:
        self._task, self._model, self._with_probabilities = task, model, with_probabilities
        self._source = data_path(location)

    @torch.no_grad()
    def __call__(self, entry: tuple[str, str]) -> Predicted:
        name, file = entry
        try:
            image = read_image(self._source if self._source.is_file() else self._source / file)
        except InputError as error:
            return Predicted(name, file, error=str(error))
        result = self._task.predict_image(self._model, image.to(next(self._model.parameters()).device))
        pictures = zip(self._task.picture_files, self._task.draw_prediction(image, result), strict=True)
        files = {pattern.format(name): signed(picture) for pattern, picture in pictures}
        if self._with_probabilities:
            np.save(content := io.BytesIO(), result["probabilities"].half().cpu().numpy())
            files[f"probabilities/{name}.npy"] = content.getvalue()
        return Predicted(
            name, file, files, {key: value for key, value in result.items() if isinstance(value, int | float | str)}
        )
