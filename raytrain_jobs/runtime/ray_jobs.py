"""The Ray Jobs API, with plain messages for what goes wrong."""

import asyncio
import copy
import logging
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import ray
import requests
from ray.job_submission import JobDetails, JobSubmissionClient
from ray.runtime_env import RuntimeEnv

from raytrain_jobs.config.loading import has_credentials
from raytrain_jobs.engine.background import in_background
from raytrain_jobs.errors import InputError, RunError, explained
from raytrain_jobs.runtime.process import environment

log = logging.getLogger(__name__)
_ANSWER_SECONDS = 15
_RECONNECT_SECONDS = 120
_POLL_SECONDS = 0.25
_ERRAND = "raytrain-jobs-"


class Submission(NamedTuple):
    id: str
    status: str
    """PENDING, RUNNING, SUCCEEDED, STOPPED or FAILED."""
    exit_code: int | None
    message: str
    metadata: dict[str, str]
    runtime_env: dict[str, Any]

    @classmethod
    def of(cls, job: JobDetails) -> "Submission":
        told = (job.message or "", job.metadata or {}, job.runtime_env or {})
        return cls(job.submission_id, job.status.value, job.driver_exit_code, *told)

    @property
    def has_ended(self) -> bool:
        return self.status not in ("PENDING", "RUNNING")


def check_runtime_env(values: dict[str, Any]) -> None:
    for key in values.keys() - RuntimeEnv.known_fields:
        raise InputError(f"--runtime-env has {key}, which Ray does not know; use pip, env_vars or the like.")
    with explained((TypeError, ValueError, ImportError), "--runtime-env is not valid", "correct it"):
        RuntimeEnv(**{key: value for key, value in values.items() if key != "py_modules"})


