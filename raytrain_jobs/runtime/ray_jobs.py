"""The Ray Jobs API, with plain messages for what goes wrong."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import ray
import requests
from ray.job_submission import JobSubmissionClient
from ray.runtime_env import RuntimeEnv

from raytrain_jobs.errors import InputError, RunError, explained
from raytrain_jobs.runtime.process import environment, in_background

log = logging.getLogger(__name__)
_ANSWER_SECONDS = 15
_RECONNECT_SECONDS = 120


class Ending(NamedTuple):
    status: str
    exit_code: int | None
    message: str


def check_runtime_env(values: dict[str, Any]) -> None:
    for key in values.keys() - RuntimeEnv.known_fields:
        raise InputError(f"--runtime-env has {key}, which Ray does not know; use pip, env_vars or the like.")
    with explained((TypeError, ValueError, ImportError), "--runtime-env is not valid", "correct it"):
        RuntimeEnv(**{key: value for key, value in values.items() if key != "py_modules"})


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
        self._check_cluster(headers)
        # Ray's client prefers these variables to its argument, and refuses to start without a token of its own.
        with environment({"RAY_API_SERVER_ADDRESS": address, "RAY_AUTH_MODE": "disabled"}):
            self._client = JobSubmissionClient(address, headers=headers)

    def _check_cluster(self, headers: dict[str, str]) -> None:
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
        if version.split(".")[:2] != ray.__version__.split(".")[:2]:
            problem = f"The cluster runs Ray {version}, and this package needs {ray.__version__}"
            raise InputError(f"{problem}; install that on its nodes.")

    def _token_error(self, problem: str) -> InputError:
        return InputError(f"The cluster at {self._address} {problem}; set RAY_AUTH_TOKEN to the cluster's.")

    def submit(self, submission_id: str, entrypoint: str, runtime_env: dict[str, Any]) -> None:
        try:
            # With this, a .gitignore above the staging folder cannot leave files out.
            with environment({"RAY_RUNTIME_ENV_IGNORE_GITIGNORE": "1"}), _without_chatter():
                self._client.submit_job(entrypoint=entrypoint, submission_id=submission_id, runtime_env=runtime_env)
        except ray.exceptions.AuthenticationError as error:
            raise self._token_error("refuses your token") from error
        except (RuntimeError, ValueError, OSError) as error:
            cause = str(error).strip().splitlines()[-1][:300]
            raise InputError(f"The cluster did not take the job: {cause}") from error

    def follow(self, submission_id: str, show: Callable[[str], None]) -> Ending:
        """Shows the log until the job ends, also across a lost connection."""
        shown, heard_at = 0, time.monotonic()

        async def tail() -> None:
            nonlocal shown, heard_at
            seen = 0
            async for text in self._client.tail_job_logs(submission_id):
                show(text[max(0, shown - seen) :])
                seen += len(text)
                shown, heard_at = max(shown, seen), time.monotonic()

        while True:
            try:
                with _without_chatter():
                    in_background(lambda: asyncio.run(tail())).result()  # a notebook's thread already has an event loop
                info, heard_at = self._client.get_job_info(submission_id), time.monotonic()
                if info.status.is_terminal():
                    show(self._client.get_job_logs(submission_id)[shown:])
                    return Ending(info.status.value, info.driver_exit_code, info.message or "")
            except (OSError, RuntimeError, aiohttp.ClientError) as error:
                if time.monotonic() - heard_at > _RECONNECT_SECONDS:
                    problem = f"The cluster at {self._address} no longer answers."
                    raise RunError(f"{problem} The job may still be running.") from error
                log.warning("The connection to the cluster is lost; trying again.")
            time.sleep(1)


@contextmanager
def _without_chatter() -> Iterator[None]:
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
