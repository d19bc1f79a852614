"""`predict`."""

import os
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

from raytrain_jobs.commands.guard import command, writing_into
from raytrain_jobs.commands.trained_models import WORKER_KEYS, StoredModel, inferring, open_model, require_count
from raytrain_jobs.config.own_code import import_own, references
from raytrain_jobs.console.progress import counted, progress_console, quietly
from raytrain_jobs.data.paths import Access, data_path
from raytrain_jobs.data.rasters import GEO_EXTRA, has_rasterio
from raytrain_jobs.errors import InputError
from raytrain_jobs.inference.batch_prediction import BatchPrediction, is_video
from raytrain_jobs.inference.outputs import OutputFolder, Predicted
from raytrain_jobs.inference.pipeline import Pipeline
from raytrain_jobs.inference.predictor import Entry, ImagePredictor, Predictor, PredictRequest, Wanted
from raytrain_jobs.inference.regions import read_regions
from raytrain_jobs.storage.folder import unique_stamp
from raytrain_jobs.storage.weights import weights_checksum
from raytrain_jobs.version import __version__

_USES = {
    **dict.fromkeys(("probabilities", "polygons"), "segmentation runs"),
    **dict.fromkeys(("points", "regions"), "counting runs"),
    **dict.fromkeys(("workers", "no_overlays", "fresh"), "folders of images"),
    **dict.fromkeys(("orbit", "fly_through", "seconds", "width"), "rendering runs"),
}


@dataclass(frozen=True)
class PredictResult:
    run: Path | str
    out: Path | str
    files: list[Any]
    """The masks or the tables, without overlays; paths, or URIs in a bucket."""
    unreadable: list[str] = field(default_factory=list)
    """The inputs that were left out."""


@command
def predict(
    run: str | os.PathLike[str],
    source: str | os.PathLike[str] | None = None,
    *overrides: str,
    out: str | os.PathLike[str],
    orbit: bool = False,
    fly_through: bool = False,
    seconds: float | None = None,
    width: int | None = None,
    probabilities: bool = False,
    polygons: str | None = None,
    points: bool = False,
    regions: str | os.PathLike[str] | None = None,
    no_overlays: bool = False,
    fresh: bool = False,
    workers: int = 0,
    weights: str = "best",
    refuse_code: bool = False,
) -> PredictResult:
    """Writes a run's predictions for new input. The same call continues one that was interrupted.

    Args:
        run: A run folder, a search's folder or a weights file.
        source: An image, a video or a folder of images, as a path or URI; for rendering, a JSON file of cameras.
        overrides: `key=value` changes to how inference runs.
        out: The folder or bucket to write into; for a video of a rendering run, an .mp4 file.
        orbit: For rendering, write a turntable animation.
        fly_through: For rendering, write a video along the training cameras.
        seconds: The length of that video, or of an orbit's.
        width: Of a video, in pixels; by default as it was trained, or as a camera path says.
        probabilities: For segmentation, also write each class's probabilities.
        polygons: For segmentation, also write the masks as geojson or coco, and each class's area.
        points: For counting, also write where the objects are.
        regions: For counting, a GeoJSON or LabelMe file of zones, each of which gets a count.
        no_overlays: Do not draw the predictions over the input.
        fresh: Also predict the images that `out` already holds from these weights.
        workers: Spread the images over this many Ray workers; 0 predicts in this process.
        weights: best or last.
        refuse_code: Refuse weights whose job names Python code, instead of importing it.
    """
    if source is None and not (orbit or fly_through):
        raise InputError("There is nothing to predict; give an input, or --orbit or --fly-through for a rendering run.")
    if polygons not in (None, "geojson", "coco"):
        raise InputError(f"--polygons is {polygons!r}; give geojson or coco.")
    require_count(workers)
    of_views: dict[str, Any] = {"orbit": orbit, "fly_through": fly_through, "seconds": seconds, "width": width}
    of_images: dict[str, Any] = {"probabilities": probabilities, "polygons": polygons, "points": points}
    given = of_views | of_images | {"regions": regions, "workers": workers, "no_overlays": no_overlays, "fresh": fresh}
    with progress_console() as console, writing_into(out, takes_bucket=True) as folder:
        stored = open_model(run, weights, overrides, refuse_code, ("data.also_read", *WORKER_KEYS * bool(workers)))
        predictor, shown = (stored.without_gpu() if workers else stored).predictor(), partial(counted, console=console)
        path = None if source is None else data_path(source, _access(predictor))
        if path and not path.exists():
            raise InputError(f"{path} does not exist; check the path of the input.")
        _check_options(predictor, path, [option for option, value in given.items() if value])
        if not (isinstance(predictor, ImagePredictor) and path):
            if "://" in str(out):
                raise InputError(f"--out is {out}; for a {predictor.job.task} run, give a local path.")
            with inferring(predictor.task), quietly():
                files = predictor.predict_files(PredictRequest(path, folder, shown, **of_views))
            return PredictResult(stored.run.location, folder, files)

        wanted = Wanted(not no_overlays, regions=read_regions(data_path(regions)) if regions else None, **of_images)
        places = str(source if "://" in str(source) else path), str(out) if "://" in str(out) else None
        on_workers = partial(_on_workers, stored, workers, *places, wanted) if workers else None
        target = OutputFolder(out)
        with inferring(predictor.task), quietly():
            results = BatchPrediction(predictor, path, target, wanted, _fingerprint(stored)).run(
                fresh, on_workers, shown
            )
        return PredictResult(stored.run.location, target.location(), *results)


