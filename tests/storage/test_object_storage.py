"""Run folders in a bucket of an S3 server on loopback."""

import logging
import time
import uuid

import boto3
import pytest
import torch
from moto.server import ThreadedMotoServer
from safetensors.torch import load

import raytrain_jobs
from raytrain_jobs import InputError, RunError
from raytrain_jobs.runtime.ray_session import environment
from raytrain_jobs.storage import lock
from raytrain_jobs.storage.folder import RunFolder
from tests.support import FAKE_AWS, before_step, train_until, weights


@pytest.fixture(scope="module")
def endpoint():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with environment(FAKE_AWS):
        yield "{}:{}".format(*server.get_host_and_port())
    server.stop()


class Bucket:
    def __init__(self, endpoint):
        self.name, self.client = uuid.uuid4().hex, boto3.client("s3", "us-east-1", endpoint_url=f"http://{endpoint}")
        self.client.create_bucket(Bucket=self.name)
        self.uri = f"s3://{self.name}/my runs?endpoint_override={endpoint}&scheme=http&region=us-east-1"

    def objects(self):
        return [entry["Key"] for entry in self.client.list_objects_v2(Bucket=self.name).get("Contents", [])]

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=f"my runs/{key}")["Body"].read()


@pytest.fixture
def bucket(endpoint, toy_job, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.2)
    return Bucket(endpoint)


def test_a_run_in_a_bucket_resumes_evaluates_and_is_set_aside(bucket, toy_job):
    unbroken, remote = raytrain_jobs.train(toy_job), f"run.storage={bucket.uri}"
    train_until(5, toy_job, remote, "run.checkpoint_every=2")
    result = raytrain_jobs.train(toy_job, remote)
    torch.testing.assert_close(load(bucket.read("toy/weights/last.safetensors")), weights(unbroken.run), rtol=0, atol=0)
    assert raytrain_jobs.eval(result.run, weights="last").metrics == unbroken.metrics
    assert sum(key.endswith("manifest.json") for key in bucket.objects()) == 2
    assert not any(key.endswith(".lease") for key in bucket.objects())
    raytrain_jobs.train(toy_job, remote, "seed=1", fresh=True)
    assert sum(key.endswith("weights/best.safetensors") for key in bucket.objects()) == 2


def test_ray_stores_checkpoints_in_a_bucket(ray_cluster, bucket, toy_job):
    unbroken, remote = (
        raytrain_jobs.train(toy_job, "train.exact=true"),
        (f"run.storage={bucket.uri}", "train.exact=true"),
    )
    raytrain_jobs.train(toy_job, *remote, "run.workers=2", "run.checkpoint_every=4")
    torch.testing.assert_close(load(bucket.read("toy/weights/last.safetensors")), weights(unbroken.run), rtol=0, atol=0)
    assert sum(key.endswith("manifest.json") for key in bucket.objects()) == 2
    assert b"Traceback" not in bucket.read("toy/logs/train.log")


def test_a_live_lease_is_refused_and_renewed(bucket, toy_job, monkeypatch):
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 2)
    with lock.locked(RunFolder.at(bucket.uri).child("toy")):
        time.sleep(3)
        with pytest.raises(InputError, match=r"held by another driver.*--take-over"):
            raytrain_jobs.train(toy_job, f"run.storage={bucket.uri}")


@pytest.mark.parametrize(("age", "take_over"), [(1, True), (61, False)])
def test_a_dead_drivers_lease_is_taken_over_or_expires(bucket, toy_job, age, take_over):
    RunFolder.at(bucket.uri).write_json(".toy.lease", {"holder": "dead", "renewed": time.time() - age})
    assert raytrain_jobs.train(toy_job, f"run.storage={bucket.uri}", take_over=take_over).step == 12


def test_a_driver_that_is_taken_over_stops_without_saving(bucket, toy_job):
    def rival():
        with lock.locked(RunFolder.at(bucket.uri).child("toy"), take_over=True):
            time.sleep(1)

    with before_step(3, rival), pytest.raises(RunError, match="Another driver has taken this run over"):
        raytrain_jobs.train(toy_job, f"run.storage={bucket.uri}")
    assert not any("step-" in key for key in bucket.objects())


def test_a_missing_bucket_and_credentials_in_the_uri_are_refused(bucket, toy_job):
    with pytest.raises(InputError, match=r"run\.storage is s3://nowhere/.* cannot be written"):
        raytrain_jobs.train(toy_job, f"run.storage={bucket.uri.replace(bucket.name, 'nowhere')}")
    with pytest.raises(InputError, match=r"^run\.storage holds credentials"):
        raytrain_jobs.train(toy_job, f"run.storage={bucket.uri.replace('//', '//key:secret@')}")
