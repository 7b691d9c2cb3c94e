from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from sqlalchemy import insert
from sqlalchemy.orm import Session

from jobkit_core import InvalidJob, job
from tests.support.kits import PATIENCE, Task, do_nothing, handler_for
from tests.support.network import free_port
from tests.support.sql import User, count_users
from tests.support.stores import on_durable_stores, on_sql_stores, only_on

each_key = pytest.mark.parametrize("key", ["unique_key", "idempotency_key"])


@job(name="Renamed", aliases=["Oldest", "Task"])
@dataclass
class Renamed:
    name: str = "task"


@pytest.fixture
def renamed_kit(make_kit):
    return lambda run=do_nothing, **options: make_kit(handlers=[handler_for(Renamed, run)], **options)


@on_durable_stores
def test_a_unique_key_holds_until_the_job_of_the_old_name_starts(make_kit, renamed_kit):
    first, kit = make_kit().jobs.enqueue(Task(), unique_key="k"), renamed_kit()
    assert kit.jobs.enqueue(Renamed(), unique_key="k") == first
    assert kit.jobs.enqueue(Renamed(), unique_key="k", idempotency_key="new") == first
    assert kit.jobs.for_tenant("acme").enqueue(Renamed(), unique_key="k") != first
    assert kit.drain() == 2
    assert kit.jobs.enqueue(Renamed(), unique_key="k") != first


@on_durable_stores
def test_racing_callers_all_get_the_job_of_the_old_name(make_kit, renamed_kit):
    first, jobs = make_kit().jobs.enqueue(Task(), unique_key="k"), renamed_kit().jobs
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: jobs.enqueue(Renamed(), unique_key="k"), range(16))) == {first}


@each_key
@on_sql_stores
def test_keys_follow_aliases_in_a_session(make_kit, renamed_kit, engine, key):
    jobs = renamed_kit().jobs
    first = make_kit().jobs.enqueue(Task(), **{key: "k"})
    with Session(engine) as session, session.begin():
        session.execute(insert(User))
        assert jobs.enqueue(Renamed(), session=session, **{key: "k"}) == first
    assert jobs.count() == 1


@each_key
@only_on("sqlite")
def test_the_first_enqueue_may_come_in_a_transaction_that_holds_the_write_lock(renamed_kit, engine, key):
    jobs = renamed_kit(store_timeout=1).jobs
    with Session(engine) as session, session.begin():
        session.execute(insert(User))
        jobs.enqueue(Renamed(), session=session, **{key: "k"})
    assert renamed_kit().jobs.count() == 1


@only_on("postgres", "mysql")
def test_the_job_of_the_old_name_cannot_start_before_the_transaction_commits(make_kit, renamed_kit, engine):
    matched, kit = make_kit().jobs.enqueue(Task(), unique_key="k"), renamed_kit(lambda job, ctx: count_users(engine))
    with Session(engine) as session:
        session.execute(insert(User))
        assert kit.jobs.enqueue(Renamed(), unique_key="k", session=session) == matched
        with kit.worker():
            assert kit.jobs.wait(kit.jobs.enqueue(Renamed("behind it")), PATIENCE).result == 0
            session.commit()
            assert kit.jobs.wait(matched, PATIENCE).result == 1


@only_on("redis")
def test_the_outbox_refuses_the_key_without_asking_the_store(renamed_kit, engine):
    jobs = renamed_kit(url=f"redis://127.0.0.1:{free_port()}", store_timeout=1).jobs
    with Session(engine) as session, pytest.raises(InvalidJob, match="cannot go through the outbox"):
        jobs.enqueue(Renamed(), idempotency_key="k", session=session)
