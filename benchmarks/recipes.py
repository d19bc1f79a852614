"""CPU time until a recipe of today has the final validation score of release 0.1.1's, on the same split.

Each run is a whole command in one process on one thread, so the two data sets run side by side.
"""

import json
import os
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq

from benchmarks.measure import COMMAND, REPOSITORY, Result, Setting, release, summary

_OLD = "c9aefbf"
_TARGET = 0.5


class Race(NamedTuple):
    old: str
    new: str
    overrides: list[str]
    metric: str
    sign: int
    """1 where more is better."""


_CAMVID = Race(
    "jobs/segmentation/camvid-cpu.yaml",
    "jobs/segmentation/camvid-dinov2-cpu.yaml",
    ["train.steps=280", "train.validate_every=280", "model.scales=[1.5]"],
    "miou",
    1,
)
_SHANGHAITECH = Race(
    "jobs/counting/shanghaitech-b-cpu.yaml",
    "jobs/counting/shanghaitech-b-cpu.yaml",
    ["train.steps=1000", "train.validate_every=250", "train.ema=0.99"],
    "mae",
    -1,
)


def _train(code: Path, job: Path, overrides: list[str], run: Path, metric: str) -> list[tuple[float, float]]:
    """The CPU seconds and the score at each validation. The command's CPU time is shared out by the clock."""
    place = [f"name={run.name}", f"run.storage={run.parent}", "run.workers=0", "run.cpus=1", "run.gpu=false"]
    one_thread, started = os.environ | {"OMP_NUM_THREADS": "1"}, time.time()
    with subprocess.Popen([*COMMAND, "train", job, *overrides, *place], cwd=code, env=one_thread, stdout=2) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), process.args)
    share = (usage.ru_utime + usage.ru_stime) / (time.time() - started)
    rows = pq.read_table(run / "metrics", filters=[("split", "=", "val"), ("name", "=", metric)]).to_pylist()
    return sorted((share * (row["time"].timestamp() - started), row["value"]) for row in rows)


def _race(folder: Path, old_code: Path, race: Race, data: Path | None) -> Result:
    name = f"CPU time to the {race.metric} of 0.1.1's {Path(race.old).stem}, to that recipe's"
    if data is None:
        return Result(name, None, _TARGET, None, detail="it needs the real data")
    old_job, old_run, new_run = (folder / f"{race.metric}-{part}" for part in ("old.yaml", "old", "new"))
    old_job.write_bytes(subprocess.check_output(["git", "show", f"{_OLD}:{race.old}"], cwd=REPOSITORY))
    root = f"data.root={data.absolute()}"
    old_seconds, goal = _train(old_code, old_job, [root], old_run, race.metric)[-1]
    scores = _train(REPOSITORY, REPOSITORY / race.new, [root, *race.overrides], new_run, race.metric)
    old_split, new_split = (json.loads((run / "samples.json").read_text()) for run in (old_run, new_run))
    if any(old_split[split] != new_split[split] for split in ("train", "val")):
        raise RuntimeError(f"{race.new} has another split than release 0.1.1.")
    ours = ", ".join(f"{score:.4g} at {seconds:.0f} s" for seconds, score in scores)
    detail = f"{ours}, against {goal:.4g} at {old_seconds:.0f} s"
    matched = [seconds / old_seconds for seconds, score in scores if race.sign * score >= race.sign * goal]
    return (
        summary(name, matched[:1], most=_TARGET, detail=detail)
        if matched
        else Result(name, None, _TARGET, False, detail=detail)
    )


def measure(setting: Setting) -> Iterator[Result]:
    race = partial(_race, setting.folder, release(_OLD, setting.folder))
    with ThreadPoolExecutor(2) as pool:
        yield from pool.map(race, (_CAMVID, _SHANGHAITECH), (setting.camvid, setting.shanghaitech))
