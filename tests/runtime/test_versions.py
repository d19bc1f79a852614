"""Other versions of Ray and of the libraries, as far as that shows without them."""

import ast
import re
from dataclasses import replace
from importlib import metadata

import pytest

import raytrain_jobs
from raytrain_jobs import InputError
from raytrain_jobs.commands.code_packaging import code_files, libraries_imported
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.runtime import node_survey, ray_features
from raytrain_jobs.runtime.requirements import Installed, Needs, install_command
from raytrain_jobs.tasks import build_task
from tests.runtime.ray_internals import move_everything
from tests.support import REPOSITORY, write

PRIVATE = re.compile(r"\bray\.([\w.]*\.)?(_(?!_)|core\.generated|v2\.)")
UNDOCUMENTED = {"get_storage", "train_run_context", "get_live_trials", "ray_bootstrap_config"}


def private_names(source):
    tree = ast.parse(source)
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    names = [f"{node.module}.{alias.name}" for node in imports for alias in node.names]
    found = {match[0] for match in PRIVATE.finditer("\n".join([source, *names]))}
    if re.search(r"(?m)^\s*(import|from) ray\b", source):
        others = (
            node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"
        )
        found |= {node.attr for node in others if re.match(r"_(?!_)", node.attr)}
    return found | {name for name in UNDOCUMENTED if name in source}


def test_only_the_compatibility_module_names_a_private_part_of_ray():
    files = [path for folder in ("raytrain_jobs", "jobs", "benchmarks") for path in (REPOSITORY / folder).rglob("*.py")]
    assert [path.name for path in files if private_names(path.read_text())] == ["ray_compat.py"]
    for line in ("from ray import _raylet", "from ray.train.v2.api import x", "import ray\nhandle._actor_id"):
        assert private_names(line)


def test_no_private_ray_starts_if_it_cannot_be_kept_off_the_network(toy_job, monkeypatch):
    from raytrain_jobs.runtime.ray_cluster import private_settings

    move_everything(monkeypatch)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "hunter2")
    with pytest.raises(InputError, match="set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0, RAY_AUTH_MODE=token") as refusal:
        private_settings().__enter__()
    assert "hunter2" not in str(refusal.value)


def test_what_an_older_ray_lacks_is_named_with_the_version_that_has_it(toy_job, monkeypatch, caplog):
    ray_features.warn_without_preemption_notices("2.58.0")
    assert not caplog.text
    ray_features.warn_without_preemption_notices("2.57.1")
    assert "Preemption notices need Ray 2.58 and the cluster runs 2.57.1" in caplog.text
    monkeypatch.setattr("ray.__version__", "2.54.1")
    with pytest.raises(InputError, match=r"elastic workers need Ray 2\.55 and the cluster runs 2\.54\.1"):
        raytrain_jobs.train(toy_job, "run.workers=[1, 2]")


def test_a_nodes_libraries_are_compared_with_what_the_job_needs(toy_job):
    job = build_task(read_job(toy_job, ["run.trackers=[wandb]"])).job
    needs = Needs.of(job, modules=["yaml", "no_such_module"])
    here = Installed(**node_survey.installed(needs.distributions, needs.modules))
    assert here.versions["torch"] == metadata.version("torch")
    assert needs.lacking(here)[0] == ["no_such_module, which your code imports, is missing"]

    versions = here.versions | {"torch": "2.9.0a0+145a3a7", "opencv-python": "4.11.0.86", "numpy": "1.24.4"}
    for name in ("opencv-python-headless", "wandb"):
        del versions[name]
    problems, wanted = replace(needs, modules=["yaml"]).lacking(Installed("3.10.12", versions, []))
    assert problems == [
        "Python is 3.10.12, and the job needs >=3.11",
        "numpy is 1.24.4, and the job needs >=1.26.4",
        "wandb is missing",
        "yaml, which your code imports, is missing",
    ]
    assert install_command(wanted) == "pip install 'numpy>=1.26.4' 'wandb>=0.20' PyYAML"
    assert not {"optuna", "onnx", "pytest"} & set(needs.distributions)


def test_only_libraries_that_the_users_code_cannot_do_without_are_needed(tmp_path, monkeypatch):
    source = (
        "import os, einops.layers\nfrom kornia import x\nimport needs_b\ntry:\n    import apex\nfinally:\n    pass\n"
    )
    write(tmp_path / "needs_a.py", source)
    write(tmp_path / "needs_b.py", "import raytrain_jobs.extend\nimport lpips\ndef f():\n    import late\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert libraries_imported(code_files({"task": "needs_a:Task"})) == {"einops", "kornia", "lpips"}


@pytest.mark.parametrize(("name", "own"), [("rendering", set()), ("splats", {"numba"}), ("clip", {"open-clip-torch"})])
def test_a_node_needs_a_models_own_libraries_only_for_that_model(tiny_job, name, own):
    needed = set(Needs.of(build_task(tiny_job(name)).job).distributions)
    assert needed & {"av", "numba", "gsplat", "open-clip-torch", "torch"} == {"torch", *own}


def test_a_cluster_is_asked_for_rasterio_only_by_a_job_that_reads_windows(tiny_job):
    assert [
        "rasterio" in Needs.of(build_task(tiny_job(name)).job).distributions for name in ("segmentation", "windows")
    ] == [False, True]
