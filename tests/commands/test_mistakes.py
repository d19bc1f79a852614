"""A mistake in a job, a file or an argument ends in a message, in every command."""

import json
import shutil

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.cli import main
from raytrain_jobs.config.text_files import dump_yaml
from tests.support import write

_BROKEN_TASK = """
from jobs.custom.classify import Classify

class Broken(Classify):
    def {member}(self, *arguments, **options):
        return 1 / 0
"""


def fails(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    said = capsys.readouterr().err
    assert "Traceback" not in said
    return ended.value.code, said


@pytest.mark.parametrize(
    ("member", "command"),
    [("resolve", "init"), ("resolve", "check"), ("resolve", "train"), ("tally", "eval"), ("predict_image", "predict")],
)
def test_an_exception_in_own_code_is_one_line_with_its_place(member, command, tiny_job, trained, tmp_path, capsys):
    module = f"broken_{member}_{command}"
    write(tmp_path / f"{module}.py", _BROKEN_TASK.format(member=member))
    job = tiny_job("custom") | {"task": f"{module}:Broken"}
    file, root, code = write(tmp_path / "job.yaml", dump_yaml(job)), job["data"]["root"], f"run.code=[{tmp_path}]"
    run = shutil.copytree(trained("custom"), tmp_path / "run")
    for path in run.glob("weights/*"):
        _rename_task(path, job["task"])
    arguments = {
        "init": [job["task"], root, code, "--out", tmp_path / "new.yaml"],
        "check": [file],
        "train": [file],
        "eval": [run, code],
        "predict": [run, root, code, "--out", tmp_path / "out"],
    }
    status, said = fails(capsys, command, *arguments[command])
    assert status == 2
    assert f"ZeroDivisionError: division by zero (at {module}.py, line 6)" in said


def _rename_task(path, task):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    job = json.dumps(json.loads(metadata["job"]) | {"task": task})
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, metadata | {"job": job})


@pytest.mark.parametrize("content", ["[1]", '{"train": 5}', '{"other": [[]]}', "null", "{"])
@pytest.mark.parametrize("name", ["run.json", "samples.json", "labels.json"])
def test_a_damaged_record_of_a_run_is_named(name, content, trained, tmp_path):
    run = shutil.copytree(trained("counting"), tmp_path / "run")
    write(run / name, content)
    with pytest.raises(InputError, match=name):
        raytrain_jobs.train(run / "job.yaml", "train.steps=21")


@pytest.mark.parametrize("part", ['"scores": 3', '"worst": [1]', '"confusion": [1]', '"table": "x"'])
def test_a_report_leaves_out_damaged_details(part, trained, tmp_path):
    run = shutil.copytree(trained("segmentation"), tmp_path / "run")
    write(run / "validation/summary.json", f'{{"step": 20, {part}}}')
    page = raytrain_jobs.report(run, out=tmp_path / "page.html").out.read_text()
    assert "Best validation, at step 20" in page
    assert "<h2>Details</h2>" not in page


@pytest.mark.parametrize("kind", ["missing", "folder", "binary", "below a file", "too long", "link loop"])
def test_a_bad_path_is_a_mistake_of_the_input_in_every_command(kind, trained, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    (tmp_path / "link loop").symlink_to("link loop")
    write(tmp_path / "binary", bytes(range(256)))
    path = {"below a file": "binary/x", "too long": "x" * 300}.get(kind, kind)
    calls = [[command, path] for command in ("train", "check", "drill", "tune", "eval", "report")]
    calls += [
        ["submit", path, "--dry-run"],
        ["init", "counting", path],
        ["predict", path, ".", "--out", "out"],
        ["predict", trained("counting"), path, "--out", "out"],
        ["export", path, "--format", "onnx", "--out", "out"],
    ]
    for arguments in calls:
        status, said = fails(capsys, *arguments)
        assert (status, path[:40] in said) == (2, True), (arguments, said)