def _check_options(predictor: Predictor, source: Path | None, given: list[str]) -> None:
    for option in given:
        flag = f"--{option.replace('_', '-')}"
        if option not in predictor.options:
            raise InputError(f"{flag} is for {_USES[option]}, and this is a {predictor.job.task} run; leave it out.")
        if option in ("workers", "probabilities", "polygons") and source and is_video(source):
            raise InputError(f"{flag} is for images, and {source} is a video; leave it out, or give its frames.")
        if option in ("polygons", "regions") and not has_rasterio():
            raise InputError(f"{flag} needs rasterio; {GEO_EXTRA}.")


def _fingerprint(stored: StoredModel) -> str:
    """Of all that an image's outputs depend on, beside the image and the options."""
    job = stored.task.job.model_dump(exclude={"name": True, "run": True, "tune": True, "data": {"root", "also_read"}})
    sources: list[object] = []
    for key, name in references(job).items():
        if key in ("task", "model.factory"):
            import_own(key, name, stored.task.job.run.code)
            file = getattr(sys.modules.get(name.partition(":")[0]), "__file__", None)
            sources.append(Path(file).read_bytes() if file else unique_stamp())  # a notebook's code may have changed
    return repr((__version__, has_rasterio(), weights_checksum(stored.weights.tensors), job, sources))


def _access(predictor: Predictor) -> Access:
    return Access(also_read=predictor.job.data.also_read, cache_mb=predictor.job.run.disk_cache_mb)


def _on_workers(
    stored: StoredModel, workers: int, source: str, bucket: str | None, wanted: Wanted, chunks: list[list[Entry]]
) -> Iterator[Predicted]:
    """They write into a bucket themselves. A disk may be this machine's alone, so its files come back."""

    def start(predictor: Predictor) -> Callable[[list[Entry]], list[Predicted]]:
        out = OutputFolder(bucket) if bucket else None
        pipeline = Pipeline(cast(ImagePredictor, predictor), data_path(source, _access(predictor)), wanted, out)
        return lambda chunk: list(pipeline.predict_images([chunk]))

    with closing(cast(Generator[list[Predicted]], stored.map_on_workers(workers, start, chunks))) as results:
        for of_chunk in results:
            yield from of_chunk
