import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import SecretStr

from jobkit_core import ConfigurationError, InvalidJob, JobKit, Rate, Recurring, UnknownJob
from jobkit_core.testing import Clock, assert_enqueued, assert_not_enqueued
from tests.support.kits import Other, Task, fail
from tests.support.stores import on_memory

pytestmark = on_memory

START = datetime(2020, 3, 27, tzinfo=UTC)
DAY = timedelta(days=1)


@dataclass
class Login:
    user: str
    password: SecretStr


def test_a_delayed_job_is_due_exactly_when_its_delay_is_over(make_kit):
    kit = make_kit()
    clock = Clock(kit, START)
    job_id = kit.jobs.enqueue(Task(), delay=DAY)
    clock.advance(DAY - timedelta(microseconds=1))
    assert kit.drain() == 0
    clock.advance(0.000001)
    assert (kit.jobs.get(job_id).state, kit.drain()) == ("enqueued", 1)
    assert kit.jobs.get(job_id).finished_at == clock.now == START + DAY


def test_retries_run_at_their_own_instants(make_kit):
    kit = make_kit(fail, defaults={"retries": 2, "retry_delays": [10, 3600]})
    clock = Clock(kit, START)
    job_id = kit.jobs.enqueue(Task())
    with pytest.raises(RuntimeError, match="task broke"):
        clock.run_for(DAY)
    assert clock.run_for(DAY, raise_errors=False) == 2
    starts = [each.at - START for each in kit.jobs.get(job_id).history if each.attempt]
    assert [each.total_seconds() for each in starts] == [0, 10, 3610]


def test_schedules_fire_at_each_tick_across_a_clock_change(make_kit):
    ticks = []

    async def run(job, ctx):
        ticks.append(f"{ctx.scheduled_for:%d %H:%M}")

    kit = make_kit(run, recurring=[Recurring("daily", Task(), cron="30 2 * * *", timezone="Europe/Paris")])
    assert asyncio.run(Clock(kit, START).async_run_for(4 * DAY)) == 4
    assert ticks == ["27 01:30", "28 01:30", "29 01:00", "30 00:30"]


@pytest.mark.parametrize(("misfire", "runs"), [("once", 1), ("all", 3), ("skip", 0)])
def test_a_jump_is_downtime(make_kit, misfire, runs):
    kit = make_kit(recurring=[Recurring("daily", Task(), cron="0 12 * * *", misfire=misfire)])
    clock = Clock(kit, START)
    clock.jump_to(START + 3 * DAY)
    assert clock.run_for(0) == runs


def test_intervals_and_rates_follow_the_clock(make_kit):
    paced = make_kit(recurring=[Recurring("often", Task(), every=600)])
    assert Clock(paced).run_for(3600) == 6
    limited = make_kit(defaults={"limits": [Rate(2, per=60)]})
    clock = Clock(limited)
    limited.jobs.enqueue_many([Task()] * 5)
    assert [clock.run_for(seconds) for seconds in (59, 2, 60)] == [2, 2, 1]


def test_a_clock_refuses_what_it_cannot_do(make_kit, sqlite_url):
    with pytest.raises(ConfigurationError, match="memory://"):
        Clock(JobKit(url=sqlite_url))
    with pytest.raises(ConfigurationError, match="naive"):
        Clock(make_kit(), datetime(2020, 1, 1))
    with pytest.raises(ConfigurationError, match="jump_to"):
        Clock(make_kit()).advance(-1)


def test_enqueued_jobs_are_matched_by_record_class_field_queue_state_and_number(make_kit):
    kit = make_kit(records=[Other])
    kit.jobs.enqueue(Task("ran"))
    kit.drain()
    job_id = kit.jobs.enqueue(Task("later"), queue="slow", delay=60)
    assert assert_enqueued(kit, Task, times=2).id == job_id
    assert assert_enqueued(kit, Task("ran")).state == "succeeded"
    assert_enqueued(kit, Task, where={"name": "later"}, queue="slow", state="scheduled", times=1)
    assert_not_enqueued(kit, Other)
    for wrong in ({"queue": "default"}, {"state": "enqueued"}, {"times": 2}, {"where": {"name": "ran"}}):
        with pytest.raises(AssertionError):
            assert_enqueued(kit, Task("later"), **wrong)
    with pytest.raises(AssertionError, match="Expected 0 of Task, and found 2"):
        assert_not_enqueued(kit, Task)


def test_a_failure_shows_what_was_enqueued_instead_without_its_secrets(make_kit):
    kit = make_kit(records=[Login])
    with pytest.raises(AssertionError, match="Nothing was enqueued"):
        assert_enqueued(kit, Task)
    kit.jobs.enqueue(Task())
    kit.jobs.enqueue(Login("ada", SecretStr("hunter2")))
    assert_enqueued(kit, Login("ada", SecretStr("hunter2")))
    with pytest.raises(AssertionError) as failure:
        assert_enqueued(kit, Login, where={"user": "bob"})
    assert str(failure.value).splitlines() == [
        "Expected at least 1 of Login with {'user': 'bob'}, and found 0. These were enqueued:",
        "  Login(user='ada', password='**********'), enqueued in the queue 'default'",
        "  Task(name='task'), enqueued in the queue 'default'",
    ]


def test_a_mistake_in_the_assertion_cannot_pass(make_kit):
    with pytest.raises(UnknownJob):
        assert_not_enqueued(make_kit(), Other)
    with pytest.raises(InvalidJob, match="no field 'nmae'"):
        assert_not_enqueued(make_kit(), Task, where={"nmae": "x"})
