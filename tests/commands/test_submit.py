import pytest

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.config.text_files import dump_yaml
from tests.support import free_port, write


def test_only_the_package_the_job_and_the_modules_it_needs_are_sent(tiny_job, tmp_path):
    write(tmp_path / "parcel_a/__init__.py", "")
    write(tmp_path / "parcel_a/nets.py", "import torch\nfrom . import blocks\ndef make(job):\n    import parcel_b\n")
    for name in ("parcel_a/blocks.py", "parcel_b.py", "parcel_a/unused.py", "parcel_a/weights.pt", ".env", "notes.py"):
        write(tmp_path / name, "")
    job = tiny_job("segmentation") | {"model": {"factory": "parcel_a.nets:make"}}
    additions = write(tmp_path / "env.yaml", "pip: [einops]\nenv_vars: {NCCL_DEBUG: INFO}")
    result = raytrain_jobs.submit(
        write(tmp_path / "job.yaml", dump_yaml(job)), "name=a; rm -rf `x`", runtime_env=additions, dry_run=True
    )
    own = {name for name in result.files if not name.startswith("raytrain_jobs/")}
    assert own == {"job.yaml", "parcel_a/__init__.py", "parcel_a/nets.py", "parcel_a/blocks.py", "parcel_b.py"}
    assert {"raytrain_jobs/__main__.py", "raytrain_jobs/reports/page.html"} < set(result.files)
    assert (result.entrypoint, result.job["name"]) == ("python -m raytrain_jobs train job.yaml", "a; rm -rf `x`")
    assert result.submission_id.startswith("a-rm-rf-x-")
    assert (result.runtime_env["pip"], result.runtime_env["env_vars"]["NCCL_DEBUG"]) == (["einops"], "INFO")


@pytest.mark.parametrize(
    ("additions", "sentence"),
    [
        ("env_vars: {AWS_SECRET_ACCESS_KEY: hunter2}", r"env_vars\.AWS_SECRET_ACCESS_KEY .* looks like a secret"),
        ("env_vars: {AZURE_STORAGE_KEY: hunter2}", "looks like a secret"),
        ("env_vars: {HF_TOKEN: hunter2}", "looks like a secret"),
        ("pip: ['x @ https://me:hunter2@example.invalid/x.whl']", "looks like a secret"),
        ("working_dir: .", "sets working_dir"),
        ("pipp: [x]", "has pipp, which Ray does not know"),
    ],
)
def test_bad_additions_are_refused_without_showing_secrets(toy_job, tmp_path, additions, sentence):
    with pytest.raises(InputError, match=sentence) as refusal:
        raytrain_jobs.submit(toy_job, runtime_env=write(tmp_path / "env.yaml", additions), dry_run=True)
    assert "hunter2" not in str(refusal.value)


def test_the_job_and_the_address_are_checked_first(toy_job, s3_server):
    for address, sentence in [
        (None, "--address is missing"),
        ("127.0.0.1:6379", "give the head's dashboard"),
        (f"127.0.0.1:{free_port()}", "No Ray job server answers"),
        (f"http://{s3_server.endpoint}", "is not Ray's job server"),
    ]:
        with pytest.raises(InputError, match=sentence):
            raytrain_jobs.submit(toy_job, address=address)
    with pytest.raises(InputError, match=r"did you mean train\.steps"):
        raytrain_jobs.submit(toy_job, "train.stepz=1", dry_run=True)


def test_a_searchs_modules_and_the_trackers_address_go_along(tiny_job, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:9")
    write(tmp_path / "parcel_loss.py", "def make(job): ...")
    job = tiny_job("counting") | {"tune": {"space": {"loss.factory": {"grid": ["parcel_loss:make"]}}}}
    result = raytrain_jobs.submit(write(tmp_path / "job.yaml", job), "run.trackers=[mlflow]", tune=True, dry_run=True)
    assert "parcel_loss.py" in result.files
    assert result.runtime_env["env_vars"]["MLFLOW_TRACKING_URI"] == "http://127.0.0.1:9"
