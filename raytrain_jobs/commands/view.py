"""`view`: a run's scene in a browser, kept up to date while the run trains."""

import logging
import os
import socket
import time
import webbrowser
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from raytrain_jobs.commands.guard import command
from raytrain_jobs.commands.trained_models import StoredModel, inferring, open_model
from raytrain_jobs.console.progress import progress_console, quietly
from raytrain_jobs.console.text import number
from raytrain_jobs.errors import InputError, RunStopped, explained
from raytrain_jobs.inference.predictor import HasViewer
from raytrain_jobs.storage.folder import RunFolder
from raytrain_jobs.storage.records import read_status
from raytrain_jobs.storage.weights import read_weights, weights_file

log = logging.getLogger(__name__)

_POLL_SECONDS, _IDLE_SECONDS = 1.0, 0.02


@dataclass(frozen=True)
class ViewResult:
    run: Path | str
    url: str
    step: int
    """Of the weights that were shown last."""


@command
def view(
    run: str | os.PathLike[str],
    *overrides: str,
    host: str = "127.0.0.1",
    port: int = 8080,
    no_browser: bool = False,
    weights: str = "last",
    refuse_code: bool = False,
) -> ViewResult:
    """Shows a rendering run in a browser, until Ctrl-C. It follows a run that is still training.

    Args:
        run: A run folder, a search's folder or a weights file.
        overrides: `key=value` changes to how it is drawn.
        host: The address to listen on. Whoever reaches it sees the scene.
        port: The port to listen on, or else the next that is free.
        no_browser: Only print the address.
        weights: last or best.
        refuse_code: Refuse weights whose job names Python code, instead of importing it.
    """
    if find_spec("viser") is None:
        raise InputError("view needs viser, which is not installed; install this package's [viewer] extra.")
    _require_address(host, port)
    with progress_console():
        first = _wait_for_weights(RunFolder.at(run), weights)
        stored = open_model(run, first, overrides, refuse_code, factories=("data.factory",))
        if not isinstance(predictor := stored.predictor(), HasViewer):
            raise InputError(f"view is for rendering runs, and this is a {predictor.job.task} run; use predict.")
        with inferring(stored.task), quietly(), closing(predictor.open_viewer(host, port)) as viewer:
            url = f"http://{f'[{host}]' if ':' in host else host}:{viewer.port}"
            with suppress(KeyboardInterrupt, RunStopped):
                viewer.show(predictor.model, _describe(stored))
                log.info("Open %s in a browser. Ctrl-C ends the viewer.", url)
                if not no_browser:
                    webbrowser.open(url)
                seen, asked_at = None, time.monotonic()
                while True:
                    if not viewer.refresh():
                        time.sleep(_IDLE_SECONDS)
                    if time.monotonic() - asked_at > _POLL_SECONDS:
                        newer, seen = _look_again(stored, weights, seen)
                        if newer:
                            viewer.show((stored := newer).predictor().model, _describe(newer))
                        asked_at = time.monotonic()
    return ViewResult(stored.run.location, url, stored.weights.scores.step)


def _require_address(host: str, port: int) -> None:
    """viser would try a thousand ports of a wrong address, and then wait for ever."""
    if not 0 < port < 2**16:
        raise InputError(f"--port is {port}; give one from 1 to 65535.")
    with explained((OSError, UnicodeError), f"Cannot listen on --host {host}", "give an address of this machine"):
        socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()


def _candidates(run: RunFolder, which: str) -> list[str]:
    """On Ray the last weights are written only with a checkpoint, so the best may be newer."""
    return [name for name in dict.fromkeys([which, "best"]) if run.exists(weights_file(name))]


def _wait_for_weights(run: RunFolder, which: str) -> str:
    while which in ("best", "last") and run.is_run:
        if found := _candidates(run, which):
            return found[0]
        if read_status(run).state != "running":
            break
        log.info("Waiting for the first weights of %s, which come with a validation or a checkpoint.", run.location)
        time.sleep(_POLL_SECONDS)
    return which


def _look_again(stored: StoredModel, which: str, seen: object) -> tuple[StoredModel | None, object]:
    """The run's small status file changes after each write of weights. Those of another job are not taken."""
    run, shown = stored.run, stored.weights
    with suppress(InputError, OSError):  # such as a run that has been set aside, or a store that is down
        if run.is_run and (status := read_status(run)) != seen:
            stored_now = (read_weights(run, name) for name in _candidates(run, which))
            found = max(stored_now, key=lambda weights: weights.scores.step, default=shown)
            if any(found.job[section] != shown.job[section] for section in ("model", "data")):
                log.warning("%s now holds another job; start view again to see that.", run.location)
                return None, status
            return replace(stored, weights=found) if found.scores != shown.scores else None, status
    return None, seen


def _describe(stored: StoredModel) -> str:
    scores, headline = stored.weights.scores, stored.task.training.headline.name
    score = f", {headline} {number(scores.metrics[headline])}" if headline in scores.metrics else ""
    return f"step {scores.step}{score}"