def job_server(address: str | None, may_lack: bool = False) -> str:
    given = (address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS") or "").rstrip("/")
    if may_lack and not given:
        return "http://HEAD:8265"
    if has_credentials(given if "://" in given else f"http://{given}"):
        raise InputError("--address holds credentials; give the token in RAY_AUTH_TOKEN.")
    if not re.match(r"https?://\w|\S+:\d+$", given) or re.match(r"ray://|.*:6379$", given):
        problem = f"is {given!r}" if given else "is missing"
        fix = "give the head's dashboard, such as http://HEAD:8265, or set RAY_ADDRESS to it"
        raise InputError(f"--address {problem}; {fix}.")
    return given if "://" in given else f"http://{given}"


def _authorisation() -> dict[str, str]:
    """The token, from where Ray itself would take it."""
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token")).expanduser()
    token = os.environ.get("RAY_AUTH_TOKEN") or (file.read_text() if file.is_file() else "")
    if not token.strip().isprintable() or not token.isascii():
        raise InputError("RAY_AUTH_TOKEN has characters that no token has; copy it again.")
    return {"Authorization": f"Bearer {token.strip()}"} if token.strip() else {}


class Jobs:
    def __init__(self, address: str) -> None:
        self._address, headers = address, _authorisation()
        self.ray_version = self._check_cluster(headers)
        # Ray's client prefers these variables to its argument, and refuses to start without a token of its own.
        with environment({"RAY_API_SERVER_ADDRESS": address, "RAY_AUTH_MODE": "disabled"}):
            self._client = JobSubmissionClient(address, headers=headers)

    def _check_cluster(self, headers: dict[str, str]) -> str:
        fix = "give the address of the head's dashboard, such as http://HEAD:8265"
        try:
            answer = requests.get(f"{self._address}/api/version", headers=headers, timeout=_ANSWER_SECONDS)
            if answer.status_code in (401, 403):
                raise self._token_error("refuses your token" if headers else "needs a token")
            version = str(answer.json()["ray_version"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"What answers at {self._address} is not Ray's job server; {fix}.") from error
        except requests.RequestException as error:
            raise InputError(f"No Ray job server answers at {self._address}; {fix}.") from error
        return version

    def _token_error(self, problem: str) -> InputError:
        return InputError(f"The cluster at {self._address} {problem}; set RAY_AUTH_TOKEN to the cluster's.")

    @contextmanager
    def _asking(self, failure: str) -> Iterator[None]:
        try:
            with _without_chatter():
                yield
        except ray.exceptions.AuthenticationError as error:
            raise self._token_error("refuses your token") from error
        except (RuntimeError, ValueError, OSError) as error:
            cause = str(error).rstrip(". \n").rpartition("\n")[2][:300]  # the end of the server's traceback
            raise InputError(f"{failure}: {cause}") from error

    def submit(
        self, submission_id: str, entrypoint: str, runtime_env: dict[str, Any], metadata: dict[str, str] | None = None
    ) -> None:
        # With this, a .gitignore above the staging folder cannot leave files out.
        with self._asking("The cluster did not take the job"), environment({"RAY_RUNTIME_ENV_IGNORE_GITIGNORE": "1"}):
            own = copy.deepcopy(runtime_env)  # Ray puts the addresses of its uploads into it
            self._client.submit_job(
                entrypoint=entrypoint, submission_id=submission_id, runtime_env=own, metadata=metadata
            )

    def submissions(self) -> list[Submission]:
        """Newest first, without helper jobs."""
        with self._asking("The cluster does not list its jobs"):
            jobs = [
                job for job in self._client.list_jobs() if job.submission_id and _ERRAND not in (job.metadata or {})
            ]
        return [Submission.of(job) for job in sorted(jobs, key=lambda job: -(job.start_time or 0))]

    def submission(self, submission_id: str) -> Submission:
        with self._asking(f"The cluster does not describe {submission_id}"):
            return Submission.of(self._client.get_job_info(submission_id))

    def log(self, submission_id: str) -> str:
        with self._asking(f"The cluster does not give the log of {submission_id}"):
            return self._client.get_job_logs(submission_id)

    def stop(self, submission_id: str) -> None:
        """Sends SIGTERM, and does not wait."""
        with self._asking(f"The cluster does not stop {submission_id}"):
            self._client.stop_job(submission_id)

    def wait(self, submission_id: str) -> Submission:
        while not (submission := self.submission(submission_id)).has_ended:
            time.sleep(_POLL_SECONDS)
        return submission

    @contextmanager
    def helper_job(self, purpose: str, entrypoint: str, runtime_env: dict[str, Any]) -> Iterator[str]:
        """A short job, which is stopped if it is still going. Yields its id.

        It stays in the cluster's list: one that is deleted as it ends comes back there as failed.
        """
        self.submit(
            identity := f"{_ERRAND}{purpose}-{uuid.uuid4().hex[:12]}", entrypoint, runtime_env, {_ERRAND: purpose}
        )
        try:
            yield identity
        finally:
            with suppress(InputError):
                if not self.submission(identity).has_ended:
                    self.stop(identity)

    def follow(self, submission_id: str, show: Callable[[str], None]) -> Submission:
        """Shows the log in whole lines until the job ends, also across a lost connection."""
        shown, heard_at, part = 0, time.monotonic(), ""

        def take(text: str) -> None:
            nonlocal shown, part
            lines, newline, part = (part + text).rpartition("\n")
            shown += len(text)
            show(lines + newline)

        async def tail() -> None:
            nonlocal heard_at
            seen = 0
            async for text in self._client.tail_job_logs(submission_id):
                take(text[max(0, shown - seen) :])
                seen, heard_at = seen + len(text), time.monotonic()

        while True:
            try:
                with _without_chatter():
                    in_background(lambda: asyncio.run(tail())).result()  # a notebook's thread already has an event loop
                submission, heard_at = Submission.of(self._client.get_job_info(submission_id)), time.monotonic()
                if submission.has_ended:
                    take(self._client.get_job_logs(submission_id)[shown:])
                    show(part)
                    return submission
            except (OSError, RuntimeError, aiohttp.ClientError) as error:
                if time.monotonic() - heard_at > _RECONNECT_SECONDS:
                    problem = f"The cluster at {self._address} no longer answers."
                    raise RunError(f"{problem} The job may still be running.") from error
                log.warning("The connection to the cluster is lost; trying again.")
            time.sleep(1)


@contextmanager
def _without_chatter() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(before)
