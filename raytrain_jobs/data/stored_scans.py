"""What the scans of streamed data have found, kept once in `run.storage` for every machine and run."""

import json
import logging
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from typing import Any

from raytrain_jobs.errors import InputError
from raytrain_jobs.run_files import SCANS, TRIALS
from raytrain_jobs.storage.folder import RunFolder

log = logging.getLogger(__name__)

Scans = dict[str, dict[str, Any]]
"""By the scan's name, and by the stamp of an item's files."""


class StoredScans:
    def __init__(self, storage: str) -> None:
        self._storage = storage
        self._loaded: Scans = {}
        self.new: Scans = defaultdict(dict)
        self.loads_all = False
        """Otherwise a scan of a few files reads them again, and not the stored values of perhaps millions."""

    @cached_property
    def _folder(self) -> RunFolder:
        """A trial is stored inside its search, and shares the scans of the storage around that."""
        search, name = (folder := RunFolder.at(self._storage)).split()
        return search.split()[0] if name == TRIALS and search.is_search else folder

    def known(self, name: str, is_worth_loading: bool) -> dict[str, Any]:
        if name not in self._loaded and (is_worth_loading or self.loads_all):
            self._loaded[name] = {}
            with suppress(OSError, InputError):  # it only costs time
                self._loaded[name] = self._folder.read_json(f"{SCANS}/{name}.json", dict[str, Any])
        return self._loaded.get(name, {}) | self.new.get(name, {})

    def add(self, found: Scans) -> None:
        for name, values in found.items():
            self.new[name] |= values

    def take_new(self) -> Scans:
        taken, self.new = self.new, defaultdict(dict)
        return dict(taken)

    def save(self) -> None:
        for name in self.new.keys() - self._loaded.keys():  # what only the cluster's workers have scanned
            self.known(name, is_worth_loading=False)
        for name in self._loaded.keys() & self.new.keys():
            if self.new[name].keys() <= self._loaded[name].keys():
                continue
            self._loaded[name] |= self.new[name]
            try:
                self._folder.write(f"{SCANS}/{name}.json", json.dumps(self._loaded[name]).encode())
            except OSError as error:
                log.warning("The scan cannot be stored in run.storage (%s), so each machine repeats it.", error)
                return
