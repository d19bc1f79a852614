import csv
import io
import json

import pytest
import torch
from pyarrow import fs

import raytrain_jobs
from raytrain_jobs.storage.folder import RunFolder, csv_bytes
from raytrain_jobs.storage.history import History
from raytrain_jobs.storage.records import read_search, write_search
from tests.support import REPOSITORY, history


def test_names_stay_text_in_a_spreadsheet():
    content = csv_bytes([{"sample": "=1+1", "error": -2.5}, {"sample": 'a,"b"\nc'}])
    assert list(csv.reader(io.StringIO(content.decode()))) == [["sample", "error"], ["'=1+1", "-2.5"], ['a,"b"\nc', ""]]


def test_history_on_another_file_system(tmp_path):
    written = History(RunFolder("run", fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())), 0, True)
    written.add(3, "val", {"score": 0.5})
    written.add_picture(3, "val", "a/b", torch.zeros(3, 2, 2, dtype=torch.uint8))
    written.flush()
    written.close()
    assert history(tmp_path / "run", "val", "score") == [(3, 0.5)]
    assert (tmp_path / "run" / "previews" / "step-00000003" / "a__b.png").exists()
    assert b"val/score" in next((tmp_path / "run" / "logs" / "tensorboard").iterdir()).read_bytes()


def test_damaged_weights_are_named(toy_job):
    best = raytrain_jobs.train(toy_job).run / "weights" / "best.safetensors"
    best.write_bytes(best.read_bytes()[:-8])
    with pytest.raises(raytrain_jobs.InputError, match=r"best\.safetensors is damaged"):
        raytrain_jobs.eval(best.parent.parent)


def test_a_search_is_stored_under_the_keys_of_format_1(tmp_path):
    stored = json.loads((REPOSITORY / "tests/fixtures/format-1/search/search.json").read_text())
    stored["trials"][0]["may_pass"] = True
    (tmp_path / "search.json").write_text(json.dumps(stored))

    search = read_search(folder := RunFolder.at(tmp_path))
    write_search(folder, search)

    assert [trial.is_retryable for trial in search.trials] == [True, False]
    written = json.loads((tmp_path / "search.json").read_text())  # it has further keys
    trials = zip(written["trials"], stored["trials"], strict=True)
    written["trials"] = [{key: trial[key] for key in old} for trial, old in trials]
    assert {key: written[key] for key in stored} == stored
