"""What `status` and `fetch` do that needs no cluster."""

import base64
import json

import pytest

import raytrain_jobs
from raytrain_jobs import InputError, RunError
from raytrain_jobs.commands import transfer
from raytrain_jobs.console import status_lines
from tests.support import history, status, train_until, write


@pytest.mark.slow
def test_a_run_in_a_bucket_is_fetched_and_brought_up_to_date(toy_job, s3_bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = raytrain_jobs.train(toy_job, f"run.storage={s3_bucket.uri}").run
    first = raytrain_jobs.fetch(run)
    assert (first.out, status(first.out)["step"]) == (tmp_path / "fetched/toy", 12)
    assert not (first.out / "checkpoints").exists()
    own = write(first.out / "notes.txt", "mine")

    longer = raytrain_jobs.train(toy_job, f"run.storage={s3_bucket.uri}", "train.steps=6", fresh=True)
    second = raytrain_jobs.fetch(run)
    assert second.weights.read_bytes() == s3_bucket.read("toy/weights/best.safetensors")
    assert [step for step, _ in history(second.out, "val", "mse")] == [5, 6]
    assert raytrain_jobs.eval(second.out).metrics == longer.best_metrics
    assert (own.read_text(), "<svg" in second.report.read_text()) == ("mine", True)

    local = raytrain_jobs.train(toy_job).run
    for out in (local, own):
        with pytest.raises(InputError, match=r"is not just an earlier fetch of .*choose another --out"):
            raytrain_jobs.fetch(run, out=out)
    with pytest.raises(InputError, match="is neither a run nor a search"):
        raytrain_jobs.fetch(s3_bucket.uri, out=tmp_path / "nothing")
    assert not (tmp_path / "nothing").exists()


def test_a_file_that_arrives_damaged_or_under_a_name_outside_the_folder_is_not_written(tmp_path):
    destination = transfer.Destination(tmp_path / "out", "/runs/a")
    messages = [{"chunk": base64.b64encode(b"abc").decode()}, {"name": "run.json", "sha256": "0" * 64}]
    with pytest.raises(RunError, match=r"run\.json was damaged on its way"):
        transfer.LogReader(destination.add).read("".join(f"raytrain-jobs-file {json.dumps(m)}\n" for m in messages))
    with pytest.raises(RunError, match="outside"):
        destination.add("../elsewhere", b"")
    assert not list(tmp_path.iterdir())


def test_a_submitted_jobs_log_tells_its_progress_and_others_do_not(toy_job, tmp_path, monkeypatch, capsys):
    train_until(7, toy_job)
    assert status_lines.last_progress(capsys.readouterr().err).run is None
    monkeypatch.setenv(status_lines.SWITCH, "1")
    result = raytrain_jobs.train(toy_job)
    log = capsys.readouterr().err
    early = status_lines.last_progress(log.partition("Validation at step 10")[0])
    assert (early.state, early.step, early.saved_step, early.metric) == ("running", 8, 7, "mse")
    assert early.best == history(result.run, "val", "mse")[0][1]  # from the start before
    assert early.seconds_left is not None
    last = status_lines.last_progress(log + 'raytrain-jobs-status {"ste')
    assert (last.run, last.step, last.total_steps, last.score) == (str(result.run), 12, 12, result.metrics["mse"])
    assert "{" not in status_lines.without_status_lines(log)
