"""Results go to standard output, as text or as one JSON object; all else goes to standard error."""

import json
import math
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Annotated, Any, TypeVar

from cyclopts import Parameter
from rich.console import Console

from raytrain_jobs.console.tables import plain_console, printable
from raytrain_jobs.errors import RunStopped, name_some

T = TypeVar("T")
Json = Annotated[bool, Parameter(help="Print the result as one JSON object.")]


def run_and_print(command: Callable[[], T], describe: Callable[[Console, T], None], as_json: bool) -> T:
    with redirect_stdout(sys.stderr):
        result = command()
    if as_json:
        print(json.dumps(_finite(asdict(result)), default=str))  # type: ignore[call-overload]
    else:
        describe(plain_console(sys.stdout), result)
    return result


def describe_files(console: Console, result: Any) -> None:
    written = result.files[0] if len(result.files) == 1 else f"{len(result.files)} files into {result.out}"
    console.print(printable(f"Wrote {written}"))
    if unreadable := getattr(result, "unreadable", None):
        console.print(
            printable(f"Left out {len(unreadable)} that cannot be read: {name_some(unreadable)}."), style="yellow"
        )


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_error(error: Exception, as_json: bool) -> None:
    message = "\n".join([str(error), *getattr(error, "__notes__", [])])
    text = message if isinstance(error, RunStopped) else f"Error: {message}"
    plain_console(sys.stderr).print(printable(text), style="red")
    if os.environ.get("RAYTRAIN_JOBS_TRACEBACK"):
        traceback.print_exception(error)
    if as_json:
        print(json.dumps({"error": message}))
