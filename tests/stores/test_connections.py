"""How many connections stay open, and what happens when one dies in silence."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from jobkit_core import StoreUnavailable
from jobkit_core.stores import pool as pools
from jobkit_core.stores.retries import Retrier
from jobkit_core.stores.sql.mysql import connections as mysql_connections
from tests.support.kits import PATIENCE, Task, eventually
from tests.support.proxy import Proxy
from tests.support.stores import DURABLE_STORES, only_on

RETRIER = Retrier("test", 2 * PATIENCE, lambda error: None)

on_servers = only_on(*(store for store in DURABLE_STORES if store != "sqlite"))


@pytest.fixture
def proxy(url):
    with Proxy(urlsplit(url).port) as proxy:
        yield proxy


@pytest.fixture
def quick_sweeps(monkeypatch):
    monkeypatch.setattr(pools, "SWEEP_EVERY", 0.2, raising=False)


def burst(jobs, proxy, most):
    """Holds callers up, until they have more connections than that."""

    def once():
        proxy.freeze()
        with ThreadPoolExecutor(10) as pool:
            calls = [pool.submit(call) for call in [jobs.count, lambda: jobs.get(jobs.enqueue(Task()))] * 5]
            time.sleep(0.3)
            proxy.thaw()
            opened = proxy.connections
        for call in calls:
            call.result()
        return opened > most

    eventually(once)


def most_for(url, pooled):
    return pooled + 2 * url.startswith("mongodb")  # PyMongo's monitors


@on_servers
@pytest.mark.usefixtures("quick_sweeps")
def test_a_process_that_makes_no_further_call_gives_back_a_bursts_connections(make_kit, url, proxy):
    jobs = make_kit(url=proxy.route(url), store_timeout=PATIENCE).jobs
    jobs.enqueue(Task())
    burst(jobs, proxy, most_for(url, 4))
    eventually(lambda: proxy.connections <= most_for(url, 2), timeout=30)


@on_servers
@pytest.mark.usefixtures("quick_sweeps")
def test_an_idle_worker_comes_back_to_three_connections(make_kit, url, proxy):
    kit = make_kit(url=proxy.route(url), store_timeout=PATIENCE)
    with kit.worker():
        burst(kit.jobs, proxy, most_for(url, 5))
        eventually(lambda: proxy.connections <= most_for(url, 3), timeout=30)
        assert kit.jobs.wait(kit.jobs.enqueue(Task()), PATIENCE).state == "succeeded"


@on_servers
def test_many_handlers_that_call_the_store_share_a_few_connections(make_kit, url, proxy, monkeypatch):
    monkeypatch.setattr(pools, "_HANGS_AFTER", PATIENCE)  # on a busy machine, a call may be slow
    slots = 60
    together = threading.Barrier(slots)

    def save_often(job, ctx):
        together.wait(PATIENCE)
        for page in range(3):
            ctx.save_checkpoint(page)

    kit = make_kit(save_often, url=proxy.route(url), concurrency=slots, store_timeout=PATIENCE)
    kit.jobs.enqueue_many([Task()] * slots)
    proxy.delay = 0.01
    with kit.worker():
        eventually(lambda: kit.jobs.count(state="succeeded") == slots)
    assert proxy.accepted < slots / 2


@on_servers
def test_a_call_succeeds_after_its_idle_connection_was_dropped_in_silence(make_kit, url, proxy):
    jobs = make_kit(url=proxy.route(url)).jobs
    jobs.enqueue(Task())
    jobs.count()
    proxy.forget()
    time.sleep(1.1)  # a connection is trusted for a second
    jobs.enqueue(Task())
    assert jobs.count() == 2


@only_on("postgres", "mysql", "redis")
def test_a_connection_is_replaced_when_it_is_old(make_kit, url, proxy, monkeypatch):
    monkeypatch.setattr(pools, "_LIFETIME", 1, raising=False)
    jobs = make_kit(url=proxy.route(url)).jobs
    jobs.count()
    accepted = proxy.accepted
    eventually(lambda: jobs.count() == 0 and proxy.accepted > accepted, timeout=10)


@only_on("postgres", "mysql")
def test_a_process_that_is_cut_off_in_a_transaction_loses_its_locks(make_kit, url, proxy, monkeypatch):
    monkeypatch.setattr(mysql_connections, "_SHORTEST_WAIT_TIMEOUT", 1)
    cut_off, jobs = make_kit(url=proxy.route(url), store_timeout=2).jobs, make_kit().jobs
    jobs.cancel(job_id := jobs.enqueue(Task()))
    cut_off.count()
    proxy.freeze_at = b"COMMIT"
    with pytest.raises(StoreUnavailable):
        cut_off.delete(job_id)
    assert jobs.retry(job_id)


@only_on("postgres")
def test_a_listener_leaves_a_server_that_has_fallen_silent(make_kit, url, proxy, postgres):
    listeners = f"SELECT count(*) FROM pg_stat_activity WHERE query ^@ 'LISTEN' AND '{url}' LIKE '%/' || datname"
    with make_kit(url=proxy.route(url), store_timeout=2, lease=2).worker():
        eventually(lambda: postgres.execute(listeners) == "1")
        proxy.forget()
        before = postgres.execute("SELECT now()")
        eventually(lambda: postgres.execute(f"{listeners} AND backend_start > '{before}'") == "1")


@only_on("postgres")
def test_a_silent_host_leaves_time_for_the_next_and_is_then_tried_last(make_kit, url, proxy):
    proxy.freeze()
    kit = make_kit(url=url.replace("@", f"@127.0.0.1:{proxy.port},"), store_timeout=4)
    make_kit().jobs.count()
    assert kit.jobs.get(kit.jobs.enqueue(Task())).state == "enqueued"
    assert proxy.accepted == 1


@only_on("postgres")
def test_silent_hosts_share_the_timeout(make_kit, url, proxy):
    proxy.freeze()
    hosts = ",".join([f"127.0.0.1:{proxy.port}"] * 10)
    began = time.monotonic()
    with pytest.raises(StoreUnavailable, match="after 1 s"):
        make_kit(url=f"postgresql://jobkit@{hosts}/app", store_timeout=1).jobs.count()
    assert time.monotonic() - began < 8


@pytest.mark.usefixtures("quick_sweeps")
def test_whatever_fails_a_connection_has_one_user_and_is_closed_once(monkeypatch):
    monkeypatch.setattr(pools, "_TRUSTED_FOR", 0)
    chance, opened, closed, users = random.Random(1), [], [], {}

    def sometimes_fail(connection=None):
        if chance.random() < 0.05:
            raise ConnectionError

    def connect():
        sometimes_fail()
        opened.append(connection := object())
        return connection

    def use(_):
        with suppress(ConnectionError):
            connection = pool.take()
            assert connection not in closed
            assert users.setdefault(connection, threading.get_ident()) == threading.get_ident()
            time.sleep(chance.random() / 1000)
            if chance.random() < 0.02:
                pool.close()
            del users[connection]
            pool.put(connection, keep=chance.random() < 0.95)

    pool = pools.ConnectionPool(connect, sometimes_fail, closed.append, RETRIER)
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(use, range(1000)))
    eventually(lambda: len(opened) - len(closed) <= 1)
    assert len(set(closed)) == len(closed)


def test_a_thread_that_calls_in_a_loop_lets_a_patient_one_have_its_turn(monkeypatch):
    monkeypatch.setattr(pools, "LONGEST_WAIT", PATIENCE)
    pool, users = pools.ConnectionPool(object, bool, bool, RETRIER), []

    def use_patiently():
        pools.share_connections(lambda: PATIENCE)
        users.append(connection := pool.take())
        pool.put(connection)

    first = pool.take()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(use_patiently)
        eventually(lambda: pool._patient)
        pool.put(first)
        assert (pool.take(), users) == (first, [first])


@pytest.mark.parametrize("hangs_in", ["connect", "call"])
def test_calls_that_hang_do_not_hold_up_the_line(monkeypatch, gate, hangs_in):
    monkeypatch.setattr(pools, "_HANGS_AFTER", 0.1)
    hung = []

    def hang(stage):
        if stage == hangs_in and threading.current_thread().name.startswith("hanging"):
            hung.append(stage)
            gate.wait()

    def use():
        connection = pool.take()
        hang("call")
        pool.put(connection)

    pool = pools.ConnectionPool(lambda: hang("connect") or object(), bool, bool, RETRIER)
    with ThreadPoolExecutor(25, "hanging") as hanging, ThreadPoolExecutor(1) as other:
        try:
            calls = [hanging.submit(use) for _ in range(25)]
            eventually(lambda: len(hung) == len(calls))
            other.submit(use).result(PATIENCE)
        finally:
            gate.set()


def test_callers_past_the_limit_go_in_order_and_a_heartbeat_goes_first(monkeypatch):
    monkeypatch.setattr(pools, "_HANGS_AFTER", 3600)
    pool, served = pools.ConnectionPool(object, bool, bool, RETRIER), []
    held = [pool.take(wait=False) for _ in range(pools._MOST_AT_ONCE)]

    def use(name):
        if name == "heartbeat":
            pools.mark_routine_thread()
        connection = pool.take()
        served.append(name)
        pool.put(connection)

    with ThreadPoolExecutor(6) as threads:
        for place in range(5):
            threads.submit(use, place)
            eventually(lambda place=place: len(pool._line) > place)
        threads.submit(use, "heartbeat").result(PATIENCE)
        pool.put(held.pop())
    assert served == ["heartbeat", 0, 1, 2, 3, 4]


def test_the_wait_in_line_ends_with_the_calls_timeout_and_counts_against_it(monkeypatch):
    monkeypatch.setattr(pools, "_HANGS_AFTER", 3600)
    retrier = Retrier("test", 0.2, lambda error: None)
    pool = pools.ConnectionPool(object, bool, bool, retrier)
    for _ in range(pools._MOST_AT_ONCE):
        pool.take(wait=False)
    retrier.run(pool.take)
    assert retrier.remaining < 0.1
