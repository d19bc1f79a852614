"""Which images an output folder holds, and from what, so that an interrupted prediction can continue."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress

from pydantic import BaseModel, TypeAdapter

from raytrain_jobs.inference.outputs import OutputFolder, Predicted
from raytrain_jobs.inference.tables import Table

_FILE = ".predicted"


class Done(BaseModel):
    image: str
    fingerprint: str
    """Of the weights, the settings and the input file."""
    sizes: dict[str, int]
    tables: list[str]
    """Those in which it has rows."""


class ProgressFile:
    """If it is lost or damaged, images are only predicted again."""

    def __init__(self, out: OutputFolder, tables: Collection[Table]) -> None:
        self._out, self._tables, self._has_changed = out, {table.name: table for table in tables}, False
        self.done: dict[str, Done] = {}
        """By the outputs' name."""
        with suppress(FileNotFoundError, ValueError):
            self.done = TypeAdapter(dict[str, Done]).validate_python(json.loads((out.path / _FILE).read_bytes()))

    def is_done(self, name: str, fingerprint: str) -> bool:
        if (done := self.done.get(name)) is None or done.fingerprint != fingerprint:
            return False
        files = {self._out.path / file: size for file, size in done.sizes.items()}
        has_files = all(file.is_file() and file.stat().st_size == size for file, size in files.items())
        return has_files and all(one in self._tables and self._tables[one].has(done.image) for one in done.tables)

    def forget(self, images: Mapping[str, str]) -> None:
        """Before their outputs are replaced, so that after a kill none passes for those of other weights."""
        files = set(images.values())
        kept = {name: done for name, done in self.done.items() if name not in images and done.image not in files}
        self.done, self._has_changed = kept, len(kept) < len(self.done)
        self.write()

    def add(self, result: Predicted, fingerprint: str) -> None:
        tables = [name for name, table in self._tables.items() if table.has(result.image)]
        self.done[result.name] = Done(image=result.image, fingerprint=fingerprint, sizes=result.sizes, tables=tables)
        self._has_changed = True

    def write(self) -> None:
        if self._has_changed:
            self._out.write(_FILE, json.dumps({name: vars(self.done[name]) for name in sorted(self.done)}).encode())
        self._has_changed = False
