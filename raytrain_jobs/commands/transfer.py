"""A run's results on their way to this machine: read from its storage, or from the log of a job that can read it.

`python -m raytrain_jobs.commands.transfer` is that job.
"""

import base64
import hashlib
import io
import json
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from raytrain_jobs import run_files
from raytrain_jobs.errors import InputError, RunError
from raytrain_jobs.reports.page import render_page
from raytrain_jobs.storage.folder import RunFolder, write_whole
from raytrain_jobs.storage.records import read_search

SOURCE = "RAYTRAIN_JOBS_FETCH"
_MARK = "raytrain-jobs-file "
_RECORD = ".fetched.json"
_ONLY_FOR_RESUMING = (run_files.CHECKPOINTS, run_files.DAMAGED, run_files.EARLIER, run_files.TRACKERS)
_CHUNK_BYTES = 2**19
_WAIT_SECONDS = 3600


def results_of(folder: RunFolder) -> Iterator[tuple[str, bytes]]:
    """Each file but the checkpoints. Of a search's trials, only the best brings its weights."""
    if not (folder.is_run or folder.is_search):
        raise InputError(f"{folder.location} is neither a run nor a search; if its job has just begun, try again soon.")
    best = read_search(folder).best if folder.is_search else None
    yield run_files.REPORT_FILE, render_page([folder])  # that of a run which is still going is missing or old
    for name in sorted(folder.file_sizes().keys() - {run_files.REPORT_FILE}):
        parts = PurePosixPath(name).parts
        trial, own = (parts[1], parts[2:]) if parts[0] == run_files.TRIALS and len(parts) > 2 else (None, parts)
        is_spare = trial is not None and own[0] == run_files.WEIGHTS and (best is None or trial != best.name)
        if not (is_spare or own[0] in _ONLY_FOR_RESUMING or any(part.startswith(".") for part in parts)):
            with suppress(FileNotFoundError):  # a live run has replaced it
                yield name, folder.read(name)


class Destination:
    """A local folder that is new or holds an earlier fetch of the same run. No other file is ever replaced."""

    def __init__(self, path: Path, source: str) -> None:
        self._path, self._source, self.names = path, source, list[str]()
        folder = RunFolder(str(path))
        record = folder.read_json(_RECORD, dict) if not path.is_file() and folder.exists(_RECORD) else {}
        is_used = path.is_file() or folder.list()
        if is_used and (record.get("source") != source or folder.exists(run_files.CHECKPOINTS)):
            raise InputError(f"{path} exists and is not just an earlier fetch of {source}; choose another --out.")
        self._earlier: list[str] = record.get("files", [])

    def add(self, name: str, content: bytes) -> None:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise RunError(f"{self._source} has a file named {name!r}, which would lie outside {self._path}.")
        if not self.names:
            self._record(self._earlier)  # so that a fetch that is cut short can be repeated
        write_whole(self._path / name, content)
        self.names.append(name)

    def finish(self) -> None:
        for name in set(self._earlier) - set(self.names):  # such as history that a restart has replaced
            (self._path / name).unlink(missing_ok=True)
        self._record(self.names)

    def _record(self, names: list[str]) -> None:
        RunFolder(str(self._path)).write_json(_RECORD, {"source": self._source, "files": names})


class LogReader:
    """Takes the text that `main` prints, in whole lines."""

    def __init__(self, add: Callable[[str, bytes], None]) -> None:
        self._add, self._content, self.is_complete = add, io.BytesIO(), False

    def read(self, text: str) -> None:
        for line in (line for line in text.splitlines() if line.startswith(_MARK)):
            match json.loads(line.removeprefix(_MARK)):
                case {"chunk": chunk}:
                    self._content.write(base64.b64decode(chunk))
                case {"name": name, "sha256": checksum}:
                    content, self._content = self._content.getvalue(), io.BytesIO()
                    if hashlib.sha256(content).hexdigest() != checksum:
                        raise RunError(f"{name} was damaged on its way from the cluster; fetch it again.")
                    self._add(name, content)
                case {"error": error}:
                    raise InputError(f"On the cluster: {error}")
                case {"end": True}:
                    self.is_complete = True


def main() -> None:
    def send(**message: object) -> None:
        print(_MARK + json.dumps(message), flush=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        try:
            for name, content in results_of(RunFolder.at(os.environ[SOURCE])):
                for start in range(0, len(content), _CHUNK_BYTES):
                    send(chunk=base64.b64encode(content[start : start + _CHUNK_BYTES]).decode())
                send(name=name, sha256=hashlib.sha256(content).hexdigest())
            send(end=True)
        except (InputError, OSError) as error:
            send(error=str(error))
        time.sleep(_WAIT_SECONDS)  # until the reader stops this job
    os.ftruncate(1, 0)  # Ray would keep the log, and so a copy of the weights, on its node


if __name__ == "__main__":
    main()
