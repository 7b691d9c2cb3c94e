"""A table grows faster than its statistics follow. No lookup may then read more rows than it needs."""

from dataclasses import replace

import pytest

from jobkit_core.stores.contract import Entry, JournalItem
from jobkit_core.stores.query import Order, Query
from jobkit_core.stores.sql import selects
from jobkit_core.stores.sql.sqlite.connections import SqliteConnections
from jobkit_core.stores.suite import claim_of, sample_job
from jobkit_core.stores.wait_keys import ALL_BLOCKED, ALL_READY
from tests.support.kits import eventually
from tests.support.stores import on_sql_stores, only_on

MANY = 4000
LIMIT, CAUSE = "a" * 32, "c" * 32
CROWD = [
    {},
    {"blocked_on": LIMIT, "order_key": "line", "position": 1},
    {"state": "scheduled", "deadline": 5},
    {"state": "failed", "finished_at": 5, "cause": CAUSE},
]


def look_up_everything(store, job):
    """`job` is the oldest that is ready, and has a journal."""
    keys = [job.wait_key, replace(job, blocked_on=LIMIT).wait_key]
    assert store.outlook(["limit"]).has_ready
    assert store.heads([ALL_READY, ALL_BLOCKED], 10)
    assert store.peek(keys, 2).keys() == store.depths(keys, 2).keys()
    assert store.line_ends(["line"], 2).keys() == store.line_ends(["line"], 2, last=True).keys()
    assert store.read("limit", ["1", "2"]) == store.read("limit", ["1", "2", "none"])
    assert len(store.read_range("limit", "", None, 1)) == len(store.journal(job.id, "1", limit=1)) == 1
    store.forget(job.id, ["1", "2"])
    assert not store.append([JournalItem(job.id, key, "again") for key in "12"])
    for query in (
        Query(states=("scheduled",), order=Order.DUE),
        Query(states=("failed",), order=Order.FAILED),
        Query(states=("failed",), cause=CAUSE, order=Order.FAILED),
        Query(deadline_by=10, order=Order.DEADLINE),
    ):
        assert store.find(query, 2)
    elsewhere = Query(states=("enqueued",), queue="other")
    assert (store.count(elsewhere), store.find(elsewhere, 2)) == (0, [])
    store.insert(spare := [sample_job(run_at=-1, parents=job.id) for _ in range(2)])
    claimed = store.claim(claim_of(job, each=1)) + (
        store.claim_alone(claim_of(limit=1)) or store.claim(claim_of(each=1))
    )
    assert not store.update([replace(each, state="succeeded") for each in claimed])
    assert not store.delete(store.get([each.id for each in spare]))


def fill(store, job, numbers):
    store.insert([sample_job(**fields) for fields in CROWD for _ in numbers])
    store.swap([Entry("limit", str(number), "{}", number) for number in numbers])
    store.append([JournalItem(job.id, str(number), "{}") for number in numbers])


def reported(store, postgres, database, statement):
    store.close()  # a server process reports its counts when it ends
    connected = f"SELECT count(*) FROM pg_stat_activity WHERE datname = '{database}' AND application_name = 'jobkit'"
    eventually(lambda: not int(postgres.execute(connected)))
    return int(postgres.execute(statement, database))


@only_on("postgres")
@pytest.mark.parametrize("analyzed", [False, True])
def test_postgres_keeps_to_its_indexes_with_plans_that_were_made_for_small_tables(make_kit, url, postgres, analyzed):
    store, database = make_kit().runtime.store, url.rpartition("/")[2]
    store.insert([job := sample_job(run_at=0)])
    fill(store, job, range(1, 3))
    postgres.execute("ALTER TABLE jobkit_jobs SET (autovacuum_enabled = off)", database)
    if analyzed:
        postgres.execute("VACUUM ANALYZE", database)
    look_up_everything(store, job)
    fill(store, job, range(3, MANY))
    look_up_everything(store, job)
    read = "SELECT sum(seq_tup_read) + sum(idx_tup_fetch) FROM pg_stat_user_tables"
    assert 0 < reported(store, postgres, database, read) < MANY / 4


@only_on("postgres")
def test_postgres_stops_counting_at_the_cap_while_it_has_no_statistics(make_kit, url, postgres):
    store, database = make_kit().runtime.store, url.rpartition("/")[2]
    store.insert([job := sample_job(state="succeeded")])
    postgres.execute("ALTER TABLE jobkit_jobs SET (autovacuum_enabled = off)", database)
    store.insert([sample_job(state="succeeded") for _ in range(MANY)])
    for query in (Query(states=("succeeded",)), Query(name=job.name), Query(after=job.id, before="f" * 32)):
        assert store.count(query, 100) == 100
    read = "SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE idx_tup_read > idx_scan"
    assert 0 < reported(store, postgres, database, read) < MANY / 4


@only_on("sqlite")
def test_sqlite_keeps_to_its_indexes(make_kit, monkeypatch):
    steps, connect = [], SqliteConnections._connect

    def counting(*arguments):
        connection = connect(*arguments)
        connection.set_progress_handler(lambda: steps.append(10), 10)
        return connection

    monkeypatch.setattr(SqliteConnections, "_connect", counting)
    store, costs = make_kit().runtime.store, []
    store.insert([job := sample_job(run_at=0)])
    for numbers in (range(1, 10), range(10, MANY)):
        fill(store, job, numbers)
        steps.clear()
        look_up_everything(store, job)
        costs.append(sum(steps))
    assert 0 < costs[1] < costs[0] + MANY


@only_on("sqlite", "postgres")
def test_a_name_is_found_in_every_state_whether_it_is_rare_or_common(make_kit, monkeypatch):
    store = make_kit().runtime.store
    states = ("scheduled", "enqueued", "processing", "succeeded")
    store.insert(jobs := [sample_job(name=name, state=state) for name in ("Sought", "Other") for state in states])
    for most in (100, 2):
        monkeypatch.setitem(selects._MOST_SORTED, "name", most)
        assert store.find(Query(name="Sought", order=Order.OLDEST), 10) == jobs[:4]
        assert store.find(Query(name="Sought", states=states[1:3]), 10) == [jobs[2], jobs[1]]
        assert store.count(Query(name="Sought")) == 4


@on_sql_stores
def test_a_queue_has_its_blocked_jobs_whether_few_things_block_them_or_many(make_kit, monkeypatch):
    store = make_kit().runtime.store
    blockers = (None, LIMIT, "b" * 32)
    store.insert(jobs := [sample_job(queue=queue, blocked_on=each) for queue in ("one", "other") for each in blockers])
    query = Query(states=("enqueued",), queue="one", order=Order.OLDEST)
    for most in (100, 2):
        monkeypatch.setattr(selects, "_MOST_LISTED_KEYS", most)
        assert (store.find(query, 10), store.count(query)) == (jobs[:3], 3)
