"""Real processes, and the files through which a test talks to the jobs in them."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.kits import PATIENCE

ROOT = Path(__file__).parents[2]


class Process(subprocess.Popen):
    def __init__(self, arguments, log, variables, cwd=None):
        self._log = log
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1", **variables}
        with log.open("w") as output:
            super().__init__(
                arguments,
                env=environment,
                cwd=cwd,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                text=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def finish(self, expected=0):
        assert self.wait(PATIENCE * 2) == expected, self.output
        return self.output

    def kill_with_children(self):
        """As when its container is killed."""
        for process in family(self.pid) if self.poll() is None else ():
            with suppress(psutil.Error):
                process.kill()
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()


def family(pid):
    """A process and its descendants."""
    with suppress(psutil.NoSuchProcess):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def spawn(tmp_path):
    """Starts `python ARGUMENTS` in the test's folder. Keywords are `JOBKIT_` settings."""
    started = []

    def start(*arguments, env=None, cwd=None, **settings):
        variables = {f"JOBKIT_{name.upper()}": str(value) for name, value in settings.items()}
        log = tmp_path / f"process{len(started)}.log"
        started.append(Process([sys.executable, *map(str, arguments)], log, {**variables, **(env or {})}, cwd))
        return started[-1]

    yield start
    for process in started:
        process.kill_with_children()
        process.stdin.close()
        print(f"--- {process.args}\n{process.output[-5000:]}")


@pytest.fixture
def start_worker(spawn, url):
    """Starts `jobkit worker`. The process is the supervisor, and jobs run in its children."""

    def start(*arguments, app="plain:kit", **settings):
        command = ("-m", "jobkit_core", "--app", f"tests.support.apps.{app}", "worker", *arguments)
        return spawn(*command, **{"url": url, **settings})

    return start


@pytest.fixture
def start_lone_worker(spawn, url):
    """Starts `kit.worker().run()` in a process that nothing supervises."""

    def start(burst=False, app="plain", **settings):
        program = f"from tests.support.apps.{app} import kit; kit.worker().run({burst})"
        return spawn("-c", program, url=url, **settings)

    return start


@pytest.fixture
def client(url, closing):
    """A manager for the jobs of `tests.support.apps`. Its kit runs none."""
    from jobkit_core import JobKit
    from tests.support.apps.jobs import RECORDS

    return closing(JobKit(url=url, records=RECORDS)).jobs
