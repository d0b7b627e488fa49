"""Runs an rlray command as a job on a Ray cluster, through the Jobs API."""

import contextlib
import json
import logging
import os
import re
import secrets
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient
from ray.runtime_env import RuntimeEnv

from rlray.cluster.job_context import SECRETS_KEY, SUBMITTED_FROM
from rlray.cluster.package import Package
from rlray.errors import RunError, UserError
from rlray.host import environment

logger = logging.getLogger(__name__)
REQUEST_TIMEOUT = 300
# A job goes on without us, so a broken connection is tried for this long.
PATIENCE = 300
# What Ray says in a job's log, from Python and from C++, short of an error.
_RAYS_OWN = re.compile(
    r"Running entrypoint for job |[\d-]+ [\d:,]+\s+INFO \w+\.py:\d+ -- |\[[\d-]+ [\d:,]+ [IW] \d+ \d+\] \w+\.cc:\d+: "
)


class _Client(JobSubmissionClient):
    def _do_request(self, method: str, endpoint: str, **options: Any) -> Any:
        return super()._do_request(method, endpoint, timeout=(10, REQUEST_TIMEOUT), **options)

    def leave(self, key: str, values: dict[str, str]) -> None:
        """Puts values in the head's memory, from where the job takes them. Ray would record `env_vars`."""
        response = self._do_request("PUT", f"/api/packages/gcs/{key}", data=json.dumps(values).encode())
        if not response.ok:
            self._raise_error(response)
        self.keep(key)

    def keep(self, key: str) -> None:
        """Asking for a package has Ray hold it for ten minutes and then remove it, should the job never start."""
        self._do_request("GET", f"/api/packages/gcs/{key}")


class Jobs:
    def __init__(self, address: str) -> None:
        self.address = address = (address if "://" in address else f"http://{address}").rstrip("/")
        if not address.startswith(("http://", "https://")):
            raise UserError(f"--address is the Ray dashboard's, as in http://127.0.0.1:8265, not {address}")
        for handler in logging.getLogger("ray").handlers:  # The client's own loggers set themselves to INFO.
            handler.setLevel(logging.ERROR)
        # Ray's client would let these variables win over the address that it is given.
        with self._reporting(), environment(RAY_API_SERVER_ADDRESS=address):
            self._client = _Client(address, headers={"Authorization": f"Bearer {token}"} if (token := _token()) else {})

    def submit(
        self,
        arguments: Sequence[str],
        package: Package,
        texts: dict[str, str],
        runtime_env: dict[str, Any],
        secret_values: dict[str, str],
        grace: float,
    ) -> str:
        """Starts `rlray ARGUMENTS` in the package, and gives the job's id. A stopped job has `grace` s to end."""
        job = f"rlray-{arguments[0]}-{time.strftime('%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        variables = {SUBMITTED_FROM: os.getcwd(), "RAY_JOB_STOP_WAIT_TIME_S": str(round(grace))}
        if secret_values:
            variables[SECRETS_KEY] = f"_rlray_{secrets.token_hex(16)}.zip"
        with tempfile.TemporaryDirectory() as folder, self._reporting():
            package.write(archive := Path(folder, "rlray.zip"), texts)
            settings: dict[str, Any] = runtime_env | {"working_dir": str(archive)}
            settings["env_vars"] = variables | (runtime_env.get("env_vars") or {})
            try:
                RuntimeEnv(**settings)
            except (ValueError, TypeError) as error:
                raise UserError(f"--runtime-env: {error}") from None
            if secret_values:
                self._client.leave(variables[SECRETS_KEY], secret_values)
            # With `exec`, the signal of `ray job stop` does not end a shell first, which would end the job.
            entrypoint = shlex.join(["exec", "python", "-m", "rlray", *arguments])
            return self._client.submit_job(entrypoint=entrypoint, submission_id=job, runtime_env=settings)

    def follow(self, job: str, show: Callable[[str], None]) -> int:
        """Shows the job's output as it comes, and gives its exit status."""
        shown, heard = 0, time.monotonic()
        while True:
            try:
                info = self._client.get_job_info(job)  # Asked first, so that the log of an ended job is whole.
                log = self._client.get_job_logs(job)
                key = (info.runtime_env or {}).get("env_vars", {}).get(SECRETS_KEY)
                if key and info.status == JobStatus.PENDING:
                    self._client.keep(key)
            except (requests.RequestException, RuntimeError) as error:
                if time.monotonic() - heard > PATIENCE:
                    raise RunError(f"No answer from {self.address} about {job} in {PATIENCE} s: {error}") from None
                time.sleep(2)
                continue
            ended, heard = info.status.is_terminal(), time.monotonic()
            end = len(log) if ended else log.rfind("\n") + 1
            for line in log[shown:end].splitlines():
                if not _RAYS_OWN.match(line):
                    show(line)
            shown = max(shown, end)
            if ended:
                break
            time.sleep(0.5 + len(log) / 2**18)  # The API gives the whole log each time.
        if info.status == JobStatus.SUCCEEDED:
            return 0
        if info.driver_exit_code in (1, 2):  # It has said why itself.
            return info.driver_exit_code
        reason = (info.message or "").partition(", last available logs")[0].strip()
        raise RunError(f"The job {job} was stopped" if info.status == JobStatus.STOPPED else f"{job} failed: {reason}")

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            problem = "refuses the token" if _token() else "wants a token"
            raise UserError(f"{self.address} {problem}. Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH.") from None
        except (ConnectionError, requests.RequestException):
            raise UserError(f"No Ray dashboard answers at {self.address}") from None
        except (RuntimeError, ValueError) as error:
            raise UserError(f"{self.address} did not take the job: {str(error).strip().splitlines()[-1]}") from None


def _token() -> str:
    """Looked for where Ray looks, but also without RAY_AUTH_MODE."""
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token.strip()
    named = os.environ.get("RAY_AUTH_TOKEN_PATH")
    try:
        return Path(named or Path.home() / ".ray" / "auth_token").read_text().strip()
    except OSError as error:
        if named:
            raise UserError(f"Cannot read RAY_AUTH_TOKEN_PATH={named}: {error.strerror}") from None
        return ""
