"""Running commands as jobs on a cluster, through Ray's Jobs API."""

import asyncio
import contextlib
import datetime
import logging
import os
import shlex
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from captionry.storage.uris import refuse_credentials
from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import get_first_line
from captionry_jobs.runtime.cluster import build_runtime_env
from captionry_jobs.runtime.overrides import override_environment
from captionry_jobs.runtime.ray_internals import JOB_CLIENT_LOGGER_NAMES

_ENTRYPOINT_PREFIX = "python -m captionry_jobs "
_POLL_INTERVAL_SECONDS = 1
_STOPPED_EXIT_CODE = 130


class JobClient:
    """A client of the dashboard at `address`. With `RAY_AUTH_MODE=token`, Ray sends its token with every request."""

    def __init__(self, address: str | None = None) -> None:
        from ray.job_submission import JobSubmissionClient

        for name in JOB_CLIENT_LOGGER_NAMES:
            logging.getLogger(name).setLevel(logging.WARNING)
        address = address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS") or ""
        refuse_credentials(address)
        if not address.startswith(("http://", "https://")):
            raise CaptionryError("Give --address the cluster's dashboard, as in http://127.0.0.1:8265.")
        self.address = address
        # Ray gives the environment variables precedence over the `address` argument.
        with self._translate_errors(), override_environment({"RAY_API_SERVER_ADDRESS": address}):
            self._client = JobSubmissionClient(address)

    def submit(self, argv: Sequence[str], files: Mapping[str, str] | None = None) -> str:
        """Start `captionry ARGV`, and return the job's id.

        `files` maps paths such as "recipes/custom.yaml" to texts, which are added to the shipped configs. They cannot
        go in the job's working directory, which Ray replaces when a second node on the same machine starts the job.
        No environment variable is sent, because anyone who can list jobs could read it.
        """
        for argument in argv:
            refuse_credentials(argument)
        with tempfile.TemporaryDirectory() as directory, self._translate_errors():
            configs = shutil.copytree(str(resources.files("captionry_configs")), Path(directory, "captionry_configs"))
            for name, text in (files or {}).items():
                (configs / name).write_text(text, "utf-8")
            return self._client.submit_job(
                entrypoint=_ENTRYPOINT_PREFIX + shlex.join(argv),
                submission_id=f"captionry-{uuid.uuid4().hex[:10]}",
                runtime_env=build_runtime_env(configs),
            )

    def follow(self, job_id: str, write: Callable[[str], object]) -> int:
        """Pass the job's log to `write` until the job ends, and return its exit code."""

        async def stream_logs() -> None:
            async for text in self._client.tail_job_logs(job_id):
                write(text)

        self.get_status(job_id)  # raises for an unknown job
        with self._translate_errors():
            asyncio.run(stream_logs())
        status = self._wait_until_ended(job_id)  # a proxy may have closed the log stream early
        if status["status"] == "failed" and not status["exit_code"]:
            reason = get_first_line(RuntimeError(status["message"]))
            raise CaptionryError(f"Ray could not run the job {job_id}: {reason}")
        if status["status"] == "stopped":
            return _STOPPED_EXIT_CODE
        exit_code = status["exit_code"] or 0
        return 128 - exit_code if exit_code < 0 else exit_code  # a shell reports signal N as 128 + N

    def get_logs(self, job_id: str) -> str:
        self.get_status(job_id)  # raises for an unknown job
        with self._translate_errors():
            return self._client.get_job_logs(job_id)

    def get_status(self, job_id: str) -> dict[str, Any]:
        with self._translate_errors(job_id):
            return _describe_job(self._client.get_job_info(job_id))

    def list_jobs(self) -> list[dict[str, Any]]:
        """Return the status of each Captionry job, oldest first."""
        with self._translate_errors():
            all_jobs = self._client.list_jobs()
        jobs = [job for job in all_jobs if job.submission_id and job.entrypoint.startswith(_ENTRYPOINT_PREFIX)]
        return [_describe_job(job) for job in sorted(jobs, key=lambda job: job.start_time or 0)]

    def stop(self, job_id: str) -> dict[str, Any]:
        """Stop the job, and return its status once it has ended."""
        with self._translate_errors(job_id):
            self._client.stop_job(job_id)
        return self._wait_until_ended(job_id)

    def _wait_until_ended(self, job_id: str) -> dict[str, Any]:
        while True:
            status = self.get_status(job_id)
            if status["has_ended"]:
                return status
            time.sleep(_POLL_INTERVAL_SECONDS)

    @contextlib.contextmanager
    def _translate_errors(self, job_id: str | None = None) -> Iterator[None]:
        from ray.exceptions import AuthenticationError

        try:
            yield
        except BrokenPipeError:
            raise
        except AuthenticationError as error:
            raise CaptionryError(
                f"The cluster at {self.address} refuses this request's token. Set RAY_AUTH_MODE=token, and "
                "RAY_AUTH_TOKEN to the cluster's."
            ) from error
        except (OSError, RuntimeError) as error:
            if job_id and "status code 404" in str(error):
                raise CaptionryError(
                    f"There is no job {job_id} at {self.address}. See `captionry jobs list`."
                ) from error
            raise CaptionryError(f"Cannot use Ray's Jobs API at {self.address} ({get_first_line(error)}).") from error


def _describe_job(job: Any) -> dict[str, Any]:
    return {
        "id": job.submission_id,
        "status": job.status.value.lower(),
        "has_ended": job.status.is_terminal(),
        "exit_code": job.driver_exit_code,
        "started": datetime.datetime.fromtimestamp((job.start_time or 0) // 1000).astimezone().isoformat(" "),
        "command": job.entrypoint.removeprefix(_ENTRYPOINT_PREFIX),
        "message": job.message,
    }
