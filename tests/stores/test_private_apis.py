"""What the SQL store assumes about private parts of its dependencies.

If one of these fails after an upgrade, mend the module that it imports before raising the bound in pyproject.toml.
"""

import socket
from types import SimpleNamespace

import psycopg
import pymysql
import pytest
from sqlalchemy import make_url

from jobkit_core.stores.retries import Retrier
from jobkit_core.stores.sql.engines import pooled_engine
from jobkit_core.stores.sql.mysql import timeouts as mysql_timeouts
from jobkit_core.stores.sql.mysql.urls import connection_parameters
from jobkit_core.stores.sql.postgres import timeouts as postgres_timeouts
from tests.support.kits import PATIENCE
from tests.support.stores import only_on


@pytest.fixture
def retrier():
    spent = []
    return SimpleNamespace(remaining=PATIENCE, spend=spent.append, spent=spent)


@pytest.fixture
def timed_psycopg(retrier):
    return type("Timed", (postgres_timeouts.TimedConnection,), {"retrier": retrier, "addresses": 1})


def test_psycopg_tries_each_address_through_connect_attempt(timed_psycopg, retrier):
    retrier.remaining = 0.05
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(psycopg.errors.ConnectionTimeout):
        timed_psycopg.connect(host="127.0.0.1,127.0.0.1", port=mute.getsockname()[1], connect_timeout=20)
    assert [seconds < 20 for seconds in retrier.spent] == [True, True]


@only_on("postgres")
def test_psycopg_waits_for_a_statement_through_wait(url, timed_psycopg, retrier):
    with timed_psycopg.connect(url, autocommit=True) as connection:
        retrier.remaining = 0.05
        with pytest.raises(psycopg.OperationalError, match="did not answer"):
            connection.execute("SELECT pg_sleep(20)")


@only_on("mysql")
def test_pymysql_looks_up_its_timeout_before_each_read(url, retrier):
    with mysql_timeouts.TimedConnection(retrier, **connection_parameters(make_url(url))) as connection:
        retrier.remaining = 0.05
        with pytest.raises(pymysql.OperationalError, match="timed out"):
            connection.query("SELECT SLEEP(20)")


def test_pymysql_keeps_its_write_timeout_in_the_attribute_that_is_replaced():
    assert vars(pymysql.Connection(defer_connect=True, write_timeout=7))["_write_timeout"] == 7


def test_sqlalchemy_takes_and_returns_connections_through_our_pool(tmp_path):
    engine = pooled_engine(f"sqlite:///{tmp_path}/pool.db", Retrier("test", 1, lambda error: None))
    pool, drivers = engine.pool.entries, []
    for _ in range(2):
        with engine.connect() as connection:
            drivers.append(connection.connection.driver_connection)
            assert pool.in_use == 1
        assert pool.in_use == 0
    engine.dispose()
    assert drivers[0] is drivers[1]
