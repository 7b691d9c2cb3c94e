import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial

import pytest

from jobkit_core import StoreUnavailable, signals
from tests.support.kits import PATIENCE, Task
from tests.support.stores import on_memory, only_on


@contextmanager
def no_thread_starts():
    """As at a container's limit of processes."""
    usual = threading.stack_size(2**60)
    try:
        yield
    finally:
        threading.stack_size(usual)


@only_on("sqlite")
def test_the_next_enqueue_works_after_a_thread_failed_to_start(make_kit):
    kit = make_kit()
    kit.jobs.count()

    async def enqueue_twice():
        with no_thread_starts(), pytest.raises(StoreUnavailable, match="No thread could be started"):
            await kit.async_jobs.enqueue(Task())
        await asyncio.wait_for(kit.async_jobs.enqueue(Task()), PATIENCE)

    asyncio.run(enqueue_twice())
    assert kit.jobs.count() == 1


@only_on("sqlite")
def test_a_stored_job_is_acknowledged_when_no_thread_can_serve_the_caller_behind_it(make_kit, monkeypatch):
    kit = make_kit()
    store, inserting, proceed = kit.runtime.store, threading.Event(), threading.Event()
    insert = store.insert
    monkeypatch.setattr(store, "insert", lambda jobs: inserting.set() or (proceed.wait(PATIENCE) and insert(jobs)))

    async def enqueue_behind():
        waiting = asyncio.create_task(kit.async_jobs.enqueue(Task()))
        await asyncio.sleep(0)
        with no_thread_starts(), pytest.raises(StoreUnavailable, match="No thread could be started"):
            proceed.set()
            await asyncio.wait_for(waiting, PATIENCE)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(kit.jobs.enqueue, Task())
        inserting.wait(PATIENCE)
        asyncio.run(enqueue_behind())
    assert [first.result(), kit.jobs.enqueue(Task())] == [job.id for job in kit.jobs.find()][::-1]


@on_memory
def test_readiness_comes_back_after_a_thread_failed_to_start(make_kit):
    kit = make_kit()
    with no_thread_starts():
        assert "No thread could be started" in kit.health().problems[0]
    assert kit.health(PATIENCE).ready


@on_memory
def test_a_workers_threads_see_nothing_of_the_request_that_started_them(make_kit, monkeypatch):
    user, seen = ContextVar("user", default=None), []
    if not getattr(sys.flags, "thread_inherit_context", False):  # do as free-threaded Python does
        start = threading.Thread.start

        def start_inheriting(thread):
            thread.run = partial(copy_context().run, thread.run)
            start(thread)

        monkeypatch.setattr(threading.Thread, "start", start_inheriting)
    kit = make_kit(lambda job, ctx: seen.append(user.get()))

    def first_request():
        user.set("alice")
        with kit.worker():
            kit.jobs.wait(job_id, PATIENCE)

    job_id = kit.jobs.enqueue(Task())
    with signals.job_succeeded.connected_to(lambda *_, **__: seen.append(user.get())):
        copy_context().run(first_request)
    assert seen == [None, None]


@only_on("postgres")
def test_an_async_handler_can_use_psycopg_where_the_default_loop_is_that_of_windows(make_kit, url, monkeypatch):
    import psycopg

    class Proactor(asyncio.SelectorEventLoop):
        pass

    async def query(job, ctx):
        async with await psycopg.AsyncConnection.connect(url) as connection:
            return (await (await connection.execute("SELECT 1")).fetchone())[0]

    kit = make_kit(query)
    job_id = kit.jobs.enqueue(Task())
    monkeypatch.setattr(asyncio, "ProactorEventLoop", Proactor, raising=False)
    monkeypatch.setattr(asyncio, "new_event_loop", Proactor)
    monkeypatch.setattr(sys, "platform", "win32")
    kit.drain()
    assert kit.jobs.get(job_id).result == 1
