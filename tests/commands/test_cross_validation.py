import json
import statistics
from pathlib import Path

import pytest

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.cli import main
from tests.support import status, write


def test_the_folds_are_trained_once_and_summarised(tiny_job, tmp_path, capsys):
    job, short = write(tmp_path / "job.yaml", tiny_job("counting")), ("data.folds=2", "train.steps=1")
    result = raytrain_jobs.cross_validate(job, *short)
    runs = [tmp_path / "runs" / f"counting-fold-{fold}" for fold in range(2)]
    assert [Path(fold["run"]) for fold in result.folds] == runs
    first, second = (json.loads((run / "samples.json").read_text()) for run in runs)
    assert (first["val"], len(first["val"]), first["train"]) == (second["train"], 12, second["val"])
    scores = [status(run)["last"]["metrics"]["mae"] for run in runs]
    assert (result.mean["mae"], result.std["mae"]) == pytest.approx((sum(scores) / 2, statistics.stdev(scores)))

    main(["cross-validate", str(job), *short])
    assert f"Over 2 folds: mae {sum(scores) / 2:.4g}, with a standard deviation" in capsys.readouterr().out
    assert [len(status(run)["starts"]) for run in runs] == [1, 1]


def test_what_has_no_folds_or_names_one_is_refused():
    with pytest.raises(InputError, match=r"task is rendering, which has no data\.fold"):
        raytrain_jobs.cross_validate({"task": "rendering"})
    with pytest.raises(InputError, match=r"data\.fold is 1, but every fold is trained here"):
        raytrain_jobs.cross_validate({"task": "segmentation"}, "data.fold=1")
