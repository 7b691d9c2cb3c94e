"""A test on the Clock gives what a worker would."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from jobkit_core import Concurrency, ConfigurationError, Rate, Recurring
from jobkit_core.testing import Clock, assert_enqueued
from tests.support.kits import Task, eventually, fail
from tests.support.stores import on_memory

pytestmark = on_memory

PAST, FUTURE = datetime(2020, 1, 1, tzinfo=UTC), datetime(2090, 1, 1, tzinfo=UTC)
DAY = timedelta(days=1)


def test_one_move_runs_every_job_that_a_rate_has_room_for(make_kit):
    kit = make_kit(defaults={"limits": [Rate(1, per=1)]})
    clock = Clock(kit)
    kit.jobs.enqueue_many([Task()] * 10)
    assert clock.run_for(30) == 10


@pytest.mark.parametrize("seed", range(12))
def test_each_job_starts_when_its_rate_first_has_room_however_the_clock_is_moved(make_kit, seed):
    chance, starts = random.Random(seed), []
    n, per = chance.randint(1, 3), chance.choice([0.5, 7, 600])
    limits = [Rate(n, per=per), *[Concurrency(1)] * chance.randint(0, 1)]
    kit = make_kit(lambda job, ctx: starts.append((clock.now - PAST).total_seconds()), defaults={"limits": limits})
    clock = Clock(kit, PAST)
    delays = sorted(round(chance.uniform(0, 4 * per), 3) for _ in range(10))
    for delay in delays:
        kit.jobs.enqueue(Task(), delay=delay)
    while (clock.now - PAST).total_seconds() < 16 * per:
        clock.run_for(chance.choice([0.3, 2.5, 16]) * per)
    assert len(starts) == len(delays)
    for index, start in enumerate(starts):
        earliest = max(delays[index], starts[index - n] + per if index >= n else 0)
        assert earliest - 1e-5 <= start <= earliest + per / 100 + 1e-5


@pytest.mark.parametrize("start", [None, PAST, FUTURE])
def test_finished_jobs_expire_and_free_their_keys(make_kit, start):
    kit = make_kit()
    clock = Clock(kit, start)
    first = kit.jobs.enqueue(Task(), idempotency_key="once")
    with kit.jobs.batch() as batch, batch.batch() as inner:
        inner.enqueue(Task())
    clock.run_for(DAY - timedelta(seconds=1))
    assert kit.jobs.count(state="succeeded") == 4
    clock.advance(2)
    assert kit.jobs.count() == 0
    assert kit.jobs.enqueue(Task(), idempotency_key="once") != first


def test_jobs_expire_in_the_course_of_one_move(make_kit):
    seen = []
    hourly = Recurring("hourly", Task(), cron="@hourly")
    kit = make_kit(lambda job, ctx: seen.append(ctx.jobs.count()), recurring=[hourly], keep_succeeded=5400)
    Clock(kit, PAST).run_for(5 * 3600)
    assert seen == [1, 2, 2, 2, 2]


@pytest.mark.parametrize(("keep_failed", "left"), [(None, 1), (DAY, 0)])
def test_failed_jobs_are_kept_as_long_as_the_setting_says(make_kit, keep_failed, left):
    kit = make_kit(fail, defaults={"retries": 0}, keep_failed=keep_failed)
    clock = Clock(kit, PAST)
    kit.jobs.enqueue(Task())
    clock.run_for(30 * DAY, raise_errors=False)
    assert kit.jobs.count() == left


def test_a_handler_may_move_the_clock_past_the_end_of_the_move(make_kit):
    kit = make_kit(lambda job, ctx: clock.advance(90))
    clock = Clock(kit, PAST)
    kit.jobs.enqueue(Task())
    assert (clock.run_for(60), clock.now) == (1, PAST + timedelta(seconds=90))


@pytest.mark.parametrize("start", [PAST, FUTURE])
def test_the_newest_match_is_the_newest_on_the_clock(make_kit, start):
    kit = make_kit(recurring=[Recurring("hourly", Task("tick"), cron="@hourly")])
    clock = Clock(kit, start)
    kit.jobs.enqueue(Task("before"))
    clock.advance(3601)
    assert assert_enqueued(kit, Task).args == {"name": "tick"}
    kit.jobs.enqueue(Task("after"))
    assert assert_enqueued(kit, Task).args == {"name": "after"}


def test_the_clock_does_not_move_beside_a_worker(make_kit):
    kit = make_kit()
    clock = Clock(kit)
    with kit.worker():
        eventually(lambda: kit.jobs.workers())
        with pytest.raises(ConfigurationError, match="run_workers"):
            clock.run_for(60)
    assert clock.run_for(60) == 0
