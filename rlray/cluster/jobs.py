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
from ray.job_submission import JobDetails, JobStatus
from ray.runtime_env import RuntimeEnv

from rlray.cluster.job_context import SECRETS_KEY
from rlray.cluster.package import Package
from rlray.cluster.ray_internals import JobClient
from rlray.config.paths import SUBMITTED_FROM
from rlray.errors import RunError, UserError
from rlray.host import environment

# A job goes on without its submitter, so a broken connection is tried again for this long.
RECONNECT_SECONDS = 300
# The entry of a job's metadata that names its run.
_RUN_KEY = "rlray.run"
# The lines short of an error that Ray itself adds to a job's log, from Python and from C++.
_RAY_LOG_LINE = re.compile(
    r"Running entrypoint for job |[\d-]+ [\d:,]+\s+INFO \w+\.py:\d+ -- |\[[\d-]+ [\d:,]+ [IW] \d+ \d+\] \w+\.cc:\d+: "
)


class Jobs:
    """The jobs of the cluster whose dashboard is at `address`."""

    def __init__(self, address: str) -> None:
        if "://" not in address:
            address = f"http://{address}"
        self.address = address.rstrip("/")
        if not self.address.startswith(("http://", "https://")):
            raise UserError(f"--address is the Ray dashboard's, as in http://127.0.0.1:8265, not {self.address}")
        for handler in logging.getLogger("ray").handlers:  # The client's own loggers set themselves to INFO.
            handler.setLevel(logging.ERROR)
        token = _auth_token()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        # Ray's client would let environment variables win over the address that it is given.
        with self._as_user_errors(), environment(RAY_API_SERVER_ADDRESS=self.address):
            self._client = JobClient(self.address, headers=headers)

    def submit(
        self,
        arguments: Sequence[str],
        package: Package,
        texts: dict[str, str],
        runtime_env: dict[str, Any],
        secret_values: dict[str, str],
        grace: float,
        run: str | None = None,
    ) -> str:
        """Starts `rlray ARGUMENTS` in the package, and returns the job's id.

        `texts` are further files for the package, by name. A job that is stopped has `grace` seconds to end.
        `run` is the run that the job trains, under which `newest_for` finds it.
        """
        job_id = f"rlray-{arguments[0]}-{time.strftime('%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        variables = {SUBMITTED_FROM: os.getcwd(), "RAY_JOB_STOP_WAIT_TIME_S": str(round(grace))}
        if secret_values:
            variables[SECRETS_KEY] = f"_rlray_{secrets.token_hex(16)}.zip"
        with tempfile.TemporaryDirectory() as folder, self._as_user_errors():
            archive = Path(folder, "rlray.zip")
            package.write(archive, texts)
            settings: dict[str, Any] = runtime_env | {"working_dir": str(archive)}
            settings["env_vars"] = variables | (runtime_env.get("env_vars") or {})
            try:
                RuntimeEnv(**settings)
            except (ValueError, TypeError) as error:
                raise UserError(f"--runtime-env: {error}") from None
            if secret_values:  # Ray would record them if they were in `env_vars`.
                self._client.put_package(variables[SECRETS_KEY], json.dumps(secret_values).encode())
            # With `exec`, the signal of `ray job stop` does not end a shell first, which would end the job.
            entrypoint = shlex.join(["exec", "python", "-m", "rlray", *arguments])
            metadata = {_RUN_KEY: run} if run else None
            return self._client.submit_job(
                entrypoint=entrypoint, submission_id=job_id, runtime_env=settings, metadata=metadata
            )

    def newest_for(self, run: str) -> tuple[str | None, bool]:
        """Returns the id of the last job that was submitted to train a run, and whether it has yet to end."""
        with self._as_user_errors():
            jobs = [job for job in self._client.list_jobs() if (job.metadata or {}).get(_RUN_KEY) == run]
        if not jobs:
            return None, False
        # A second job for a folder is refused, and ends while the first goes on.
        newest = max(jobs, key=lambda job: (not job.status.is_terminal(), job.start_time or 0))
        return newest.submission_id, not newest.status.is_terminal()

    def stop(self, job_id: str, wait: bool) -> None:
        """Sends a job's driver SIGTERM, upon which it writes a checkpoint. With `wait`, returns once it has ended."""
        with self._as_user_errors():
            self._client.stop_job(job_id)
            while wait and not self._client.get_job_status(job_id).is_terminal():
                time.sleep(1)

    def log_lines(self, job_id: str) -> list[str]:
        _, log = self._fetch(job_id)
        return [line for line in log.splitlines() if not _RAY_LOG_LINE.match(line)]

    def follow(self, job_id: str, show: Callable[[str], None]) -> int:
        """Shows the job's output as it comes, and returns its exit status."""
        shown = 0
        while True:
            info, log = self._fetch(job_id)
            ended = info.status.is_terminal()
            end = len(log) if ended else log.rfind("\n") + 1
            for line in log[shown:end].splitlines():
                if not _RAY_LOG_LINE.match(line):
                    show(line)
            shown = max(shown, end)
            if ended:
                return _exit_status(job_id, info)
            time.sleep(0.5 + len(log) / 2**18)  # The API sends the full log each time.

    def _fetch(self, job_id: str) -> tuple[JobDetails, str]:
        """Returns the job's details and its log. Also keeps the secrets of a job that is still waiting to start."""
        deadline = time.monotonic() + RECONNECT_SECONDS
        while True:
            try:
                info = self._client.get_job_info(job_id)  # Asked first, so that the log of an ended job is complete.
                log = self._client.get_job_logs(job_id)
                secrets_key = (info.runtime_env or {}).get("env_vars", {}).get(SECRETS_KEY)
                if secrets_key and info.status == JobStatus.PENDING:
                    self._client.renew_package(secrets_key)
                return info, log
            except (requests.RequestException, RuntimeError) as error:
                if time.monotonic() > deadline:
                    raise RunError(
                        f"No answer from {self.address} about {job_id} in {RECONNECT_SECONDS} s: {error}"
                    ) from None
                time.sleep(2)

    @contextlib.contextmanager
    def _as_user_errors(self) -> Iterator[None]:
        """Turns the errors of Ray's client into messages that say what to do."""
        try:
            yield
        except AuthenticationError:
            problem = "refuses the token" if _auth_token() else "wants a token"
            raise UserError(f"{self.address} {problem}. Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH.") from None
        except (ConnectionError, requests.RequestException):
            raise UserError(f"No Ray dashboard answers at {self.address}") from None
        except (RuntimeError, ValueError) as error:
            raise UserError(f"{self.address} did not take the job: {str(error).strip().splitlines()[-1]}") from None


def _exit_status(job_id: str, info: JobDetails) -> int:
    """The status of an ended job's rlray command. Raises RunError if something else ended the job."""
    if info.status == JobStatus.SUCCEEDED:
        return 0
    if info.driver_exit_code in (1, 2):  # The command has said why itself.
        return info.driver_exit_code
    if info.status == JobStatus.STOPPED:
        raise RunError(f"The job {job_id} was stopped")
    reason = (info.message or "").partition(", last available logs")[0].strip()
    raise RunError(f"{job_id} failed: {reason}")


def _auth_token() -> str:
    """The cluster's token, or an empty string. It is looked for where Ray looks, but also without RAY_AUTH_MODE."""
    if os.environ.get("RAY_AUTH_TOKEN"):
        return os.environ["RAY_AUTH_TOKEN"].strip()
    named_path = os.environ.get("RAY_AUTH_TOKEN_PATH")
    try:
        return Path(named_path or Path.home() / ".ray" / "auth_token").read_text().strip()
    except OSError as error:
        if named_path:
            raise UserError(f"Cannot read RAY_AUTH_TOKEN_PATH={named_path}: {error.strerror}") from None
        return ""
