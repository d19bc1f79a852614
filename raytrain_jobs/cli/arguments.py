"""Each command's arguments and help. They are passed on to the function of the same name in `raytrain_jobs`."""

from typing import Annotated

from cyclopts import App, Parameter

from raytrain_jobs.version import __version__

app = App(name="raytrain-jobs", help="Vision training jobs on Ray Train, from one job file.", version=__version__)
app.default_parameter = Parameter(negative=())

Job = Annotated[str, Parameter(help="The job file.")]
Run = Annotated[str, Parameter(help="A run folder, a search's folder or a weights file.")]
Fresh = Annotated[bool, Parameter(help="Set an existing run or search of this name aside, and start again.")]
TakeOver = Annotated[bool, Parameter(help="On object storage, take it from a driver that is still alive.")]
Which = Annotated[str, Parameter(help="best or last.")]
Refuse = Annotated[bool, Parameter(help="Refuse weights whose job names Python code, instead of importing it.")]
Submitted = Annotated[str, Parameter(help="The name of a submitted run, or the id that submit gave.")]
Address = Annotated[
    str | None, Parameter(help="The head's dashboard, such as http://head:8265; by default RAY_ADDRESS.")
]
Json = Annotated[bool, Parameter(help="Print the result as one JSON object.")]


def demo(task: str = "segmentation", /, *, out: str = "raytrain-demo", json: Json = False) -> None:
    """Generate a small data set and train it on two Ray workers. Nothing is downloaded.

    Args:
        task: The task to show.
        out: The folder for the data, the job file and the run.
    """


def init(task: str, data: str, /, *overrides: str, out: str = "job.yaml", json: Json = False) -> None:
    """Recognise a data set, and write a job file that trains it.

    Args:
        task: segmentation, counting or rendering.
        data: The data set's folder or URI; for rendering also a video, or a folder of photographs without poses.
        overrides: Settings for the job, as key=value: data.group_by=prefix.
        out: The job file to write.
    """


def check(job: Job, /, *overrides: str, out: str | None = None, json: Json = False) -> None:
    """List every fault in a job's data, summarise its labels, and draw a sheet of samples.

    Args:
        overrides: Changes to the job, as key=value.
        out: Where the sheet goes; by default NAME-samples.png in run.storage.
    """


def doctor(
    job: str | None = None,
    /,
    *overrides: str,
    address: str | None = None,
    runtime_env: str | None = None,
    json: Json = False,
) -> None:
    """Check this machine or a cluster's nodes: versions, GPUs, limits, storage and an all-reduce.

    Args:
        job: A job file, to also take a few steps and find the largest micro-batch that fits.
        overrides: Changes to the job, as key=value. Without a job, keys under run: run.address=auto.
        address: A head's dashboard, as for submit, to check that cluster from outside it.
        runtime_env: With --address, a YAML file of additions to Ray's runtime environment.
    """


def train(job: Job, /, *overrides: str, fresh: Fresh = False, take_over: TakeOver = False, json: Json = False) -> None:
    """Train a job, or continue its run.

    Args:
        overrides: Changes to the job, as key=value: train.epochs=10 run.workers=2.
    """


def cross_validate(
    job: Job, /, *overrides: str, fresh: Fresh = False, take_over: TakeOver = False, json: Json = False
) -> None:
    """Train a job on each of k folds, or continue those runs, and report the mean and spread of their scores.

    Args:
        overrides: Changes to the job, as key=value: data.folds=3.
    """


def drill(job: Job, /, *overrides: str, json: Json = False) -> None:
    """Kill and resize a short exact run of a job, and compare it with an unbroken one.

    Args:
        overrides: Changes to the job, as key=value; train.steps=200 makes a longer drill.
    """


def eval(
    run: str,
    /,
    *overrides: str,
    split: str = "val",
    workers: int = 0,
    weights: Which = "best",
    refuse_code: Refuse = False,
    json: Json = False,
) -> None:
    """Score a run's weights, and write a score for each sample.

    Args:
        run: A run folder, or a search's for its best trial.
        overrides: Where the data is and how inference runs, as key=value: data.root=other.
        split: train, val, test or all.
        workers: Spread the samples over this many Ray workers; 0 scores in this process.
    """


