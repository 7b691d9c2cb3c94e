import threading
from concurrent.futures import ThreadPoolExecutor

import pymysql
import pytest
from sqlalchemy import NullPool, create_engine, insert, text
from sqlalchemy.orm import Session

from jobkit_core import ConfigurationError, JobKit, StoreUnavailable
from jobkit_core.stores.contract import Entry
from tests.support.certificates import self_signed
from tests.support.kits import Task, eventually
from tests.support.servers import MySqlServer
from tests.support.sql import User, app_engine, count_users, sync_url
from tests.support.stores import only_on, running

pytestmark = only_on("mysql")


@pytest.fixture
def database(url):
    return url.rpartition("/")[2]


@pytest.fixture
def set_global(mysql):
    """For the connections that are made from then on."""
    before = {}

    def change(name, value):
        before.setdefault(name, mysql.execute(f"SHOW GLOBAL VARIABLES LIKE '{name}'")[0][1])
        mysql.execute(f"SET GLOBAL {name} = {value}")

    yield change
    for name, value in before.items():
        mysql.execute(f"SET GLOBAL {name} = {value}")


@pytest.fixture
def snapshot_check(mysql, set_global):
    """As in MariaDB's releases since 11.6.2. MySQL has no such check."""
    if mysql.execute("SHOW VARIABLES LIKE 'innodb_snapshot_isolation'"):
        set_global("innodb_snapshot_isolation", "ON")


@pytest.mark.parametrize("spelling", ["MariaDB://{}", "mysql+aiomysql://{}?charset=latin1", "mysql+mysqldb://{}"])
def test_urls_work_as_apps_spell_them(make_kit, url, spelling):
    job_id = make_kit(url=spelling.format(url.partition("://")[2])).jobs.enqueue(Task("\U0001f600"))
    assert make_kit().jobs.get(job_id).args == {"name": "\U0001f600"}


def test_connections_that_the_server_has_closed_are_renewed(make_kit, mysql, database):
    kit = make_kit()
    kit.jobs.enqueue(Task())
    ours = mysql.execute(f"SELECT id FROM information_schema.processlist WHERE db = '{database}'")
    assert ours
    for (connection,) in ours:
        mysql.execute(f"KILL {connection}")
    kit.jobs.enqueue(Task())
    assert kit.drain() == 2


def test_the_victim_of_a_deadlock_tries_again(make_kit, engine, mysql):
    store = make_kit().runtime.store
    store.swap([Entry("kind", "a", "1"), Entry("kind", "b", "1")])
    changed = [Entry("kind", entry.key, "2", version=entry.version) for entry in store.read("kind")]
    swapping = threading.Thread(target=store.swap, args=[changed])
    lock = "SELECT * FROM jobkit_entries WHERE kind = 'kind' AND name = '{}' FOR UPDATE"
    with engine.begin() as rival:
        rival.execute(insert(User), [{"id": number} for number in range(1, 100)])  # the lighter one is the victim
        rival.execute(text(lock.format("b")))
        swapping.start()
        eventually(lambda: mysql.execute("SHOW STATUS LIKE 'Innodb_row_lock_current_waits'")[0][1] != "0")
        rival.execute(text(lock.format("a")))
    swapping.join()
    assert [entry.value for entry in store.read("kind")] == ["2", "2"]


def test_a_session_with_an_old_snapshot_sees_newer_parents_and_keys(snapshot_check, make_kit, engine):
    jobs = make_kit().jobs
    jobs.count()
    with Session(engine) as session:
        session.query(User).all()
        parent = jobs.enqueue(Task(), idempotency_key="k")
        assert jobs.enqueue(Task(), idempotency_key="k", session=session) == parent
        child = jobs.enqueue(Task(), after=parent, session=session)
        session.commit()
    assert jobs.get(child).parent_ids == [parent]


def test_the_first_enqueue_may_come_in_a_transaction_that_is_older_than_the_tables(make_kit, engine):
    kit = make_kit()
    with Session(engine) as session:
        session.query(User).all()
        kit.jobs.enqueue(Task(), unique_key="k", session=session)
        session.commit()
    assert kit.drain() == 1


