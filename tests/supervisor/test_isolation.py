import time
from pathlib import Path

import pytest

from jobkit_core import ConfigurationError, JobKit, job
from tests.support.apps.isolated import HANDLERS, RECORDS, Alone, AsyncAlone, ConvertAlone, TimedAlone
from tests.support.apps.jobs import Held, Quick, names, pids, release
from tests.support.kits import PATIENCE, eventually
from tests.support.processes import family, is_gone
from tests.support.stores import on_durable_stores, on_memory, only_on

APP = "isolated:kit"
on_sqlite = only_on("sqlite")


@pytest.fixture
def client(url, closing):
    return closing(JobKit(url=url, records=RECORDS)).jobs


@on_durable_stores
def test_attempts_share_one_process_while_it_is_healthy_and_no_other_job_runs_there(start_worker, client):
    ids = client.enqueue_many([Alone(), Quick(), Alone("raise"), AsyncAlone()])
    start_worker("--burst", "--concurrency", "1", app=APP).finish()
    first, quick, failed, last = map(client.get, ids)
    assert {first.result, last.result} == set(pids("started")) != {quick.result}
    assert (len(set(pids("started"))), failed.attempts, failed.error.type) == (1, 2, "LookupError")
    assert "in act" in failed.error.traceback


@on_sqlite
def test_a_death_or_a_timeout_is_a_failed_attempt_and_touches_no_other_job(start_worker, client):
    neighbour, dies, hangs = client.enqueue_many([Held(), Alone("exit"), TimedAlone("hang")])
    start_worker(app=APP)
    died, hung = client.wait(dies, PATIENCE), client.wait(hangs, PATIENCE)
    assert (died.attempts, died.error.message) == (2, "The job's process ended with the exit code 3.")
    assert (hung.attempts, hung.error.type) == (2, "JobTimeout")
    assert all(map(is_gone, pids("started", "hang")))
    release("held")
    assert (client.wait(neighbour, PATIENCE).attempts, names("started").count("held")) == (1, 1)


@on_sqlite
def test_a_cancel_kills_the_process_and_its_descendants_and_keeps_what_it_reported(start_worker, client):
    hangs, converts = client.enqueue_many([Alone("hang"), ConvertAlone(own_session=True)])
    start_worker(app=APP)
    eventually(lambda: pids("converting") and client.get(hangs).progress)
    assert [client.cancel(each) and client.wait(each, PATIENCE).state for each in (hangs, converts)] == [
        "cancelled"
    ] * 2
    assert all(map(is_gone, pids("started") + pids("converting")))
    assert "about to hang" in client.get(hangs).history[-1].logs[0]


@on_sqlite
def test_an_isolated_attempt_enqueues_and_saves_checkpoints(start_worker, client):
    job_id = client.enqueue(Alone("resume"))
    start_worker("--burst", app=APP).finish()
    assert client.get(client.get(job_id).result).state == "succeeded"


@on_sqlite
def test_a_stop_hands_an_isolated_job_back_and_leaves_no_process(start_worker, client):
    job_id = client.enqueue(ConvertAlone())
    supervisor = start_worker(app=APP, shutdown_timeout=0.1)
    eventually(lambda: pids("converting"))
    descendants = family(supervisor.pid)
    supervisor.terminate()
    supervisor.finish()
    eventually(lambda: all(is_gone(each.pid) for each in descendants))
    assert (client.get(job_id).state, client.get(job_id).attempts) == ("enqueued", 0)


@on_sqlite
def test_an_outage_while_its_process_starts_costs_a_job_nothing(spawn, client, url):
    Path("mine.py").write_text(
        "import os\nfrom jobkit_core import StoreUnavailable\nfrom tests.support.apps.isolated import kit\n"
        "store, outages = kit.runtime.store, [StoreUnavailable('away')] * 3\nnow = store.now\n"
        "def away():\n    if outages:\n        raise outages.pop()\n    return now()\n"
        "if os.path.exists('imported'):\n    store.now = away\nopen('imported', 'w').close()\n"
    )
    job_id = client.enqueue(Alone())
    spawn("-m", "jobkit_core", "-A", "mine:kit", "worker", "--burst", url=url).finish()
    assert (client.get(job_id).state, client.get(job_id).attempts) == ("succeeded", 1)


def test_other_workers_leave_it_in_its_queue_and_drain_runs_it_in_place(make_kit, caplog):
    kit = make_kit(handlers=HANDLERS)
    alone, quick = kit.jobs.enqueue_many([Alone(), Quick()])
    kit.worker().run(burst=True)
    assert (kit.jobs.get(alone).state, kit.jobs.get(quick).state) == ("enqueued", "succeeded")
    assert "wait for `jobkit worker`" in caplog.text
    kit.drain()
    assert kit.jobs.get(alone).result == kit.jobs.get(quick).result


@on_memory
def test_a_bad_value_is_refused(url):
    with pytest.raises(ConfigurationError, match="isolate must be True or False"):
        job(isolate="process")


@on_sqlite
def test_a_stop_signal_that_reaches_the_isolated_process_first_uses_no_retry(start_worker, client):
    job_id = client.enqueue(Alone("terminate"))
    supervisor = start_worker(app=APP)
    eventually(lambda: pids("started") and is_gone(pids("started")[0]))
    time.sleep(0.3)  # the worker sees the death first, and gives no sign of that
    supervisor.terminate()
    supervisor.finish()
    assert (client.get(job_id).state, client.get(job_id).attempts) == ("enqueued", 0)


@on_sqlite
def test_at_a_stop_a_thread_that_runs_on_loses_its_job_only_once_its_process_has_ended(start_worker, client):
    job_id = client.enqueue(Held())
    supervisor = start_worker(app=APP, shutdown_timeout=0.1)
    eventually(lambda: pids("started"))
    supervisor.terminate()
    assert f"[{supervisor.pid}] WARNING jobkit: Rescued 1 jobs" in supervisor.finish()
    assert (client.get(job_id).state, client.get(job_id).attempts) == ("enqueued", 0)
