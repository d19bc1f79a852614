"""How long a checkpoint into a slow bucket holds training up, beside release 0.4.0, which waits for it."""

import json
import subprocess
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.measure import COMMAND, REPOSITORY, Result, Setting, interleave, ratio, release
from benchmarks.slow_store import NOT_MEASURED, has_minio, slow_store
from raytrain_jobs.tasks.segmentation import demo
from tests.buckets import S3Bucket

_BYTES_A_SECOND = 12.5e6
_NAME = "A checkpoint holds training up, to 0.4.0's"
_SAVES, _STEPS_BETWEEN = 2, 150


def measure(setting: Setting) -> Iterator[Result]:
    if not has_minio():
        yield Result(_NAME, None, None, None, detail=NOT_MEASURED)
        return
    demo.write_data(data := setting.folder / "upload-data", val_count=2)
    job, names = demo.job(str(data)) | {"task": "segmentation"}, count()
    job["model"] = {"architecture": "fpn", "backbone": "resnet18", "pretrained": False}
    (file := setting.folder / "upload.json").write_text(json.dumps(job))

    def saving_seconds(code: Path, steps: int) -> float:
        bucket, name = S3Bucket(server), f"run-{next(names)}"
        lengths = (f"train.steps={steps}", f"train.validate_every={steps}", f"run.checkpoint_every={_STEPS_BETWEEN}")
        keys = (f"name={name}", f"run.storage={server.slowed(bucket.uri)}", "run.workers=0", *lengths)
        subprocess.run([*COMMAND, "train", file, *keys], cwd=code, check=True, stdout=2)
        return json.loads(bucket.read(f"{name}/timing.json"))["saving"]

    def held_up(code: Path) -> float:
        """Both wait for the last save, which a run of one step measures."""
        return (saving_seconds(code, (_SAVES + 1) * _STEPS_BETWEEN) - saving_seconds(code, 1)) / _SAVES

    old = release("33fcb9f", setting.folder)
    with slow_store(setting.folder / "uploads", _BYTES_A_SECOND) as server:
        times = interleave({"old": partial(held_up, old), "new": partial(held_up, REPOSITORY)}, setting.repeats)
    yield ratio(_NAME, times["new"], times["old"], "s", most=0.2)
