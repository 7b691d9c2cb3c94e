import asyncio
import sqlite3
from dataclasses import dataclass
from pathlib import Path

import pytest
from pydantic import SecretStr
from sqlalchemy import create_engine, event
from sqlalchemy.exc import OperationalError
from sqlalchemy.ext.asyncio import create_async_engine

from jobkit_core.stores.query import Query
from jobkit_core.stores.suite import sample_job
from tests.support.kits import Task
from tests.support.stores import only_on

pytestmark = only_on("sqlite")


def test_a_search_takes_wildcards_as_text(make_kit):
    store = make_kit().runtime.store
    store.insert([job := sample_job(args='{"to":"A*?[b-c]^"}'), sample_job(args='{"to":"axxb^"}')])
    assert [store.find(Query(text=text), 5) for text in ("a*", "?", "[B-C]^", "]")] == [[job]] * 4


def test_the_log_is_folded_into_the_file_as_it_grows(make_kit, url):
    jobs = make_kit().jobs
    for _ in range(60):
        jobs.enqueue_many([Task("x" * 100_000)] * 10)
    file = Path(url.removeprefix("sqlite:///"))
    assert file.stat().st_size > 45_000_000 and file.with_name(f"{file.name}-wal").stat().st_size < 15_000_000


def test_a_page_that_is_too_large_for_one_value_is_still_read(make_kit):
    kit = make_kit()
    ids = kit.jobs.enqueue_many([Task("x" * 10_000)] * 20)
    reads = kit.runtime.store._connections.engine
    event.listen(reads, "checkout", lambda connection, *_: connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 100_000))
    assert [job.id for job in kit.jobs.find()] == ids[::-1]


def test_first_sessions_race_to_create_the_tables(make_kit, url):
    async def race(url):
        engine, jobs = create_async_engine(url.replace("sqlite:", "sqlite+aiosqlite:")), make_kit(url=url).async_jobs

        async def enqueue():
            async with engine.begin() as connection:
                await jobs.enqueue(Task(), session=connection)

        await asyncio.gather(enqueue(), enqueue(), jobs.count())
        await engine.dispose()
        return await jobs.count()

    assert [asyncio.run(race(f"{url}{number}")) for number in range(5)] == [2] * 5


def test_an_insert_that_fails_in_a_session_shows_no_secret(make_kit, url):
    @dataclass
    class Login:
        password: SecretStr

    jobs = make_kit(records=[Login]).jobs
    jobs.count()
    engine = create_engine(url, connect_args={"timeout": 0.01})
    with engine.connect() as rival, engine.connect() as own:
        rival.exec_driver_sql("BEGIN IMMEDIATE")
        with pytest.raises(OperationalError, match="locked") as caught:
            jobs.enqueue(Login(SecretStr("hunter2")), session=own)
    engine.dispose()
    assert "hunter2" not in str(caught.value)


def test_an_engine_that_sends_its_own_begin_is_not_taken_for_autocommit(make_kit, url):
    jobs, engine = make_kit().jobs, create_engine(url, connect_args={"isolation_level": None})
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    for end in ("commit", "rollback", "commit"):
        with engine.connect() as connection:
            jobs.enqueue(Task(), session=connection)
            getattr(connection, end)()
    engine.dispose()
    assert jobs.count() == 2