def test_complete_in_meets_a_job_that_changed_after_its_snapshot(snapshot_check, make_kit, engine):
    def run(job, ctx):
        with_snapshot.query(User).all()
        with_snapshot.add(User())
        ctx.complete_in(with_snapshot)
        if job.name == "parent":
            ctx.jobs.enqueue(Task(), after=ctx.id)  # marks this job as watched

    kit = make_kit(run)
    kit.jobs.enqueue(Task("parent"))
    with Session(engine) as with_snapshot:
        assert (kit.drain(), count_users(engine)) == (2, 2)


def test_schema_names_another_database_that_sessions_can_still_join(make_kit, engine, mysql, database):
    kit = make_kit(schema=f"{database} jobs")
    with Session(engine) as session:
        kit.jobs.enqueue(Task(), session=session)
        session.commit()
    assert kit.drain() == 1
    assert mysql.execute(f"SELECT state FROM `{database} jobs`.jobkit_jobs") == (("succeeded",),)


def test_a_session_on_another_database_of_the_server_is_refused(make_kit, mysql):
    with Session(app_engine(mysql.url())) as session, pytest.raises(ConfigurationError, match="OUTBOX"):
        make_kit().jobs.enqueue(Task(), session=session)


def test_the_printed_sql_and_four_privileges_make_a_working_store(make_kit, mysql, database):
    user = f"{database}@'127.0.0.1'"
    mysql.execute(f"CREATE USER {user} IDENTIFIED BY 'hunter2é'")
    mysql.execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {database}.* TO {user}")
    for login, name, advice in (
        ("hunter2", database, "user and password"),
        ("hunter2é", "missing", "database name"),
        ("hunter2é", database, "CREATE command denied.*Grant"),
    ):
        kit = make_kit(url=mysql.url(name, f"{database}:{login}"), store_timeout=600)
        with pytest.raises(StoreUnavailable, match=advice) as caught:
            kit.jobs.enqueue(Task())
        assert "hunter2" not in str(caught.value)
    mysql.execute(kit.runtime.store.schema_sql(), database)
    kit.jobs.enqueue(Task())
    assert kit.drain() == 1


def test_a_missing_database_is_reported_at_once(url, mysql):
    with pytest.raises(StoreUnavailable, match=r"Unknown database 'missing'.*database name"):
        JobKit(url=mysql.url("missing"), store_timeout=600).jobs.count()


def test_a_review_names_a_log_that_is_not_flushed(make_kit):
    assert [fix for _, fix in make_kit().runtime.store.review()] == ["Set innodb_flush_log_at_trx_commit = 1."]


@pytest.mark.parametrize(
    ("name", "value"), [("completion_type", "CHAIN"), ("max_join_size", 10), ("sql_select_limit", 1), ("autocommit", 0)]
)
def test_the_servers_defaults_for_sessions_change_nothing(make_kit, set_global, name, value):
    set_global(name, value)
    kit = make_kit()
    ids = [*kit.jobs.enqueue_many([Task()] * 20), kit.jobs.enqueue(Task())]
    kit.close()
    assert (len(kit.runtime.store.get(ids)), kit.drain()) == (21, 21)


def test_a_session_joins_on_a_server_that_has_autocommit_off(make_kit, set_global, url):
    set_global("autocommit", 0)
    kit, engine = make_kit(), create_engine(sync_url(url), poolclass=NullPool)
    for end in (Session.rollback, Session.commit):
        with Session(engine) as session:
            kit.jobs.enqueue(Task(), session=session)
            end(session)
    assert kit.drain() == 1


def test_a_server_whose_packets_cannot_hold_every_job_is_refused(make_kit, set_global):
    set_global("max_allowed_packet", 4 * 2**20)
    with pytest.raises(ConfigurationError, match="max_allowed_packet to 16M"):
        make_kit().jobs.count()


def test_a_cluster_that_has_no_named_locks_is_refused_at_the_start(make_kit, monkeypatch):
    query = pymysql.Connection.query

    def as_on_galera(connection, sql, *rest):
        if "get_lock" in str(sql).lower():
            raise pymysql.NotSupportedError(1235, "This version of MariaDB doesn't yet support 'GET_LOCK in cluster'")
        return query(connection, sql, *rest)

    make_kit().jobs.count()
    monkeypatch.setattr(pymysql.Connection, "query", as_on_galera)
    with pytest.raises(ConfigurationError, match=r"needs GET_LOCK.*Galera"):
        make_kit().jobs.count()


