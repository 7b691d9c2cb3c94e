"""No request waits for a job when a server replaces its process.

The grace is longer than a request's timeout here, so a request that waits for it fails.
"""

import signal
from contextlib import suppress
from pathlib import Path

import httpx2 as httpx
import psutil
import pytest

from tests.support.apps.jobs import Held, Quick, Stuck, ledger, names, release
from tests.support.kits import PATIENCE, eventually
from tests.support.stores import only_on
from tests.support.web_servers import request

pytestmark = only_on("sqlite")

LONG_GRACE = {"shutdown_timeout": 3600}
GUNICORN_LIMIT = ("--max-requests", 2, "--timeout", 3600)


def use_up_the_limit(server):
    for _ in range(6):
        with suppress(httpx.NetworkError, httpx.RemoteProtocolError):  # a closing process drops what it has accepted
            request(server)


def pids(client):
    return {worker.pid for worker in client.workers()}


@pytest.mark.parametrize("server", ["gunicorn", "gunicorn gthread", "gunicorn gevent", "gunicorn asgi", "uvicorn"])
def test_the_recycling_waits_for_a_job_while_requests_and_other_jobs_go_on(serve, client, server):
    job_id = client.enqueue(Held())
    process = serve(server, *(("--limit-max-requests", 2) if server == "uvicorn" else GUNICORN_LIMIT), **LONG_GRACE)
    [(_, _, old, _)] = eventually(lambda: ledger("started"))
    assert [request(process).status_code for _ in range(6)] == [404] * 6
    assert client.wait(client.enqueue(Quick()), PATIENCE).result == old
    assert request(process).status_code == 404
    release("held")
    if server == "uvicorn":  # its only process
        process.finish()
    else:
        eventually(lambda: pids(client) - {old})
    assert (client.get(job_id).result, names("started")) == (old, ["held"])


def test_a_process_that_never_runs_out_of_jobs_is_recycled_too(serve, client):
    Path("gunicorn.conf.py").write_text("import logging; logging.basicConfig(level='INFO')")
    client.enqueue(Held("0"))
    server = serve("gunicorn", *GUNICORN_LIMIT, **LONG_GRACE)
    [(_, _, old, _)] = eventually(lambda: ledger("started"))
    use_up_the_limit(server)
    eventually(lambda: "replaced once its jobs have ended" in server.output)
    client.enqueue(Held("1"))
    eventually(lambda: "1" in names("started"))
    release("0")
    eventually(lambda: "is stopping" in server.output)
    last = client.enqueue(Quick())
    assert request(server).status_code == 404
    release("1")
    assert client.wait(last, PATIENCE).result != old
    assert names("started") == ["0", "1"]


WAITS_FOR_A_JOB = """
import time
from flask import Flask
from jobkit_flask import JobKit
from tests.support.apps.jobs import HANDLERS, Quick

def create_app():
    app = Flask(__name__)
    kit = JobKit(app, handlers=HANDLERS)

    @app.get("/")
    def wait():
        time.sleep(0.5)  # by when the server is stopping
        return kit.jobs.wait(kit.jobs.enqueue(Quick()), 3600).state.value

    return app
"""


def test_the_request_that_reaches_the_limit_can_still_wait_for_a_job(serve):
    Path("waiting.py").write_text(WAITS_FOR_A_JOB)
    assert request(serve("gunicorn", "--max-requests", 1, flask_module="waiting")).text == "succeeded"


def test_a_job_that_ignores_its_timeout_does_not_put_the_recycling_off(serve, client):
    client.enqueue(Stuck())
    server = serve("gunicorn", *GUNICORN_LIMIT, **LONG_GRACE)
    [(_, _, old, _)] = eventually(lambda: ledger("started"))
    use_up_the_limit(server)
    eventually(lambda: not psutil.pid_exists(old))


@pytest.mark.parametrize(
    ("server", "arguments"),
    [
        ("uwsgi", ("--max-requests", 4, "--min-worker-lifetime", 0)),
        ("uwsgi", ("--max-requests", 4, "--min-worker-lifetime", 0, "--threads", 2)),
        ("uwsgi", ()),
        ("hypercorn asgi", ("--max-requests", 4)),
        ("hypercorn wsgi", ("--max-requests", 4)),
    ],
    ids=["uwsgi", "uwsgi threads", "uwsgi reload", "hypercorn asgi", "hypercorn wsgi"],
)
def test_a_server_that_cannot_wait_gets_its_process_back_and_the_job_is_not_charged(serve, client, server, arguments):
    job_id = client.enqueue(Held())
    process = serve(server, *arguments, *(("--worker-reload-mercy", 3600) if server == "uwsgi" else ()), **LONG_GRACE)
    eventually(lambda: names("started"))
    if not arguments:
        process.send_signal(signal.SIGHUP)
        eventually(lambda: "Gracefully killing" in process.output)
    use_up_the_limit(process)
    eventually(lambda: len(names("started")) > 1)
    release("held")
    info = client.wait(job_id, PATIENCE)
    assert (info.state, info.attempts, "shut down" in info.history[1].reason) == ("succeeded", 1, True)


def test_granian_serves_from_a_new_process_while_the_old_one_finishes_its_job(serve, client):
    job_id = client.enqueue(Held())
    server = serve("granian asgi", **LONG_GRACE)
    [(_, _, old, _)] = eventually(lambda: ledger("started"))
    server.send_signal(signal.SIGHUP)
    eventually(lambda: "Stopping old worker" in server.output)
    use_up_the_limit(server)
    release("held")
    assert (client.wait(job_id, PATIENCE).result, names("started")) == (old, ["held"])
