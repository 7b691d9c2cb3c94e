"""The processes that handlers start, under `jobkit worker`."""

import os
import signal
import sys

import psutil
import pytest

from jobkit_core import JobKit
from tests.support.apps.demanding import RECORDS, Convert, Pooled, TimedConvert
from tests.support.apps.jobs import names, pids, release
from tests.support.kits import PATIENCE, eventually
from tests.support.processes import Process, family, is_gone
from tests.support.stores import only_on

pytestmark = only_on("sqlite")
APP = {"app": "demanding:kit", "lease": 3600}


@pytest.fixture
def client(url, closing):
    return closing(JobKit(url=url, records=RECORDS)).jobs


@pytest.fixture(autouse=True)
def _end_converters():
    yield
    release("convert")


@pytest.mark.parametrize("is_supervised", [True, False])
def test_a_forked_child_ends_on_sigterm(start_worker, start_lone_worker, client, is_supervised):
    ids = client.enqueue_many([Pooled()] * 4)
    start_worker(**APP) if is_supervised else start_lone_worker(app="demanding")
    assert [client.wait(each, PATIENCE).result for each in ids] == [[10, -signal.SIGTERM]] * 4


def test_a_retry_starts_only_once_the_subprocess_of_the_attempt_that_timed_out_is_gone(start_worker, client):
    job_id = client.enqueue(TimedConvert())
    start_worker(shutdown_timeout=1, **APP)
    eventually(lambda: len(names("started")) == 2)
    assert is_gone(pids("converting")[0])
    assert client.wait(job_id, PATIENCE).error.type == "JobTimeout"
    assert all(map(is_gone, pids("converting")))


def test_a_subprocess_in_a_session_of_its_own_ends_with_its_killed_worker(start_worker, client):
    client.enqueue(Convert(own_session=True))
    start_worker(**APP)
    (converter,) = eventually(lambda: pids("converting"))
    os.kill(pids("started")[0], signal.SIGKILL)
    eventually(lambda: len(names("started")) == 2)
    assert is_gone(converter)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_descendant_outlives_the_supervisor(start_worker, client, number):
    job_id = client.enqueue(Convert(own_session=True))
    supervisor = start_worker(shutdown_timeout=0.1, **APP)
    eventually(lambda: pids("converting"))
    descendants = family(supervisor.pid)
    supervisor.send_signal(number)
    eventually(lambda: all(is_gone(each.pid) for each in descendants), timeout=30)
    assert (client.get(job_id).state, client.get(job_id).attempts) == ("enqueued", 0)


def test_a_signal_to_every_process_uses_no_retry(start_worker, client):
    job_id = client.enqueue(Convert())
    supervisor = start_worker(**APP)
    eventually(lambda: pids("converting"))
    for process in reversed(family(supervisor.pid)):
        process.terminate()
    supervisor.finish()
    info = client.get(job_id)
    assert (info.state, info.attempts, info.error) == ("enqueued", 0, None)
    assert "CalledProcessError" in info.history[-1].reason


def test_ctrl_c_leaves_a_subprocess_its_grace(start_worker, client):
    job_id = client.enqueue(Convert())
    supervisor = start_worker(**APP)
    eventually(lambda: pids("converting"))
    os.killpg(supervisor.pid, signal.SIGINT)
    eventually(lambda: "is stopping" in supervisor.output)
    release("convert")
    supervisor.finish()
    assert client.get(job_id).state == "succeeded"


def test_as_pid_1_the_supervisor_reaps_orphans_and_ends_descendants(url, client, tmp_path):
    client.enqueue(Convert())
    worker = f"exec {sys.executable} -m jobkit_core --app tests.support.apps.demanding:kit worker"
    command = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "sh", "-c", f"sleep 3600 & {worker}"]
    container = Process(command, tmp_path / "container.log", {"JOBKIT_URL": url, "JOBKIT_SHUTDOWN_TIMEOUT": "0.1"})
    try:
        eventually(lambda: pids("converting") or container.poll() is not None)
        if container.poll() is not None and container.output.startswith("unshare:"):
            pytest.skip(container.output)
        (init,) = psutil.Process(container.pid).children()
        (stranger,) = [each for each in init.children() if each.name() == "sleep"]
        (converter,) = [each for each in init.children(recursive=True) if "convert" in each.cmdline()]
        stranger.kill()
        converter.parent().kill()
        eventually(lambda: not psutil.pid_exists(stranger.pid) and not psutil.pid_exists(converter.pid), timeout=30)
        init.terminate()
        container.finish()
    finally:
        container.kill_with_children()
        container.stdin.close()