def predict(
    run: Run,
    input: str | None = None,
    /,
    *overrides: str,
    out: str,
    orbit: bool = False,
    fly_through: bool = False,
    seconds: float | None = None,
    width: int | None = None,
    probabilities: bool = False,
    polygons: str | None = None,
    points: bool = False,
    regions: str | None = None,
    no_overlays: bool = False,
    fresh: bool = False,
    workers: int = 0,
    weights: Which = "best",
    refuse_code: Refuse = False,
    json: Json = False,
) -> None:
    """Write a run's predictions for new input. The same command continues one that was interrupted.

    Args:
        input: An image, a video or a folder of images, as a path or URI; for rendering, a JSON file of cameras.
        overrides: How inference runs, as key=value: model.window=512.
        out: The folder or bucket to write into; for a video of a rendering run, an .mp4 file.
        orbit: For rendering, write a turntable animation. It needs no input.
        fly_through: For rendering, write a video along the training cameras.
        seconds: The length of that video, or of an orbit's.
        width: Of a video, in pixels; by default as it was trained, or as a camera path says.
        probabilities: For segmentation, also write each class's probabilities.
        polygons: For segmentation, also write the masks as geojson or coco, and each class's area.
        points: For counting, also write where the objects are.
        regions: For counting, a GeoJSON or LabelMe file of zones, each of which gets a count.
        no_overlays: Do not draw the predictions over the input.
        fresh: Also predict the images that --out already holds from these weights.
        workers: Spread the images over this many Ray workers; 0 predicts in this process.
    """


def export(
    run: Run,
    /,
    *overrides: str,
    format: str,
    out: str,
    weights: Which = "best",
    refuse_code: Refuse = False,
    json: Json = False,
) -> None:
    """Write a run's model in a form that other programs read.

    Args:
        overrides: How it is exported, as key=value: model.mesh_voxel=0.01.
        format: onnx for segmentation and counting, or mesh or splats for rendering.
        out: A file such as .onnx, .ply, .glb or .splat, or a folder; a person gets a mesh of each frame there.
    """


def view(
    run: Run,
    /,
    *overrides: str,
    host: str = "127.0.0.1",
    port: int = 8080,
    no_browser: bool = False,
    weights: Which = "last",
    refuse_code: Refuse = False,
    json: Json = False,
) -> None:
    """Show a rendering run in a browser, until Ctrl-C. It follows a run that is still training.

    Args:
        overrides: How it is drawn, as key=value: run.cpus=1.
        host: The address to listen on. Whoever reaches it sees the scene.
        port: The port to listen on, or else the next that is free.
        no_browser: Only print the address.
    """


def tune(job: Job, /, *overrides: str, fresh: Fresh = False, take_over: TakeOver = False, json: Json = False) -> None:
    """Search the space in a job's tune section, or continue its search.

    Args:
        overrides: Changes to the job, as key=value: tune.trials=24.
    """


def submit(
    job: Job,
    /,
    *overrides: str,
    address: Address = None,
    runtime_env: str | None = None,
    tune: bool = False,
    detach: bool = False,
    dry_run: bool = False,
    fresh: Fresh = False,
    take_over: TakeOver = False,
    json: Json = False,
) -> None:
    """Run a job on a Ray cluster, and follow its log. Submitting it again continues the run.

    Args:
        overrides: Changes to the job, as key=value: run.storage=s3://bucket/runs.
        runtime_env: A YAML file of additions to Ray's runtime environment, such as pip packages.
        tune: Search the job's tune section instead of training it.
        detach: Return once the job is submitted.
        dry_run: Only show what would be sent.
    """


def status(run: Submitted, /, *, address: Address = None, json: Json = False) -> None:
    """Show the state, step, score and time left of a submitted run."""


def logs(run: Submitted, /, *, address: Address = None, follow: bool = False, json: Json = False) -> None:
    """Print the log of a submitted run.

    Args:
        follow: Go on printing until the job ends.
    """


def stop(run: Submitted, /, *, address: Address = None, json: Json = False) -> None:
    """Have a submitted run save and stop, and wait for that. Submitting it again continues it."""


def fetch(run: str, /, *, address: Address = None, out: str | None = None, json: Json = False) -> None:
    """Copy a submitted run's weights, report and history to this machine.

    Args:
        run: The name of a submitted run, the id that submit gave, or the run's s3:// or gs:// URI.
        out: The folder to write; by default fetched/NAME.
    """


def runs(storage: str = "runs", /, *, json: Json = False) -> None:
    """List the runs and searches in a storage, or the trials of a search.

    Args:
        storage: A folder, or an s3:// or gs:// URI.
    """


def report(*runs: str, out: str = "report.html", json: Json = False) -> None:
    """Write one self-contained HTML page about a run, or a comparison of several.

    Args:
        runs: Run folders, or a search's folder for all its trials.
        out: The page to write.
    """


_ON_THIS_MACHINE = (demo, init, check, doctor, train, cross_validate, drill, eval, predict, export, view, tune)
for place, command in enumerate([*_ON_THIS_MACHINE, submit, status, logs, stop, fetch, runs, report]):
    app.command(sort_key=place)(command)  # type: ignore[type-var]
