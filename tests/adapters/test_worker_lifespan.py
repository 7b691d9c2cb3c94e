"""A standalone worker starts a FastAPI app as a server does."""

import threading
from contextlib import asynccontextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from fastapi import FastAPI
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from jobkit_core import JobKitError
from jobkit_fastapi import JobKit
from tests.support.apps.jobs import HANDLERS, Quick
from tests.support.kits import PATIENCE
from tests.support.stores import only_on

TRACED_APP = """
from fastapi import FastAPI
from jobkit_core.otel import Tracing
from jobkit_fastapi import JobKit
from tests.support.apps.jobs import HANDLERS

app = FastAPI(telemetry={"auto_configure": True})
JobKit(app, handlers=HANDLERS, filters=[Tracing()])
"""


@pytest.fixture
def collector():
    """An OTLP endpoint that keeps the names of the spans."""

    class Receive(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            scopes = (scope for resource in request.resource_spans for scope in resource.scope_spans)
            server.spans += [span.name for scope in scopes for span in scope.spans]
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receive) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@only_on("sqlite")
def test_the_worker_command_exports_spans_through_fastapis_own_telemetry(spawn, url, client, collector):
    Path("traced.py").write_text(TRACED_APP)
    client.enqueue(Quick())
    endpoint = f"http://127.0.0.1:{collector.server_port}/v1/traces"
    variables = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": endpoint, "no_proxy": "127.0.0.1"}
    spawn("-m", "jobkit_core", "--app", "traced", "worker", "--burst", url=url, env=variables).finish()
    assert "process default" in collector.spans


@pytest.fixture
def kit_behind(closing):
    def make(middleware=lambda app: app, **options):
        app = FastAPI(**options)
        kit = closing(JobKit(app, url="memory://", handlers=HANDLERS))
        app.add_middleware(middleware)
        return kit

    return make


def test_middleware_sees_both_events_and_no_embedded_worker_starts(kit_behind):
    events = []

    def middleware(app):
        async def call(scope, receive, send):
            async def noting(message):
                events.append(message["type"])
                await send(message)

            await app(scope, receive, noting)

        return call

    kit = kit_behind(middleware)
    with kit.worker(name="alone"):
        assert [worker.name for worker in kit.jobs.workers()] == ["alone"]
        assert events == ["lifespan.startup.complete"]
    assert events == ["lifespan.startup.complete", "lifespan.shutdown.complete"]


def test_the_error_of_a_failed_startup_is_raised(kit_behind):
    @asynccontextmanager
    async def lifespan(app):
        raise OSError("no database")
        yield

    with pytest.raises(OSError, match="no database"), kit_behind(lifespan=lifespan).worker():
        pass


def test_a_startup_that_only_reports_its_failure_is_an_error(kit_behind):
    async def refuse(scope, receive, send):
        await receive()
        await send({"type": "lifespan.startup.failed", "message": "no licence"})
        await receive()

    with pytest.raises(JobKitError, match="no licence"), kit_behind(lambda app: refuse).worker():
        pass


def test_jobs_run_behind_middleware_that_knows_only_requests(kit_behind, caplog):
    async def only_requests(scope, receive, send):
        print(scope["path"])

    kit = kit_behind(lambda app: only_requests)
    with kit.worker():
        assert kit.jobs.wait(kit.jobs.enqueue(Quick()), PATIENCE).state == "succeeded"
    assert "does not answer lifespan events" in caplog.text
