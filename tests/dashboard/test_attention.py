"""The overview, `status` and `doctor` report jobs and workers that need `jobkit worker`."""

import threading
from dataclasses import replace

from jobkit_core import Access
from jobkit_core.admin.diagnostics import needs_attention
from jobkit_core.settings import WorkerSettings
from tests.cli.conftest import invoke
from tests.support.apps.isolated import Alone
from tests.support.kits import PATIENCE, Task, do_nothing, eventually, handler_for
from tests.support.stores import only_on

on_sqlite = only_on("sqlite")


def kinds(kit):
    return [each.kind for each in needs_attention(kit.runtime.admin)]


def levels(url, code):
    return {each["topic"]: each["level"] for each in invoke("--url", url, "doctor", "--json", code=code)["checks"]}


@on_sqlite
def test_a_deep_backlog_of_isolated_jobs_asks_for_jobkit_worker(mount, url):
    kit, browser = mount(url=url, handlers=[handler_for(Task), handler_for(Alone)])
    kit.jobs.enqueue_many([Alone()] * 2100)
    assert kinds(kit) == ["unserved_queue", "isolated_job"]
    with kit.worker():
        assert kinds(kit) == ["isolated_job"]
        attention = browser.get("/").part("attention")
        assert "If it has isolate=True, start `jobkit worker`" in " ".join(
            invoke("--url", url, "doctor", code=1).split()
        )
    assert "Start `jobkit worker`" in attention.text and attention.all("a", href="/ops/jobs?name=Alone")


@on_sqlite
def test_an_isolated_job_that_a_worker_can_take_is_not_reported(make_kit):
    kit = make_kit(handlers=[handler_for(Alone)])
    kit.jobs.enqueue(Alone())
    kit.runtime.build_worker(WorkerSettings(name="supervised"), run_isolated=do_nothing).lease.beat()
    assert kinds(kit) == []


@on_sqlite
def test_a_job_that_shutdowns_keep_interrupting_is_reported_once(mount, url):
    started = threading.Semaphore(0)

    def run(job, ctx):
        started.release()
        eventually(lambda: ctx.cancelled)

    kit, browser = mount(run, url=url, shutdown_timeout=0)
    job_id = kit.jobs.enqueue(Task())
    for _ in range(3):
        assert "interrupted_job" not in kinds(kit)
        with kit.worker():
            assert started.acquire(timeout=PATIENCE)
        eventually(lambda: kit.jobs.get(job_id).state == "enqueued")
    attention = browser.get("/").part("attention")
    assert "3 shutdowns in a row" in attention.text and len(attention.all("a", href=f"/ops/jobs/{job_id}")) == 1
    assert levels(url, code=1)["interrupted_job"] == "problem"


@on_sqlite
def test_a_stalled_worker_is_a_warning_until_its_own_next_heartbeat(mount, url, viewer):
    kit, browser = mount(url=url, lease=3600)
    runtime = kit.runtime
    lease = runtime.build_worker(WorkerSettings(name="stuck")).lease
    lease.beat()
    runtime.workers.renew_stalled(lease.owner, False)
    runtime.store.swap([replace(each, due_at=each.due_at - 10_000_000) for each in runtime.store.read("worker")])
    assert f"Worker {lease.owner} has been stalled" in browser.get("/").part("attention").text
    assert levels(url, code=0)["stalled_worker"] == "warning"
    viewer.access = Access(tenant="acme")
    assert not browser.get("/").all(id="attention")
    lease.beat()
    assert kinds(kit) == []
