"""Mistakes in `@job`, a limit or a filter that would otherwise pass in silence."""

import itertools
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from operator import attrgetter

import pytest

from jobkit_core import Concurrency, ConfigurationError, Filter, JobKit, Rate, job
from tests.support.kits import Task, handler_for


async def awaited(*arguments):
    return 1


def filter_with(*methods):
    return type("Mine", (Filter,), {name: lambda self, event: None for name in methods})


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: job(retries=0)(handler_for(Task)), "Put @job on the record"),
        (lambda: job(retry_delays=lambda attempt: 1), r"of \(attempt, error\), not of \(attempt\)"),
        (lambda: job(retry_delays=awaited), "not an async one"),
        (lambda: job(retry_delays=itertools.count(1)), "use a function"),
        (lambda: Concurrency(1, key=awaited), "not an async one"),
        (lambda: Rate(1, per=1, key=lambda: 1), r"of \(record\)"),
        (lambda: JobKit(filters=[filter_with("on_perfoming")]), "Rename it to on_performing"),
        (lambda: job(filters=[filter_with("onPerformed")()]), "Rename it to on_performed"),
    ],
)
def test_a_mistake_is_refused_where_it_is_written(declare, message):
    with pytest.raises(ConfigurationError, match=message):
        declare()


def test_built_in_functions_stacked_decorators_and_a_filters_own_methods_are_taken():
    @job(queue="mail", filters=[filter_with("on_error", "on_performed", "on_performed2")])
    @job(priority=3, limits=[Concurrency(1, key=attrgetter("name")), Rate(1, per=1, key=str)])
    class Stacked(Task):
        pass

    kit = JobKit(url="memory://", handlers=[handler_for(Stacked)])
    job_id = kit.jobs.enqueue(Stacked())
    kit.drain()
    info = kit.jobs.get(job_id)
    assert (info.queue, info.priority, info.state) == ("mail", 3, "succeeded")


@pytest.mark.parametrize(
    ("amount", "day", "title"),
    [(Decimal(5), date(2030, 2, 1), "007: 5.00 in 2030"), (Decimal("1e999999999"), None, "007: 1E+999999999 in None")],
)
def test_a_display_name_formats_fields_by_their_types(amount, day, title):
    @job(display_name="{number:03}: {amount:.2f} in {day:%Y}")
    @dataclass
    class Bill:
        number: int
        amount: Decimal
        day: date | None

    jobs = JobKit(url="memory://", records=[Bill]).jobs
    assert jobs.get(jobs.enqueue(Bill(7, amount, day))).display_name == title
