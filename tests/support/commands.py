"""Running the command line as a user does, and watching what it starts."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

TIMEOUT_SECONDS = 400


class Command:
    def __init__(self, *arguments, env=None, cwd=None, program=(sys.executable, "-m", "captionry_jobs")):
        self._marker = uuid.uuid4().hex
        self._directory = tempfile.TemporaryDirectory()
        self._out, self._err = (Path(self._directory.name) / name for name in ("out", "err"))
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                list(map(str, [*program, *arguments])),
                stdout=out,
                stderr=err,
                cwd=cwd,
                # SPT_NOENV keeps Ray's workers from overwriting their environment with their title.
                env=os.environ | (env or {}) | {"SPT_NOENV": "1", "STARTED_BY_TEST": self._marker},
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def processes(self):
        """The command and all that it started, orphans included."""
        alive = psutil.process_iter(["environ", "status"])
        return [p for p in alive if (p.info["environ"] or {}).get("STARTED_BY_TEST") == self._marker]

    def named(self, title):
        """Ray's processes have their actor's class in their title."""
        matches = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                matches += [process] if title in " ".join(process.cmdline()) else []
        return matches

    def wait_for(self, text):
        self.wait_until(lambda: text in self.stdout + self.stderr)

    def wait_until(self, condition, pause=0.05):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert self.process.poll() is None, self.stdout + self.stderr
            assert time.monotonic() < deadline, self.stdout + self.stderr
            time.sleep(pause)

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def finish(self, status=0):
        """Also checks that nothing outlives the command."""
        with self:
            assert self.process.wait(TIMEOUT_SECONDS) == status, self.stdout + self.stderr
            survivors = psutil.wait_procs(self.processes(), timeout=20)[1]
            assert not survivors, survivors
        assert "Traceback" not in self.stderr
        return self


def captionry(*arguments, status=0, **options):
    return Command(*arguments, **options).finish(status)
