"""What a killed process leaves in the temporary folder and in its run."""

import multiprocessing
import os
import signal
import tempfile

import raytrain_jobs
from raytrain_jobs.storage.scratch import scratch_folder
from tests.support import write


def test_what_a_killed_process_left_goes_and_what_is_in_use_stays(tmp_path, monkeypatch, toy_job):
    def die():
        with scratch_folder() as folder:
            write(folder / "lost", "")
            os.kill(os.getpid(), signal.SIGKILL)

    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    run = raytrain_jobs.train(toy_job).run
    partial_files = [write(run / folder / ".0123abcd.partial", "") for folder in ("metrics", "eval/val-best")]
    with scratch_folder() as folder:
        write(folder / "kept", "")
        (process := multiprocessing.get_context("fork").Process(target=die)).start()
        process.join()
        assert sorted(path.name for path in temporary.glob("*/*")) == ["kept", "lost"]
        raytrain_jobs.train(toy_job)
        assert [path.name for path in temporary.glob("*/*")] == ["kept"]
    assert not list(temporary.glob("raytrain*"))
    assert [path.exists() for path in partial_files] == [False, True]  # an `eval` may be writing that one
