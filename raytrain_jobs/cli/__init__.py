"""The command line. It parses and prints, and imports neither torch nor Ray until a command runs."""

import atexit
import gc
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

from cyclopts import CycloptsError

import raytrain_jobs
from raytrain_jobs.cli.arguments import app
from raytrain_jobs.cli.results import print_error, print_result
from raytrain_jobs.errors import InputError, RunError, RunStopped
from raytrain_jobs.runtime.process import GC_THRESHOLDS


def main(arguments: list[str] | None = None) -> None:
    """The entry point of `raytrain-jobs`."""
    if arguments is None:  # the process is ours
        arguments = sys.argv[1:]
        gc.set_threshold(*GC_THRESHOLDS)
        atexit.register(gc.freeze)  # else the last collections go through all of torch
    try:
        try:
            _run(arguments)
        except CycloptsError as error:
            raise InputError(f"{error} See --help.") from None
        except KeyboardInterrupt:
            raise RunStopped("Interrupted.") from None
    except (InputError, RunError) as error:
        print_error(error, as_json="--json" in arguments)
        sys.exit(error.exit_code)


def _run(arguments: list[str]) -> None:
    command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
    name, given, options = command.__name__, list(bound.args), bound.kwargs
    if name not in raytrain_jobs.__all__:  # --help or --version
        command(*given, **options)
        return
    is_on_a_path = options.get("orbit") or options.get("fly_through")
    if is_on_a_path and len(given) > 1 and "=" in given[1] and not Path(given[1]).exists():
        given.insert(1, None)  # that needs no input, so this is an override
    if name in ("check", "submit", "train", "tune"):
        _check_job_file(*given)
    as_json = options.pop("json", False)
    is_streamed = name == "logs" and options.get("follow") and not as_json  # the log is the result
    with redirect_stdout(sys.stdout if is_streamed else sys.stderr):
        result = getattr(raytrain_jobs, name)(*given, **options)
    if not is_streamed:
        print_result(name, result, as_json)
    if name == "check" and result.faults:
        sys.exit(InputError.exit_code)
    if (name == "drill" and not result.identical) or (name == "doctor" and not result.healthy):
        sys.exit(RunError.exit_code)


def _check_job_file(job: str, *overrides: str) -> None:
    """As the command will, but before the seconds that importing torch takes. A pipe can be read only once."""
    from raytrain_jobs.config.loading import check_job, read_job
    from raytrain_jobs.tasks import TASK_NAMES, find_task

    with suppress(OSError):
        if Path(job).is_file() and (values := read_job(job, overrides)).get("task") in TASK_NAMES:
            check_job(find_task(values).job_type, values)
