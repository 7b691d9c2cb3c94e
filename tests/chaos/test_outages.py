import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from flask import Flask

from jobkit_core import JobKit, StoreUnavailable
from jobkit_fastapi import JobKit as FastAPIKit
from jobkit_flask import JobKit as FlaskKit
from tests.chaos.servers import empty_store
from tests.support.kits import PATIENCE, Task, eventually, handler_for
from tests.support.proxy import Proxy

LEASE = 2


@pytest.fixture(scope="module", params=["postgres", "redis", "mysql"])
def own_store(request):
    with empty_store(request.param) as store:
        yield store


@pytest.fixture
def server(own_store):
    return own_store[1]


@pytest.fixture
def proxy(server):
    with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def settings(own_store, proxy, request):
    return {"url": proxy.route(own_store[0]), "namespace": f"n{abs(hash(request.node.name))}"}


def restart_three_times(server):
    for _ in range(3):
        server.stop("fast")
        server.start()


def stay_away_past_the_lease(server):
    server.kill()
    time.sleep(2 * LEASE)
    server.start()


@pytest.mark.parametrize("outage", [restart_three_times, stay_away_past_the_lease])
def test_workers_resume_after_an_outage_and_start_no_running_job_again(server, settings, closing, outage):
    started, proceed = [], threading.Event()

    def run(job, ctx):
        started.append(job.name)
        return job.name != "running" or proceed.wait(3 * PATIENCE)

    one, other = (closing(JobKit(handlers=[handler_for(Task, run)], lease=LEASE, **settings)) for _ in range(2))
    with one.worker(), other.worker():
        running = one.jobs.enqueue(Task("running"))
        eventually(lambda: started)
        delayed = one.jobs.enqueue(Task("delayed"), delay=0.5)
        outage(server)
        one.jobs.wait(one.jobs.enqueue(Task("after two more leases"), delay=2 * LEASE), PATIENCE)
        proceed.set()
        assert [one.jobs.wait(job_id, PATIENCE).state for job_id in (running, delayed)] == ["succeeded"] * 2
    assert started == ["running", "delayed", "after two more leases"]


def test_every_caller_gives_up_on_a_store_that_stops_answering(proxy, settings, closing):
    kit = closing(JobKit(records=[Task], store_timeout=1, **settings))
    kit.jobs.enqueue(Task())
    proxy.freeze()
    calls = [lambda: kit.jobs.enqueue(Task()), lambda: asyncio.run(kit.async_jobs.enqueue(Task())), kit.jobs.count]
    with ThreadPoolExecutor(9) as pool:
        errors = [waiting.exception(10) for waiting in [pool.submit(call) for call in calls * 3]]
    assert [(type(error), len(error.ids)) for error in errors] == [(StoreUnavailable, n) for n in (1, 1, 0)] * 3
    proxy.thaw()
    assert kit.jobs.get(kit.jobs.enqueue(Task())).state == "enqueued"


def test_a_fastapi_app_starts_and_serves_while_its_store_is_mute_and_works_once_it_answers(proxy, settings, closing):
    proxy.freeze()
    app = FastAPI()
    app.get("/")(lambda: "up")
    kit = closing(FastAPIKit(app, handlers=[handler_for(Task)], store_timeout=2, **settings))
    with TestClient(app) as client:
        assert client.get("/").json() == "up"
        proxy.thaw()
        assert kit.jobs.wait(kit.jobs.enqueue(Task()), PATIENCE).state == "succeeded"


def test_a_flask_app_starts_and_serves_while_its_store_is_mute_and_works_once_it_answers(proxy, settings, closing):
    proxy.freeze()
    app = Flask(__name__)
    app.get("/")(lambda: "up")
    kit = closing(FlaskKit(app, handlers=[handler_for(Task)], store_timeout=2, run_workers=True, **settings))
    assert app.test_client().get("/").text == "up"
    proxy.thaw()
    assert kit.jobs.wait(kit.jobs.enqueue(Task()), PATIENCE).state == "succeeded"


def test_a_lost_reply_neither_fails_nor_doubles_a_call(proxy, settings, closing, monkeypatch):
    kit = closing(JobKit(records=[Task], **settings))
    jobs, store = kit.jobs, kit.runtime.store
    jobs.cancel(jobs.enqueue(Task()))  # opens the connections

    def losing_its_reply(write):
        return lambda rows: proxy.lose_replies(1) or write(rows)

    for verb in ("insert", "update"):
        monkeypatch.setattr(store, verb, losing_its_reply(getattr(store, verb)))
    job_id = jobs.enqueue(Task(), idempotency_key="k")
    jobs.enqueue_many([Task()] * 3)
    assert (jobs.cancel(job_id), jobs.retry(job_id), jobs.count(state="enqueued")) == (True, True, 4)
