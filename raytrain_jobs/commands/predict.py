import csv
import io
import logging
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.places import writing_into
from raytrain_jobs.commands.trained import Trained, inferring, read_trained, restore_model
from raytrain_jobs.config.text import read_text
from raytrain_jobs.console.messages import progress_console, quietly
from raytrain_jobs.console.progress import counted
from raytrain_jobs.errors import InputError
from raytrain_jobs.storage.data_paths import data_path
from raytrain_jobs.storage.folder import write_whole
from raytrain_jobs.storage.tables import csv_bytes
from raytrain_jobs.tasks import build_task
from raytrain_jobs.vision.camera_task import CameraTask
from raytrain_jobs.vision.outputs import sign_table
from raytrain_jobs.vision.prediction import (
    FilePredictor,
    Predicted,
    images_to_predict,
    refuse_other_files,
    remove_probabilities,
)
from raytrain_jobs.vision.task import ImageTask

log = logging.getLogger(__name__)
_TABLE_SECONDS = 30


@dataclass(frozen=True)
class PredictResult:
    run: Path | str
    out: Path
    files: list[Path]
    """The predictions, without their overlays."""
    unreadable: list[str] = field(default_factory=list)
    """The inputs that were left out."""


@command
def predict(
    run: str | os.PathLike[str],
    source: str | os.PathLike[str] | None = None,
    *overrides: str,
    out: str | os.PathLike[str],
    orbit: bool = False,
    probabilities: bool = False,
    workers: int = 0,
    weights: str = "best",
    refuse_code: bool = False,
) -> PredictResult:
    """Writes a run's predictions for new input.

    Args:
        run: A run folder, a search's folder or a weights file.
        source: An image or a folder of images, as a path or URI; for rendering, a transforms JSON.
        overrides: `key=value` changes to how inference runs.
        out: The folder to write into.
        orbit: For rendering, write a turntable animation.
        probabilities: For segmentation, also write each class's probabilities.
        workers: Spread the images over this many Ray workers; 0 predicts in this process.
        weights: best or last.
        refuse_code: Refuse weights whose job names Python code, instead of importing it.
    """
    if source is None and not orbit:
        raise InputError("There is nothing to predict; give an input, or --orbit for a rendering run.")
    if workers < 0:
        raise InputError(f"--workers is {workers}; give 0 or more.")
    with progress_console() as console, writing_into(out) as folder:
        trained = read_trained(
            run, weights, overrides, refuse_code, ("data.also_read", *["run.address"] * bool(workers))
        )
        task, name = trained.task, trained.task.job.task
        path = None if source is None else data_path(source, also_read=task.job.data.also_read)
        if path and not path.exists():
            raise InputError(f"{path} does not exist; check the path of the input.")
        if probabilities and name != "segmentation":
            raise InputError(f"--probabilities is for segmentation runs, and this is {name}; leave it out.")
        if isinstance(task, CameraTask):
            if workers:
                raise InputError("--workers is for folders of images, and this is a rendering run; leave it out.")
            with inferring(task):
                model = trained.model()
                written = chain(
                    task.predict(model, path, folder) if path else (), task.orbit(model, folder) if orbit else ()
                )
                return PredictResult(
                    trained.run.location, folder, list(dict.fromkeys(counted(written, "Rendering", console)))
                )
        if orbit or path is None:
            raise InputError(f"--orbit is for rendering runs, and this is {name}; give an input instead.")
        if not isinstance(task, ImageTask):
            raise InputError(f"The task {name} cannot predict; derive it from ImageTask.")
        images = images_to_predict(path, folder)
        refuse_other_files(task, images, folder, probabilities)
        location = str(source if "://" in str(source) else path)
        with inferring(task), quietly():
            results = _predictions(trained, location, list(images.items()), probabilities, workers)
            return _write(trained, task.table_file, counted(results, "Predicting", console, len(images)), folder)


def _predictions(
    trained: Trained, location: str, images: list[tuple[str, str]], probabilities: bool, workers: int
) -> Iterable[Predicted]:
    job = trained.task.job
    if not workers:
        return map(FilePredictor(trained.task, trained.model(), location, probabilities), images)  # type: ignore[arg-type]
    from raytrain_jobs.runtime.ray_data import map_on_cluster

    job.run.workers = min(workers, len(images))
    return map_on_cluster(
        job, partial(_start_worker, job.model_dump(), trained.weights.tensors, location, probabilities), images
    )


def _start_worker(job: dict[str, Any], tensors: dict[str, Tensor], location: str, probabilities: bool) -> FilePredictor:
    task: Any = build_task(job)
    return FilePredictor(task, restore_model(task, tensors), location, probabilities)


def _write(trained: Trained, table_file: str, results: Iterable[Predicted], out: Path) -> PredictResult:
    files, rows, errors, tabled_at = [], [], {}, time.monotonic()
    try:
        for result in results:
            if result.error:
                log.warning("%s", result.error)
                errors[result.image] = result.error
                continue
            rows += [{"image": result.image, **result.row}] if result.row else []
            remove_probabilities(out, result)
            for name, content in result.files.items():
                write_whole(out / name, content)
            if rows and time.monotonic() - tabled_at > _TABLE_SECONDS:  # even SIGKILL leaves most of them
                _write_table(out / table_file, rows)
                tabled_at = time.monotonic()
            files += [] if result.row else [out / name for name in result.files][:1]
    finally:  # an interruption does not lose the rows before it
        if rows:
            _write_table(out / table_file, rows)
            files.append(out / table_file)
    if not files:
        raise InputError(f"No image could be read. {next(iter(errors.values()), '')}")
    return PredictResult(trained.run.location, out, sorted(files), sorted(errors))


def _write_table(path: Path, rows: list[dict[str, Any]]) -> None:
    """The rows of earlier predictions into this folder stay, as their pictures do."""
    new, earlier = (
        list(csv.DictReader(io.StringIO(text, newline="")))
        for text in (csv_bytes(rows).decode(), read_text(path) if path.exists() else "")
    )
    by_image = {row["image"]: row for row in [*earlier, *new]}
    content = io.StringIO()
    writer = csv.DictWriter(content, list(new[0]), extrasaction="ignore")
    writer.writeheader()
    writer.writerows(by_image[image] for image in sorted(by_image))
    sign_table(path, content.getvalue().encode())
    write_whole(path, content.getvalue().encode())
