"""Native code that holds the interpreter lock, and processes that are killed, under `jobkit worker`."""

import os
import signal
from pathlib import Path

import pytest

from jobkit_core import JobKit
from tests.support.apps.demanding import RECORDS, Gathering, LockingNative, Native, OutOfMemory, TimedNative
from tests.support.apps.jobs import Held, Quick, names, pids, release
from tests.support.kits import PATIENCE, eventually
from tests.support.processes import is_gone
from tests.support.stores import only_on

APP = "demanding:kit"
on_sqlite = only_on("sqlite")


@pytest.fixture
def client(url, closing):
    return closing(JobKit(url=url, records=RECORDS)).jobs


@on_sqlite
def test_a_timeout_holds_against_native_code_and_costs_its_neighbour_nothing(start_worker, client):
    neighbour, native = client.enqueue_many([Held(), TimedNative(3600, after=("held",))])
    supervisor = start_worker(app=APP, shutdown_timeout=1)
    info = client.wait(native, 40)
    assert (info.error.type, names("started").count("native")) == ("JobTimeout", 1)
    release("held")
    assert client.wait(neighbour, PATIENCE).attempts == 1
    assert "went silent" not in str(client.get(neighbour).history)
    assert "in native" in supervisor.output


@only_on("redis")
def test_it_also_holds_if_another_worker_is_the_rescuer(spawn, url, client, make_kit):
    Path("mine.py").write_text(
        "import os, time\nfrom tests.support.apps.demanding import kit\n"
        "while os.path.exists('ledger'):\n    time.sleep(1)  # the replacement never gets to work\n"
    )
    job_id = client.enqueue(TimedNative(3600))
    spawn("-m", "jobkit_core", "-A", "mine:kit", "worker", url=url, lease=4, shutdown_timeout=1)
    with make_kit(handlers=[], records=RECORDS, lease=4).worker():
        assert client.wait(job_id, 40).error.type == "JobTimeout"


@on_sqlite
def test_of_several_overdue_jobs_only_the_one_that_holds_the_lock_times_out(start_worker, client):
    innocent, guilty = client.enqueue_many([TimedNative(0, "innocent"), TimedNative(3600, after=("innocent",))])
    start_worker(app=APP, shutdown_timeout=1)
    assert client.wait(guilty, 40).error.type == "JobTimeout"
    assert client.wait(innocent, PATIENCE).state == "succeeded"


@only_on("postgres", "redis")  # a stalled process may hold SQLite's write lock
def test_a_native_call_of_several_leases_runs_once_and_is_reported(start_worker, client, make_kit):
    job_id = client.enqueue(Native(12))
    with make_kit(handlers=[], lease=3).worker():
        supervisor = start_worker(app=APP, lease=4)
        info = client.wait(job_id, PATIENCE)
    assert (info.state, len(info.history), names("started")) == ("succeeded", 3, ["native"])
    assert "has been stalled" in supervisor.output


@on_sqlite
def test_a_stalled_process_that_holds_up_every_writer_is_killed(start_worker, client, url):
    job_id = client.enqueue(LockingNative(url.removeprefix("sqlite:///")))
    supervisor = start_worker(app=APP, store_timeout=2)
    assert client.wait(job_id, 40).attempts == 1
    assert "hold a lock in the store" in supervisor.output


@only_on("redis")
def test_a_cancel_ends_a_native_call(start_worker, client):
    job_id = client.enqueue(Native(3600))
    start_worker(app=APP, shutdown_timeout=1)
    (pid,) = eventually(lambda: pids("started"))
    client.cancel(job_id)
    assert (client.wait(job_id, 40).state, is_gone(pid)) == ("cancelled", True)


@on_sqlite
def test_a_stop_ends_a_native_call_with_its_grace_and_hands_the_job_back(start_worker, client):
    job_id = client.enqueue(Native(3600))
    supervisor = start_worker(app=APP, shutdown_timeout=1)
    eventually(lambda: names("started"))
    supervisor.terminate()
    assert supervisor.wait(40) == 0
    assert (client.get(job_id).state, client.get(job_id).attempts, client.workers()) == ("enqueued", 0, [])


@only_on("redis")
def test_a_suspended_process_loses_its_lease(start_worker, client, make_kit):
    job_id = client.enqueue(Held())
    start_worker(app=APP, lease=2)
    os.kill(eventually(lambda: pids("started"))[0], signal.SIGSTOP)
    with make_kit(handlers=[], lease=2).worker():
        eventually(lambda: client.get(job_id).state == "enqueued")


@on_sqlite
def test_the_neighbours_of_a_job_that_kills_its_process_run_side_by_side(start_worker, client):
    culprit = client.enqueue(OutOfMemory(3), priority=-1)
    neighbours = client.enqueue_many([Gathering(3, culprit)] * 3)
    start_worker(app=APP)
    assert client.wait(culprit, PATIENCE).error.type == "WorkerCrashed"
    assert client.wait(client.enqueue(Quick()), PATIENCE).state == "succeeded"
    assert [client.wait(each, PATIENCE).state for each in neighbours] == ["succeeded"] * 3
    assert names("started") == ["culprit"] * 5


@on_sqlite
def test_with_no_supervisor_they_are_cleared_once_it_has_failed(start_lone_worker, client, make_kit):
    culprit = client.enqueue(OutOfMemory(3), priority=1)
    neighbours = client.enqueue_many([Gathering(3, culprit)] * 3)
    for _ in range(5):
        start_lone_worker(app="demanding", lease=1).finish(-signal.SIGKILL)
    with make_kit(handlers=[], lease=2).worker():
        assert client.wait(culprit, PATIENCE).state == "failed"
    start_lone_worker(app="demanding")
    assert [client.wait(each, 30).state for each in neighbours] == ["succeeded"] * 3


@on_sqlite
def test_a_kill_after_a_stop_has_begun_is_not_the_jobs_crash(start_worker, client, make_kit):
    job_id = client.enqueue(Held())
    supervisor = start_worker(app=APP, lease=2)
    eventually(lambda: names("started"))
    supervisor.terminate()
    eventually(lambda: client.workers()[0].stopping, timeout=15)
    supervisor.kill_with_children()
    with make_kit(handlers=[], lease=2).worker():
        eventually(lambda: client.get(job_id).state == "enqueued")
    assert "shut down" in client.get(job_id).history[-1].reason
