import pytest
from sqlalchemy import text
from sqlalchemy.orm import Session

from jobkit_core import ConfigurationError, StoreUnavailable
from jobkit_core.stores.query import Order, Query
from jobkit_core.stores.sql import selects
from jobkit_core.stores.sql.postgres import floor
from jobkit_core.stores.suite import claim_of, sample_job
from jobkit_core.stores.wait_keys import ALL_READY
from tests.support.kits import Task, eventually
from tests.support.sql import User
from tests.support.stores import only_on

pytestmark = only_on("postgres")


@pytest.fixture
def database(url):
    return url.rpartition("/")[2]


@pytest.fixture
def alter(postgres, database):
    return lambda change: postgres.execute(f"ALTER DATABASE {database} {change}")


def test_a_database_that_cannot_hold_all_text_is_refused(make_kit, postgres, database):
    postgres.execute(f"CREATE DATABASE {database}_latin ENCODING 'LATIN1' TEMPLATE template0")
    with pytest.raises(ConfigurationError, match=r"LATIN1.*UTF8"):
        make_kit(url=postgres.url(f"{database}_latin")).jobs.count()


def test_it_leaves_a_read_only_server_and_writes_again_when_it_can(make_kit, alter):
    make_kit().jobs.count()
    alter("SET default_transaction_read_only = on")
    kit = make_kit(store_timeout=1)
    with pytest.raises(StoreUnavailable, match="primary"):
        kit.jobs.enqueue(Task())
    alter("RESET default_transaction_read_only")
    kit.jobs.enqueue(Task())
    assert kit.drain() == 1


def test_a_commit_is_flushed_whatever_the_roles_default(make_kit, alter, postgres, database):
    alter("SET synchronous_commit = off")
    kit = make_kit()
    kit.jobs.count()
    postgres.execute("ALTER TABLE jobkit_jobs ADD CHECK (current_setting('synchronous_commit') <> 'off')", database)
    kit.jobs.enqueue(Task())
    assert kit.drain() == 1


def test_a_statement_timeout_is_named(make_kit, alter, engine):
    make_kit().jobs.count()
    with engine.begin() as rival, pytest.raises(StoreUnavailable, match="statement_timeout"):
        rival.execute(text("LOCK jobkit_jobs"))
        alter("SET statement_timeout = 100")
        make_kit(store_timeout=2).jobs.enqueue(Task())


def test_an_empty_search_path_asks_for_a_schema(make_kit, alter):
    alter("SET search_path = ''")
    with pytest.raises(ConfigurationError, match="search_path"):
        make_kit().jobs.count()
    assert make_kit(schema="public").jobs.count() == 0


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_a_session_with_an_old_snapshot_sees_a_newer_parent(make_kit, engine, level):
    kit = make_kit()
    kit.jobs.count()
    with Session(engine.execution_options(isolation_level=level)) as session:
        session.query(User).all()
        kit.jobs.enqueue(Task(), after=kit.jobs.enqueue(Task()), session=session)
        session.commit()
    assert kit.drain() == 2


def test_a_session_in_autocommit_mode_is_refused(make_kit, engine):
    jobs = make_kit().jobs
    with Session(engine.execution_options(isolation_level="AUTOCOMMIT")) as session:
        with pytest.raises(ConfigurationError, match="AUTOCOMMIT"):
            jobs.enqueue(Task(), session=session)
        assert jobs.count() == 0


def test_while_looks_are_slow_an_old_job_is_found_at_once_by_its_writer_and_soon_by_others(make_kit, monkeypatch):
    for name, value in {"_SLOW_CALL": 0, "_SLOW_KEY": 0, "_PAUSE_WHEN_SLOW": 3600}.items():
        monkeypatch.setattr(floor, name, value)
    writer, other, newcomer = (make_kit().runtime.store for _ in range(3))
    for store in (writer, other):
        assert store.claim(claim_of()) == store.heads([ALL_READY], 10) == []
    before, old, after = sample_job(priority=1, run_at=1), sample_job(run_at=1), sample_job(tenant="acme", run_at=1)
    writer.insert([before, old, after])
    assert [len(store.heads([ALL_READY], 10)) for store in (writer, other, newcomer)] == [3, 2, 3]
    assert [head.key for head in writer.heads([ALL_READY], 2)] == [before.wait_key, old.wait_key]
    assert (other.claim(claim_of()), other.outlook([]).has_ready) == ([], True)
    monkeypatch.setattr(floor, "_PAUSE_WHEN_SLOW", 0)
    assert [job.id for job in newcomer.claim(claim_of())] == [old.id]
    newcomer.heads([ALL_READY], 10)
    writer.insert([sample_job(run_at=0)])
    eventually(lambda: newcomer.claim(claim_of()))


@pytest.mark.parametrize(("state", "order"), [("scheduled", Order.DUE), ("succeeded", Order.OLDEST)])
def test_a_page_of_a_backlog_that_the_statistics_have_missed_is_not_sorted(make_kit, engine, state, order):
    store = make_kit().runtime.store
    store.insert([sample_job(state=state) for _ in range(20_000)])
    statement = selects._Form(store.dialect, Query(states=(state,), order=order), None).in_order()
    sql = statement.params(limit=2000).compile(engine, compile_kwargs={"literal_binds": True})
    with engine.connect() as connection:
        plan = "\n".join(connection.exec_driver_sql(f"EXPLAIN {sql}").scalars())
    assert ("Index Scan" in plan, "Sort" in plan) == (True, False)


def test_a_caller_does_not_wait_for_the_wake_up_that_it_sends(make_kit, postgres, database, monkeypatch):
    kit = make_kit()
    monkeypatch.setattr(kit.runtime.store._connections, "_notification", iter(["SELECT pg_sleep(3600)", None]).__next__)
    kit.jobs.enqueue(Task())
    kit.jobs.enqueue(Task())
    others = f"FROM pg_stat_activity WHERE datname = '{database}' AND application_name = 'jobkit'"
    eventually(lambda: int(postgres.execute(f"SELECT count(*) {others} AND wait_event = 'PgSleep'")) == 1)
    postgres.execute(f"SELECT pg_terminate_backend(pid) {others}")
    monkeypatch.undo()
    kit.jobs.enqueue(Task())
    assert kit.drain() == 3


@pytest.mark.parametrize("notify", [True, False])
def test_a_commit_that_fails_is_not_taken_for_a_stored_job(make_kit, engine, notify):
    kit = make_kit(notify=notify, store_timeout=1)
    kit.jobs.count()
    with engine.begin() as connection:
        connection.exec_driver_sql(
            "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE disk_full; END $$; "
            "CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON jobkit_jobs INITIALLY DEFERRED "
            "FOR EACH ROW WHEN (new.queue = 'refused') EXECUTE FUNCTION refuse()"
        )
    with pytest.raises(StoreUnavailable, match="disk_full"):
        kit.jobs.enqueue(Task(), queue="refused")
    kit.jobs.enqueue(Task())
    assert kit.drain() == 1


def test_a_connection_keeps_a_bounded_number_of_prepared_statements(make_kit, monkeypatch):
    monkeypatch.setattr("jobkit_core.stores.sql.postgres.statements._MOST_PREPARED", 3)
    kit = make_kit()
    for _ in range(2):
        kit.jobs.enqueue_many([Task("x" * 500_000)] * 8)  # more than a socket takes at once
        assert kit.drain() == 8
    assert kit.runtime.store._connections.fetch("SELECT count(*) FROM pg_prepared_statements") == [(3,)]
