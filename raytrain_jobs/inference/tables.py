"""Files that hold rows of many images. Those of earlier predictions into the folder stay, as their pictures do."""

import csv
import hashlib
import io
import logging
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from raytrain_jobs.config.text_files import read_text
from raytrain_jobs.inference.outputs import OutputFolder, Predicted, is_prediction, signatures_of
from raytrain_jobs.storage.folder import as_cell, csv_bytes

log = logging.getLogger(__name__)


class Table:
    """A CSV file. An image that is predicted again loses its earlier rows, even if it gets no new ones."""

    def __init__(self, name: str, is_wanted: bool = True, option: str = "", columns: Sequence[str] = ()) -> None:
        """`option` is the flag that asks for it, and `columns` are those of a table without rows."""
        self.name, self.is_wanted, self._option, self._columns = name, is_wanted, option, ("image", *columns)
        self.parts: dict[str, list[Any]] = {}
        """By image."""
        self.exists = self._has_changed = self._has_warned = False
        self._coming: list[Any] | None = None
        """A video's rows count only once it is whole."""

    def open(self, out: OutputFolder) -> None:
        self._out, path = out, out.path / self.name
        self.exists = path.exists() and is_prediction(path)
        self._earlier_signatures = signatures_of(path).read_text() if signatures_of(path).exists() else ""
        self._last_signature = ""
        if self.exists:
            self.parse(read_text(path))

    def has(self, image: str) -> bool:
        return self.key(image) in self.parts

    def add(self, result: Predicted) -> None:
        if (rows := result.rows.get(self.name)) is not None:
            self._coming = self._coming or []
            self._coming += [self.as_part(result.image, rows)] if rows else []
        if not result.is_whole:
            return
        key, parts, self._coming = self.key(result.image), self._coming, None
        had_rows = self.parts.pop(key, None) is not None
        if parts:
            self.parts[key] = parts
        if had_rows and parts is None and self._option and not self._has_warned:
            where, self._has_warned = self._out.path / self.name, True
            log.warning("These images lose their earlier rows in %s; %s writes new ones.", where, self._option)
        self._has_changed |= had_rows or parts is not None

    def write(self) -> None:
        if not self._has_changed:
            return
        content = self.text().encode()
        signature = f"{hashlib.sha256(content).hexdigest()}\n"
        file = signatures_of(self._out.path / self.name).relative_to(self._out.path).as_posix()
        # The last one stays until the table is written, since a kill may leave that version.
        self._out.write(file, (self._earlier_signatures + self._last_signature + signature).encode())
        self._out.write(self.name, content)
        if self._last_signature:
            self._out.write(file, (self._earlier_signatures + signature).encode())
        self._last_signature, self.exists, self._has_changed = signature, True, False

    def key(self, image: str) -> str:
        return str(as_cell(image)).encode(errors="backslashreplace").decode()

    def parse(self, text: str) -> None:
        reader = csv.DictReader(io.StringIO(text, newline=""))
        columns = tuple(reader.fieldnames or ())
        for image, rows in groupby(reader, itemgetter("image")):
            self.parts.setdefault(image, []).append((columns, _as_lines(rows, columns)))

    def as_part(self, image: str, rows: list[dict[str, Any]]) -> Any:
        """As text, since a folder of crowds has millions of points."""
        stream = io.StringIO(csv_bytes([{"image": image, **row} for row in rows]).decode(), newline="")
        return tuple(next(csv.reader(stream))), stream.read()

    def text(self) -> str:
        parts = [part for image in sorted(self.parts) for part in self.parts[image]]
        kinds = sorted(dict.fromkeys(columns for columns, _ in parts), key=len, reverse=True) or [self._columns]
        columns = tuple(dict.fromkeys(column for kind in kinds for column in kind))
        lines = (
            text if own == columns else _as_lines(csv.DictReader(io.StringIO(text, newline=""), own), columns)
            for own, text in parts
        )
        return _as_lines([{column: column for column in columns}], columns) + "".join(lines)


def _as_lines(rows: Iterable[dict[str, str]], columns: Sequence[str]) -> str:
    csv.DictWriter(text := io.StringIO(), columns).writerows(rows)
    return text.getvalue()
