"""An action changes only the jobs that its question counted."""

import os
import pty
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.kits import PATIENCE, Task, fail, states
from tests.support.processes import ROOT
from tests.support.stores import on_durable_stores, only_on


@pytest.fixture
def asked(url):
    """Runs the block while the command waits for its answer, then agrees. Yields a list that gets the report."""

    @contextmanager
    def while_asking(question, *arguments):
        ours, theirs = pty.openpty()
        command = [sys.executable, "-m", "jobkit_core", "--url", url, *arguments]
        pipes = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, **pipes) as process:
            os.close(theirs)
            try:
                shown, report = b"", []
                while b"[y/N]" not in shown and (chunk := process.stderr.read1()):
                    shown += chunk
                assert question in shown.decode()
                yield report
                os.write(ours, b"y\n")
                report.append(process.communicate(timeout=PATIENCE)[0].decode().strip())
            finally:
                process.kill()
                os.close(ours)

    return while_asking


@on_durable_stores
def test_jobs_that_fail_while_the_question_is_open_are_not_deleted(make_kit, asked):
    kit = make_kit(fail, defaults={"retries": 0})
    older = kit.jobs.enqueue_many([Task()] * 2, delay=3600)
    kit.jobs.enqueue(Task())
    kit.drain(raise_errors=False)
    with asked("Delete 1 job?", "delete", "--state", "failed") as report:
        newer = kit.jobs.enqueue_many([Task()] * 3)
        kit.drain(scheduled=True, raise_errors=False)
    assert report == ["Deleted 1 job."]
    assert {job.id for job in kit.jobs.find()} == {*older, *newer}


@only_on("sqlite")
def test_a_cancel_follows_counted_jobs_that_move_on_and_spares_the_rest(make_kit, asked):
    kit = make_kit(fail, defaults={"retries": 1, "retry_delays": [3600]})
    moves_on, ends, revived = (kit.jobs.enqueue(Task()) for _ in range(3))
    kit.jobs.cancel(revived)
    with asked("Cancel 2 jobs?", "cancel", "--all") as report:
        kit.jobs.delete(ends)
        kit.drain(raise_errors=False)
        kit.jobs.retry(revived)
        new = kit.jobs.enqueue(Task())
    assert states(kit.jobs, moves_on, revived, new) == ["cancelled", "enqueued", "enqueued"]
    assert report == ["Cancelled 1 job. 1 job had changed meanwhile."]
