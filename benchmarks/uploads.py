"""How long a checkpoint into a slow bucket holds training up, beside release 0.4.0, which waits for it."""

import json
import os
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.measure import COMMAND, REPOSITORY, Result, Setting, interleave, ratio, release
from raytrain_jobs.tasks.segmentation import demo
from tests.buckets import S3Bucket, S3Server
from tests.support import FAKE_AWS

_LATENCY_SECONDS, _BYTES_A_SECOND = 0.03, 50e6
_SAVES, _STEPS_BETWEEN = 2, 150


def measure(setting: Setting) -> Iterator[Result]:
    os.environ.update(FAKE_AWS)
    demo.write_data(data := setting.folder / "upload-data", val_count=2)
    job, server, names = demo.job(str(data)) | {"task": "segmentation"}, S3Server(), count()
    job["model"] = {"architecture": "fpn", "backbone": "resnet18", "pretrained": False}
    (file := setting.folder / "upload.json").write_text(json.dumps(job))
    server.before_answer = lambda method, path, size: time.sleep(_LATENCY_SECONDS + size / _BYTES_A_SECOND)

    def saving_seconds(code: Path, steps: int) -> float:
        bucket, name = S3Bucket(server), f"run-{next(names)}"
        lengths = (f"train.steps={steps}", f"train.validate_every={steps}", f"run.checkpoint_every={_STEPS_BETWEEN}")
        keys = (f"name={name}", f"run.storage={bucket.uri}", "run.workers=0", *lengths)
        subprocess.run([*COMMAND, "train", file, *keys], cwd=code, check=True, stdout=2)
        return json.loads(bucket.read(f"{name}/timing.json"))["saving"]

    def held_up(code: Path) -> float:
        """Both wait for the last save, which a run of one step measures."""
        return (saving_seconds(code, (_SAVES + 1) * _STEPS_BETWEEN) - saving_seconds(code, 1)) / _SAVES

    try:
        old = release("33fcb9f", setting.folder)
        times = interleave({"old": partial(held_up, old), "new": partial(held_up, REPOSITORY)}, setting.repeats)
    finally:
        server.stop()
    yield ratio("A checkpoint holds training up, to 0.4.0's", times["new"], times["old"], "s", most=0.2)
