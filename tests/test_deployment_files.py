"""The files in cluster/, which cannot be run here."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import resources

import jsonschema
import pytest
import yaml

from raytrain_jobs import __version__
from raytrain_jobs.cli.arguments import app
from raytrain_jobs.config.loading import read_job
from raytrain_jobs.tasks import build_task
from tests.support import REPOSITORY

CLUSTER = REPOSITORY / "cluster"


def read(path):
    return yaml.load(path.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def closed(schema):
    if isinstance(schema, list):
        return list(map(closed, schema))
    if not isinstance(schema, dict):
        return schema
    is_object = (
        schema.get("type") == "object"
        and "properties" in schema
        and "x-kubernetes-preserve-unknown-fields" not in schema
    )
    return {key: closed(value) for key, value in schema.items()} | (
        {"additionalProperties": False} if is_object else {}
    )


@pytest.mark.parametrize("kind", ["rayjob", "raycluster"])
def test_kuberay_files_fit_the_operators_schema(shared, kind):
    versions = read(shared / f"reference/kuberay/ray.io_{kind}s.yaml")["spec"]["versions"]
    schema = closed(next(version for version in versions if version["name"] == "v1")["schema"]["openAPIV3Schema"])
    text = (CLUSTER / f"{kind}.yaml").read_text()
    jsonschema.Draft4Validator(schema).validate(yaml.safe_load(text))
    with pytest.raises(jsonschema.ValidationError, match="maxReplica"):
        jsonschema.Draft4Validator(schema).validate(yaml.safe_load(text.replace("maxReplicas", "maxReplica")))


def test_the_launcher_file_fits_rays_schema():
    schema = json.loads((resources.files("ray") / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(read(CLUSTER / "aws.yaml"), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(read(CLUSTER / "aws.yaml") | {"max_worker": 1}, schema)


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_scripts_pass_shellcheck():
    subprocess.run(["shellcheck", *CLUSTER.glob("*.sh"), REPOSITORY / ".ci/run"], check=True)


def test_each_entrypoint_names_a_real_command_and_a_job_that_loads():
    lines = [read(CLUSTER / "rayjob.yaml")["spec"]["entrypoint"].removeprefix("python -m raytrain_jobs ")]
    for name in ("raycluster.yaml", "aws.yaml"):
        lines += re.findall(r"(?m)^# raytrain-jobs (.*)", (CLUSTER / name).read_text())
    slurm = (CLUSTER / "slurm.sh").read_text()
    lines.append(re.search(r"-m raytrain_jobs (\w+)", slurm)[1] + re.search(r"sbatch cluster/slurm.sh(.*)", slurm)[1])
    assert len(lines) == 4
    for line in lines:
        _, bound, _ = app.parse_args(shlex.split(line), exit_on_error=False)
        job, *overrides = bound.args
        assert build_task(read_job(REPOSITORY / job.removeprefix("/app/"), overrides)).job.task == "segmentation"


def test_each_version_is_the_pinned_one_and_the_image_copies_real_files():
    pinned = re.search(r"(?m)^ray==(.*)", (REPOSITORY / "constraints.txt").read_text())[1]
    for name in ("rayjob.yaml", "raycluster.yaml", "aws.yaml", "Dockerfile"):
        text = (CLUSTER / name).read_text()
        assert set(re.findall(r'(?:rayVersion: "|ray\[\w+\]==)([\d.]+)', text)) == {pinned}
        assert set(re.findall(r"raytrain-jobs:(\d[\d.]+)", text)) == {__version__}
    torch = re.search(r"(?m)^torch==(.*)", (REPOSITORY / "constraints.txt").read_text())[1]
    assert f"Ray {pinned}, and torch {torch} " in (CLUSTER / "Dockerfile").read_text()
    copied = [
        name
        for line in re.findall(r"(?m)^COPY (.*)", (CLUSTER / "Dockerfile").read_text())
        for name in line.split()[:-1]
    ]
    assert copied
    assert all((REPOSITORY / name).exists() for name in copied)


@pytest.mark.parametrize("kind", ["rayjob", "raycluster"])
def test_a_gpu_pool_has_the_label_that_its_command_asks_for_and_time_to_save(kind):
    text, spec = (CLUSTER / f"{kind}.yaml").read_text(), read(CLUSTER / f"{kind}.yaml")["spec"]
    (group,) = spec.get("rayClusterSpec", spec)["workerGroupSpecs"]
    pod = group["template"]["spec"]
    variables = {variable["name"]: variable["value"] for variable in pod["containers"][0]["env"]}
    assert 60 <= int(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]) < pod["terminationGracePeriodSeconds"]
    assert re.search(r"run\.label_selector\.pool=(\S+)", text)[1] == group["labels"]["pool"]


def test_a_spot_notice_sends_the_node_sigterm():
    asked = []

    class Metadata(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"secret")

        def do_GET(self):
            asked.append((self.path, self.headers["X-aws-ec2-metadata-token"]))
            self.send_response(200 if len(asked) > 1 else 404)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Metadata) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        node = ["sh", "-c", "trap 'exit 7' TERM; for _ in $(seq 300); do sleep 0.1; done"]
        script = [sys.executable, CLUSTER / "spot_notice.py", f"http://127.0.0.1:{server.server_port}/latest"]
        assert subprocess.run([*script, *node]).returncode == 7
        server.shutdown()
    assert asked == [("/latest/meta-data/spot/instance-action", "secret")] * 2
