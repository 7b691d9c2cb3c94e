"""SQLAlchemy engines that keep their connections in JobKit's own pool, as every other store does.

SQLAlchemy has no public interface for a custom pool, so this uses three private methods of `Pool`.
pyproject.toml bounds its version for that reason, and tests/stores/test_private_apis.py checks them.
"""

from collections.abc import Callable
from typing import Any, Self, cast

from sqlalchemy import URL, Engine, Pool, create_engine
from sqlalchemy.pool import ConnectionPoolEntry

from jobkit_core.stores.pool import ConnectionPool
from jobkit_core.stores.retries import Retrier


def pooled_engine(
    url: str | URL, retrier: Retrier, check: Callable[[Any], object] | None = None, **options: Any
) -> Engine:
    """`check` is given a connection of the driver, and raises if that is no longer of use. By default it pings."""

    def check_entry(entry: ConnectionPoolEntry) -> None:
        if entry.dbapi_connection:  # one that was invalidated connects again by itself
            (check or engine.dialect.do_ping)(entry.dbapi_connection)

    engine = create_engine(url, poolclass=_Pool, check=check_entry, retrier=retrier, hide_parameters=True, **options)
    return engine


def close_unused(engine: Engine, seconds: float) -> None:
    cast(_Pool, engine.pool).entries.close_unused(seconds)


class _Pool(Pool):
    def __init__(
        self, creator: Any, check: Callable[[ConnectionPoolEntry], None], retrier: Retrier, **options: Any
    ) -> None:
        super().__init__(creator, **options)
        self.entries = ConnectionPool(self._create_connection, check, lambda entry: entry.close(), retrier)

    def dispose(self) -> None:
        self.entries.close()

    def recreate(self) -> Self:
        """It can be used after `dispose`, and resets itself after a fork."""
        return self

    def _do_get(self) -> ConnectionPoolEntry:
        return self.entries.take()

    def _do_return_conn(self, record: ConnectionPoolEntry) -> None:
        self.entries.put(record)
