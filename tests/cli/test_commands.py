import io
import json
import re
import subprocess
import sys

import pytest
from rich.console import Console

from raytrain_jobs.cli import main
from raytrain_jobs.config.text_files import dump_yaml
from raytrain_jobs.console.progress import TrainingDisplay
from raytrain_jobs.events import Started, Stepped
from tests.toy import plan_faults


@pytest.fixture
def run(capsys):
    def run(*arguments):
        code = 0
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


def job_file(job, folder):
    (folder / "job.yaml").write_text(dump_yaml(job))
    return folder / "job.yaml"


def test_help_imports_neither_torch_nor_ray():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "raytrain_jobs", "train", "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "--fresh" in result.stdout
    assert "cyclopts" in imported
    assert not imported & {"torch", "ray"}


def test_train_eval_and_predict(run, tiny_job, tiny_data, tmp_path):
    job = job_file(tiny_job("segmentation"), tmp_path)
    code, out, err = run("train", job, "train.steps=3", "data.classes=['[bold]a', '=b', c, d]", "--json")
    trained = json.loads(out)
    assert (code, trained["step"], trained["run"]) == (0, 3, str(tmp_path / "runs" / "segmentation"))
    assert re.search(r"step 3/3 .* loss .* lr .* samples/s  data wait .* peak memory .* ETA", err)
    assert "[bold]a" in err
    assert "\x1b" not in err

    scored = json.loads(run("eval", trained["run"], "--json")[1])
    assert (scored["samples"], scored["metrics"]) == (3, pytest.approx(trained["metrics"]))
    assert re.search(
        r"(?s)\[bold\]a.*Worst samples.*val-00\d.*miou", run("eval", trained["run"], "--weights", "last")[1]
    )

    code, out, _ = run(
        "predict", trained["run"], tiny_data("segmentation") / "images" / "val", "--out", tmp_path / "out"
    )
    assert (code, out) == (0, f"Wrote 3 files into {tmp_path / 'out'}\n")


@pytest.mark.parametrize(
    ("arguments", "sentence"),
    [
        (["train", "no-such.yaml"], "Cannot read no-such.yaml"),
        (["train"], "See --help"),
        (["eval", "no-such-run"], "is not a folder; give a run folder"),
        (["eval", ".", "--split", "dev"], "split is 'dev', but must be train, val, test or all"),
        (["eval", "."], "best.safetensors does not exist"),
        (["demo", "juggling"], "task is 'juggling'"),
    ],
)
def test_a_mistake_exits_2_with_one_line(run, arguments, sentence):
    code, out, err = run(*arguments)
    assert (code, out) == (2, "")
    assert sentence in err.splitlines()[-1]


def test_a_failed_run_exits_1(run, toy_job, tmp_path):
    plan_faults(toy_job, ("raise", 2, 0))
    code, out, err = run("train", job_file(toy_job, tmp_path), "--json")
    assert code == 1
    assert json.loads(out)["error"].startswith("ZeroDivisionError: the toy task divided by zero")
    assert "Traceback" not in err
    assert "Traceback" in (tmp_path / "runs" / "toy" / "logs" / "train.log").read_text()


def test_eval_refuses_keys_that_would_change_nothing(run, toy_job, tmp_path):
    run("train", job_file(toy_job, tmp_path))
    code, _, err = run("eval", tmp_path / "runs" / "toy", "optimizer.lr=1")
    assert (code, "optimizer.lr cannot be changed here" in err) == (2, True)


def test_a_terminal_gets_a_bar():
    screen = io.StringIO()
    with TrainingDisplay(Console(file=screen, force_terminal=True, width=100, _environ={"TERM": "xterm"})) as display:
        display.show(Started(0, 10, 2, "cpu", "bf16"))
        display.show(Stepped(5, 1, {"loss": 0.25}, 0.001, 12.5, 0.03, 2**30, 65))
    for part in ("step 5/10", "━", "ETA 0:01:05", "loss 0.25", "12.5 samples/s", "data wait 3%", "1.0 GiB"):
        assert part in screen.getvalue()
