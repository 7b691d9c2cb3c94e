"""What SQLAlchemy does not tell about a user's SQLite connection."""

import sqlite3
from contextlib import closing
from typing import Any

from sqlalchemy import AdaptedConnection, Connection


def commits_each_statement(connection: Connection) -> bool:
    # With `autocommit=True`, from Python 3.12, the driver ignores commit() and rollback() even after a BEGIN.
    if _autocommit(connection.connection.dbapi_connection) is True:
        return True
    driver: Any = connection.connection.driver_connection
    return driver.isolation_level is None and not driver.in_transaction  # apps often send their own BEGIN


def begins_without_the_write_lock(connection: Connection) -> bool:
    """Once such a transaction has read, any other connection's commit makes its writes fail.

    The driver does not tell which kind of BEGIN an app has sent, so this tries to take the lock. While a third
    writer has it, a plain BEGIN goes unnoticed.
    """
    driver: Any = connection.connection.driver_connection
    if not driver.in_transaction:
        return False
    if _autocommit(connection.connection.dbapi_connection) is False:
        return True
    file = connection.exec_driver_sql("PRAGMA database_list").all()[0].file
    with closing(sqlite3.connect(file, timeout=0)) as rival:
        try:
            rival.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return False
    return True


def _autocommit(dbapi_connection: object) -> object:
    if isinstance(dbapi_connection, AdaptedConnection):
        return dbapi_connection.run_async(_autocommit_under_aiosqlite)
    return getattr(dbapi_connection, "autocommit", None)


async def _autocommit_under_aiosqlite(driver: Any) -> object:
    """aiosqlite does not pass the attribute on. A row factory can read it, on the thread that owns the connection."""
    async with driver.execute("SELECT 1") as cursor:
        cursor.row_factory = lambda plain, row: _autocommit(plain.connection)
        return await cursor.fetchone()
