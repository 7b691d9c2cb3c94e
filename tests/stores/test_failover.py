"""A demoted primary may go on taking writes, and then throws them away."""

import os
import signal
import time

import pytest

from jobkit_core import JobKit, StoreUnavailable
from tests.support.kits import PATIENCE, Task, eventually, handler_for
from tests.support.servers import SentinelGroup, SentinelServer
from tests.support.stores import only_on, running

WINDOW = 1


@pytest.fixture
def group():
    with running(SentinelGroup()) as group:
        yield group


@pytest.fixture
def kit_on(closing):
    return lambda url, **options: closing(JobKit(handlers=[handler_for(Task)], url=url, **options))


def stored_ids(kit):
    return {job.id for job in kit.jobs.find(limit=None)}


def shut_out_sentinels(server):
    """They can then neither demote it, nor tell each other of the failover through it."""
    server.execute("ACL", "SETUSER", "default", "-replicaof", "-slaveof", "-publish")


def test_a_busy_and_an_idle_producer_both_leave_the_old_primary(group, kit_on):
    busy, idle = kit_on(group.url()).jobs, kit_on(group.url()).jobs
    for jobs in (busy, idle):
        jobs.enqueue(Task())
    successor = group.fail_over()
    named_at, late = time.monotonic(), []
    while len(late) < 50:
        job_id = busy.enqueue(Task())
        if time.monotonic() > named_at + WINDOW:
            late.append(job_id)
    late.append(idle.enqueue(Task()))
    assert set(late) <= stored_ids(kit_on(successor.url()))


def test_a_worker_is_woken_through_the_new_primary(group, kit_on):
    with kit_on(group.url(), poll_interval=600).worker():
        old = group.primary
        eventually(lambda: old.execute("PUBSUB", "CHANNELS", "{jobkit}*"))
        successor = group.fail_over()
        shut_out_sentinels(old)
        eventually(lambda: successor.execute("PUBSUB", "CHANNELS", "{jobkit}*"))
        jobs = kit_on(successor.url()).jobs
        assert jobs.wait(jobs.enqueue(Task()), PATIENCE).state == "succeeded"


def test_a_sentinel_that_missed_the_failover_is_outvoted(group, kit_on):
    old, successor = group.primary, group.fail_over()
    shut_out_sentinels(old)
    with running(SentinelServer(old, quorum=9)) as stale:
        job_id = kit_on(group.url().replace("//", f"//127.0.0.1:{stale.port},")).jobs.enqueue(Task())
    assert stored_ids(kit_on(successor.url())) == {job_id}


def test_a_silent_sentinel_hides_no_failover(group, kit_on):
    jobs = kit_on(group.url()).jobs
    jobs.enqueue(Task())
    os.kill(group.sentinels[1].process.pid, signal.SIGSTOP)
    successor = group.fail_over()
    time.sleep(WINDOW)
    assert jobs.enqueue(Task()) in stored_ids(kit_on(successor.url()))


def test_it_stays_with_the_primary_while_no_sentinel_answers(group, kit_on):
    jobs, primary = kit_on(group.url()).jobs, group.primary
    jobs.enqueue(Task())
    for sentinel in group.sentinels:
        sentinel.kill()
    primary.execute("CLIENT", "KILL", "TYPE", "normal")
    jobs.enqueue(Task())
    assert jobs.count() == 2


@only_on("mysql")
def test_a_privileged_user_does_not_write_to_a_demoted_mysql_server(make_kit, mysql):
    jobs = make_kit(store_timeout=2).jobs
    jobs.enqueue(Task())
    mysql.execute("SET GLOBAL read_only = ON")
    try:
        time.sleep(WINDOW + 0.1)
        with pytest.raises(StoreUnavailable, match=r"read-only.*primary"):
            jobs.enqueue(Task())
    finally:
        mysql.execute("SET GLOBAL read_only = OFF")
    assert jobs.count() == 1
