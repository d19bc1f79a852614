import subprocess
import sys

import pytest

from tests.support import TASKS, clean_environment, write


@pytest.mark.parametrize(("task", "command"), [*zip(TASKS, ("train", "check", "tune"), strict=True)])
def test_a_mistyped_key_is_answered_before_any_heavy_import(tmp_path, task, command):
    job = write(tmp_path / "job.yaml", f"task: {task}\ndata: {{root: .}}")
    arguments = [sys.executable, "-X", "importtime", "-m", "raytrain_jobs", command, job, "train.stpes=3"]
    result = subprocess.run(arguments, env=clean_environment(), capture_output=True, text=True, check=False)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, "did you mean train.steps?" in result.stderr) == (2, True)
    assert imported & {"pydantic", "torch", "ray", "numpy", "pyarrow"} == {"pydantic"}
