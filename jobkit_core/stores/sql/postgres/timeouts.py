"""Makes psycopg give up on a silent server within `store_timeout`.

psycopg has no public client-side timeout for a statement, so this overrides two of its undocumented methods.
pyproject.toml bounds its version for that reason, and tests/stores/test_private_apis.py checks both.
"""

import time
from typing import Any, Self

import psycopg

from jobkit_core.stores.retries import Retrier


class TimedConnection(psycopg.Connection[Any]):
    retrier: Retrier
    addresses: int  # each gets an equal share of the time to connect

    @classmethod
    def _connect_attempt(cls, conninfo: str, *, timeout: float) -> Self:
        """libpq's connect_timeout counts whole seconds, is at least 2, and starts afresh for each address."""
        began = time.monotonic()
        try:
            return super()._connect_attempt(conninfo, timeout=min(timeout, cls.retrier.remaining / cls.addresses))
        except Exception:
            cls.retrier.spend(time.monotonic() - began)
            raise

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        if timeout is not None:
            return super().wait(gen, interval, timeout)
        remaining = self.retrier.remaining
        deadline = time.monotonic() + remaining
        try:
            return super().wait(gen, interval, remaining)
        except Exception:
            if time.monotonic() < deadline:
                raise
        raise self.give_up()

    def give_up(self) -> psycopg.OperationalError:
        self.pgconn.finish()
        return psycopg.OperationalError("the server did not answer")
