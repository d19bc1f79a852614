"""The command line. It parses and prints, and imports neither torch nor Ray until a command runs."""

import gc
import sys
from collections.abc import Callable

from cyclopts import App, CycloptsError, Parameter

from raytrain_jobs.cli.check import check
from raytrain_jobs.cli.demo import demo
from raytrain_jobs.cli.drill import drill
from raytrain_jobs.cli.eval import eval
from raytrain_jobs.cli.export import export
from raytrain_jobs.cli.init import init
from raytrain_jobs.cli.output import print_error
from raytrain_jobs.cli.predict import predict
from raytrain_jobs.cli.report import report
from raytrain_jobs.cli.runs import runs
from raytrain_jobs.cli.submit import submit
from raytrain_jobs.cli.train import train
from raytrain_jobs.cli.tune import tune
from raytrain_jobs.errors import InputError, RunError, RunStopped
from raytrain_jobs.runtime.garbage import THRESHOLDS
from raytrain_jobs.version import __version__

app = App(
    name="raytrain-jobs",
    help="Vision training jobs on Ray Train, from one job file.",
    version=__version__,
    default_parameter=Parameter(negative=()),
)
_COMMANDS: list[Callable[..., None]] = [
    demo,
    init,
    check,
    train,
    drill,
    eval,
    predict,
    export,
    tune,
    submit,
    runs,
    report,
]
for place, command in enumerate(_COMMANDS):
    app.command(sort_key=place)(command)


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # the process is ours
        arguments = sys.argv[1:]
        gc.set_threshold(*THRESHOLDS)
    try:
        try:
            app(arguments, exit_on_error=False, print_error=False, result_action="return_none")
        except CycloptsError as error:
            raise InputError(f"{error} See --help.") from None
        except KeyboardInterrupt:
            raise RunStopped("Interrupted.") from None
    except (InputError, RunError) as error:
        print_error(error, as_json="--json" in arguments)
        sys.exit(error.exit_code)