def test_it_leaves_a_read_only_server_and_writes_again_when_it_can(make_kit, mysql, set_global):
    name = mysql.execute("SHOW VARIABLES WHERE Variable_name IN ('transaction_read_only', 'tx_read_only')")[0][0]
    make_kit().jobs.count()
    set_global(name, "ON")
    kit = make_kit(store_timeout=1)
    with pytest.raises(StoreUnavailable, match=r"after 1 s.*primary"):
        kit.jobs.enqueue(Task())
    set_global(name, "OFF")
    kit.jobs.enqueue(Task())
    assert kit.drain() == 1


@pytest.mark.parametrize("outbox", [False, True])
def test_a_session_in_three_byte_utf8_keeps_an_emoji_and_its_own_charset(make_kit, url, sqlite_url, outbox):
    jobs = make_kit(**{"url": sqlite_url, "outbox_url": url} if outbox else {}).jobs
    engine, smile = create_engine(sync_url(f"{url}?charset=utf8"), connect_args={"sql_mode": ""}), Task("\U0001f600")
    variables = text("SELECT @@character_set_client, @@character_set_results, @@collation_connection")
    with Session(engine) as session:
        before = session.execute(variables).one()
        ids = jobs.enqueue_many([smile, Task("\U0001f600 too")], session=session)
        ids.append(jobs.enqueue(smile, unique_key=None if outbox else "k", after=ids[0], session=session))
        assert session.execute(variables).one() == before
        session.commit()
    engine.dispose()
    eventually(lambda: jobs.count() == 3)
    assert [jobs.get(each).args["name"][0] for each in ids] == [smile.name] * 3


def test_a_session_in_latin1_says_what_it_cannot_carry(make_kit, url):
    jobs, engine = make_kit().jobs, create_engine(sync_url(f"{url}?charset=latin1"))
    with engine.begin() as connection:
        job_id = jobs.enqueue(Task("é"), session=connection)
        with pytest.raises(ConfigurationError, match="charset=utf8mb4"):
            jobs.enqueue(Task("\U0001f600"), session=connection)
    engine.dispose()
    assert jobs.get(job_id).args == {"name": "é"}


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_many_transactions_that_wait_for_one_key_never_deadlock(
    snapshot_check, make_kit, engine, mysql, database, ending
):
    jobs = make_kit(store_timeout=100).jobs

    def enqueue(_):
        with engine.begin() as connection:
            return jobs.enqueue(Task(), idempotency_key="k", session=connection)

    busy = (
        f"SELECT count(*) FROM information_schema.processlist WHERE db = '{database}' AND info RLIKE 'IGNORE|get_lock'"
    )
    with ThreadPoolExecutor(3) as rivals, engine.connect() as first:
        jobs.enqueue(Task(), idempotency_key="k", session=first)
        ids = rivals.map(enqueue, range(3))
        eventually(lambda: mysql.execute(busy) == ((3,),))
        getattr(first, ending)()
        assert len(set(ids)) == jobs.count() == 1


def test_tls_options_mean_what_they_say_and_a_review_names_an_unsynced_binlog(make_kit, tmp_path):
    key, certificate = self_signed(tmp_path)
    options = (f"--ssl-key={key}", f"--ssl-cert={certificate}", "--log-bin=binlog", "--sync-binlog=0")
    with running(MySqlServer(*options)) as server:
        server.execute("CREATE USER me@'%' REQUIRE SSL; GRANT ALL ON app.* TO me@'%'")
        url = server.url(user="me")
        for query in (
            "ssl-mode=REQUIRED",
            "ssl_disabled=false",
            f"ssl_ca={certificate}",
            f"ssl_ca={certificate}&ssl_verify_cert=true&ssl_verify_identity=true",
        ):
            assert make_kit(url=f"{url}?{query}").jobs.count() == 0
        by_name = f"{url.replace('127.0.0.1', 'localhost')}?ssl_ca={certificate}"
        assert make_kit(url=f"{by_name}&ssl_mode=verify_ca").jobs.count() == 0
        for refused, advice in ((by_name, "Hostname mismatch"), (f"{url}?ssl=true", "self.signed.*ssl_ca")):
            with pytest.raises(StoreUnavailable, match=advice):
                make_kit(url=refused, store_timeout=600).jobs.count()
        assert [fix for _, fix in make_kit(url=url).runtime.store.review()] == ["Set sync_binlog = 1."]
