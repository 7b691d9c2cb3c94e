"""Annotations that name what is imported only under `TYPE_CHECKING`.

Before Python 3.14 they need `from __future__ import annotations`. From then on they are run both with and without it.
"""

import sys
import textwrap
import types

import pytest

from jobkit_core import ConfigurationError, InvalidJob

PRELUDE = """
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import fastapi, flask, pydantic
import jobkit_fastapi, jobkit_flask
from jobkit_core import Filter, Handler, JobKit, JobManager, job, signals

if TYPE_CHECKING:
    from decimal import Decimal
    from jobkit_core import JobContext, JobInfo
    from jobkit_core.api.filters import PerformingEvent

seen = []

@dataclass
class Task:
    def price(self) -> Decimal: ...

class Plain(Handler[Task]):
    def handle(self, job: Task, ctx: JobContext) -> Decimal | None:
        seen.append("handled")

def run(kit, record=Task()):
    try:
        kit.jobs.enqueue(record)
        kit.worker().run(burst=True)
    finally:
        kit.close()
"""


@pytest.fixture(params=["strings", "deferred"] if sys.version_info >= (3, 14) else ["strings"])
def seen_by(request, monkeypatch):
    """Runs source as a module, and returns what it has appended to `seen`."""
    future = "from __future__ import annotations" if request.param == "strings" else ""

    def seen_by(source):
        module = types.ModuleType("annotated_app")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(future + PRELUDE + textwrap.dedent(source), vars(module))
        return module.seen

    seen_by.is_deferred = not future
    return seen_by


def test_handlers_filters_and_callbacks(seen_by):
    source = """
        class Audit(Filter):
            def __init__(self, limit: Decimal | None = None) -> None: ...

            def on_performing(self, event: PerformingEvent) -> None:
                seen.append("filtered")

        def delay(failures: int, error: JobInfo) -> Decimal: ...

        run(JobKit(url="memory://", handlers=[Plain], filters=[Audit], defaults={"retry_delays": delay}))
    """
    assert seen_by(source) == ["filtered", "handled"]


def test_receivers(seen_by):
    source = """
        def started(sender: JobInfo, worker: JobInfo) -> None:
            seen.append("started")

        def succeeded(sender: JobInfo, job: JobInfo, **more: Decimal) -> None:
            seen.append("succeeded")

        with signals.worker_started.connected_to(started), signals.job_succeeded.connected_to(succeeded):
            run(JobKit(url="memory://", handlers=[Plain]))
    """
    assert sorted(seen_by(source)) == ["handled", "started", "succeeded"]


def test_a_constructor_that_an_activator_calls(seen_by):
    source = """
        @dataclass
        class Priced(Plain):
            price: Decimal

        run(JobKit(url="memory://", handlers=[Priced], activator=lambda cls: nullcontext(cls(1))))
    """
    assert seen_by(source) == ["handled"]


@pytest.mark.parametrize("parameter", ["price: Decimal", "price: Decimal | None = None"])
def test_a_service_whose_type_is_missing_is_refused_under_flask(seen_by, parameter):
    source = f"""
        class Priced(Plain):
            def __init__(self, {parameter}) -> None: ...

        run(jobkit_flask.JobKit(flask.Flask("app"), url="memory://", handlers=[Priced], run_workers=False))
    """
    with pytest.raises(ConfigurationError, match=r"Decimal.*outside TYPE_CHECKING"):
        seen_by(source)


@pytest.mark.parametrize(
    "parameter", ["price: Annotated[Decimal, fastapi.Depends(seven)]", "price: Decimal = fastapi.Depends(seven)"]
)
def test_a_dependency_under_fastapi_needs_no_type_where_python_defers_it(seen_by, parameter):
    source = f"""
        def seven() -> Decimal:
            return 7

        class Priced(Plain):
            def __init__(self, {parameter}) -> None:
                seen.append(price)

        run(jobkit_fastapi.JobKit(fastapi.FastAPI(), url="memory://", handlers=[Priced], run_workers=False))
    """
    if seen_by.is_deferred:
        assert seen_by(source) == [7, "handled"]
    else:
        with pytest.raises(ConfigurationError, match=r"Decimal.*outside TYPE_CHECKING"):
            seen_by(source)


def test_a_flask_view(seen_by):
    source = """
        app = flask.Flask("app")
        kit = jobkit_flask.JobKit(app, url="memory://", handlers=[Plain], run_workers=False)

        @app.get("/<price>")
        @jobkit_flask.inject
        def view(price: Decimal, jobs: JobManager, tax: Decimal | None = None) -> JobInfo:
            return [price, jobs.count(), tax]

        seen.append(app.test_client().get("/7").json)
        kit.close()
    """
    assert seen_by(source) == [["7", 0, None]]


RECORDS = pytest.mark.parametrize("header", ["@dataclass\nclass Order:", "class Order(pydantic.BaseModel):"])


@RECORDS
def test_a_record_may_name_a_type_that_is_defined_later(seen_by, header):
    source = f"""
{header}
    lines: list[Line]
    previous: Order | None = None

@dataclass
class Line:
    count: int

class Ship(Handler[Order]):
    def handle(self, job: Order, ctx: JobContext) -> None:
        seen.append(job.previous.lines[0].count)

run(JobKit(url="memory://", handlers=[Ship]), Order(lines=[], previous=Order(lines=[Line(3)])))
"""
    assert seen_by(source) == [3]


@RECORDS
def test_a_record_whose_fields_type_is_missing_is_refused(seen_by, header):
    with pytest.raises(InvalidJob, match=r"Order names the type 'Decimal'.*outside TYPE_CHECKING"):
        seen_by(f'\n{header}\n    price: Decimal\nJobKit(url="memory://", records=[Order])')
