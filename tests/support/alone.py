"""`python alone.py EXTRA URL` uses that extra. With none, it checks that each extra is named when it is missing."""

import asyncio
import sys
from dataclasses import dataclass
from importlib import import_module

from jobkit_core import ConfigurationError, Handler, JobKit, Recurring

extra, url = sys.argv[1:]


@dataclass
class Job:
    number: int


class Double(Handler[Job]):
    def handle(self, job, ctx):
        return job.number * 2


options = {"url": url, "handlers": [Double], "recurring": [Recurring("a", Job(1), cron="@yearly", timezone="CET")]}
if extra == "flask":
    import flask

    from jobkit_flask import JobKit

    app = flask.Flask("alone")
    kit = JobKit(app, run_workers=False, **options)
    app.register_blueprint(kit.dashboard(authorize=lambda: True))
    assert app.test_client().get("/jobs").status_code == 200
elif extra == "fastapi":
    import fastapi

    from jobkit_fastapi import JobKit

    app, sent = fastapi.FastAPI(), asyncio.Queue()
    kit = JobKit(app, run_workers=False, **options)
    app.include_router(kit.dashboard(authorize=lambda: True), prefix="/ops")
    request = {"type": "http", "method": "GET", "path": "/ops/jobs", "headers": [], "query_string": b""}
    asyncio.run(app(request, lambda: asyncio.sleep(0, {"type": "http.request"}), sent.put))
    assert sent.get_nowait()["status"] == 200
elif extra == "otel":
    from jobkit_core.otel import Tracing

    kit = JobKit(filters=[Tracing()], **options)
else:
    kit = JobKit(**options)

if extra == "prometheus":
    import_module("jobkit_core.prometheus").instrument(kit)
job_id = kit.jobs.enqueue(Job(21))
with kit.worker():
    assert kit.jobs.wait(job_id, 60).result == 42
if extra == "prometheus":
    assert b'outcome="succeeded"} 1.0' in import_module("prometheus_client").generate_latest()
if extra == "mssql":  # no server to try
    assert "CREATE TABLE" in JobKit(url="mssql://app@127.0.0.1/app").runtime.store.schema_sql()
kit.close()

MODULES = {
    "flask": "jobkit_flask",
    "fastapi": "jobkit_fastapi",
    "otel": "jobkit_core.otel",
    "prometheus": "jobkit_core.prometheus",
}
SCHEMES = {"postgres": "postgresql", "mysql": "mysql", "mssql": "mssql", "redis": "redis", "mongo": "mongodb"}
for other in [*MODULES, *SCHEMES] if not extra else ():
    try:
        import_module(MODULES[other]) if other in MODULES else JobKit(url=f"{SCHEMES[other]}://127.0.0.1/0")
    except (ImportError, ConfigurationError) as error:
        assert f"jobkit-core[{other}]" in str(error), error
    else:
        raise AssertionError(f"{other} worked without its extra.")
print("done")
