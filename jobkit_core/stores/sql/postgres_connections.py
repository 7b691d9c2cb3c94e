"""Connections to PostgreSQL that never wait past `store_timeout`, and what their errors mean."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cached_property, lru_cache, partial
from selectors import EVENT_READ, DefaultSelector
from typing import Any, Self, TypeVar

import psycopg
from psycopg import generators
from psycopg.pq import TransactionStatus
from sqlalchemy import URL, Engine, text
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.exc import DBAPIError

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.stores.pool import LONGEST_WAIT, ConnectionPool
from jobkit_core.stores.retries import Fault, Retrier
from jobkit_core.stores.sql.engines import pooled_engine
from jobkit_core.stores.sql.json_store import Rows, Run

T = TypeVar("T")

# A job table swings between empty and huge faster than its statistics follow, and a plan that was prepared
# while it was empty would scan it whole. These leave the planner only the index lookups.
_INDEX_PLANS_ONLY = (
    "SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off; "
    "SET enable_material = off; SET plan_cache_mode = force_generic_plan; SET jit = off; "
    "SET default_transaction_isolation = 'read committed'; "
    # An app may give up durable commits for its role, and a stored job must still survive a crash.
    "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'; "
    # The default method takes most of the time of storing a large job.
    "SELECT set_config(name, 'lz4', false) FROM pg_settings "
    "WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)"
)
_NO_TRANSACTION = nullcontext()
_OLDEST = 12  # for plan_cache_mode
_ENCODINGS = ("UTF8", "SQL_ASCII")  # the second stores bytes as they come
_FIXES = {
    "25006": "Point url at the primary server.",
    "53100": "Check that the server's disk has room.",
    "53300": "Raise max_connections, or put a pooler in front.",
    "57014": "Look for a long transaction that holds locks on JobKit's tables, or raise statement_timeout.",
}
# A listener sends nothing, so a NAT would drop its connection, and nobody would notice.
_KEEPALIVES = {"keepalives_idle": 30, "keepalives_interval": 10, "keepalives_count": 3}
_OPTIONS_OF_OTHER_DRIVERS = (
    "prepared_statement_cache_size",
    "statement_cache_size",
    "async_fallback",
    "pgbouncer",
)


class _Connection(psycopg.Connection[Any]):
    retrier: Retrier
    shares = 2  # of the time to connect. Even one host's name may have several addresses
    pooled = False
    _was_told = False

    @classmethod
    def _connect_attempt(cls, conninfo: str = "", **options: Any) -> Self:
        """libpq's connect_timeout counts whole seconds, is at least 2, and starts afresh for each address."""
        began = time.monotonic()
        options["timeout"] = min(options["timeout"], cls.retrier.remaining / cls.shares)
        try:
            return super()._connect_attempt(conninfo, **options)
        except Exception:
            cls.retrier.spend(time.monotonic() - began)
            raise

    def check(self) -> None:
        self.skip_answer()
        self.execute("", prepare=False)

    def run(self, statement: str, values: dict[str, Any]) -> Rows:
        """The rows are good until the next call."""
        return self._cursor.execute(_pyformat(statement), values)

    def tell(self, statement: str) -> None:
        """Sends it, and leaves the answer for `skip_answer`. A broken connection shows at its next use."""
        with suppress(psycopg.OperationalError):
            self.pgconn.send_query(statement.encode())
            self._was_told = True

    def is_still_answering(self, after: float) -> bool:
        if self._was_told:
            with suppress(psycopg.OperationalError):
                self.pgconn.consume_input()
                if after and self.pgconn.is_busy():
                    with DefaultSelector() as selector:
                        selector.register(self, EVENT_READ)
                        return not selector.select(after)
                return bool(self.pgconn.is_busy())
        return False

    def skip_answer(self) -> None:
        if self._was_told:
            self._was_told = False
            self.wait(generators.execute(self.pgconn))

    @cached_property
    def _cursor(self) -> psycopg.Cursor[Any]:
        """A cursor remembers how to convert each type, and a new one would have to look that up again."""
        return self.cursor(binary=True)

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
        self.pgconn.finish()
        raise psycopg.OperationalError("the server did not answer")


class PostgresConnections:
    """Two pools that grow on demand, so that a heartbeat never waits for a connection."""

    def __init__(self, url: URL, retrier: Retrier) -> None:
        self._parameters = _connection_parameters(url)
        self._retrier = retrier
        self._connection_class: type[_Connection] = type(
            "Connection",
            (_Connection,),
            {"retrier": retrier, "shares": max(2, len(_listed(self._parameters, "host")))},
        )
        self.reads = _engine(partial(self._connect, "SET jit = off", prepare=False))
        self._writes = ConnectionPool(
            partial(self._connect, _INDEX_PLANS_ONLY, prepare=True), _Connection.check, _Connection.close
        )

    def write(self, work: Callable[[Run], T], atomic: bool, afterword: Callable[[], str | None] | None) -> T:
        """Straight on the driver, as SQLAlchemy's share of a single insert would be a third of its time.

        `afterword` may give a statement that follows the commit. Nobody waits for it, or hears if it fails.
        """
        connection = self._take()
        try:
            connection.skip_answer()
            with connection.transaction() if atomic else _NO_TRANSACTION:
                answer = work(connection.run)
        except BaseException as error:
            is_idle = connection.pgconn.transaction_status == TransactionStatus.IDLE
            # After a failover, a new connection may reach the new primary.
            is_sound = is_idle and not isinstance(error, psycopg.errors.ReadOnlySqlTransaction)
            if not is_sound:
                self.close()
            self._writes.put(connection)
            raise
        if afterword and (statement := afterword()):
            connection.tell(statement)
        self._writes.put(connection)
        return answer

    def listener(self) -> _Connection:
        return self._connect("", prepare=False)

    def close(self) -> None:
        self.reads.dispose()
        self._writes.close()

    def _take(self) -> _Connection:
        """A caller who writes again at once would otherwise wait for the last afterword."""
        connection = self._writes.take()
        if not connection.is_still_answering(LONGEST_WAIT if self._writes.is_quiet else 0):
            return connection
        try:
            return self._writes.take(wait=False)
        finally:
            self._writes.put(connection)

    def _connect(self, session_settings: str, *, prepare: bool) -> _Connection:
        defaults = {
            **_KEEPALIVES,
            "connect_timeout": math.ceil(self._retrier.remaining),
            "fallback_application_name": "jobkit",
            "target_session_attrs": "read-write",  # after a failover, a name may still lead to the old primary
        }
        connection = self._connection_class.connect(
            **{**defaults, **self._parameters, "client_encoding": "utf8"},
            autocommit=True,
            prepare_threshold=None,
        )
        try:
            self._parameters = _host_first(self._parameters, connection.info)
            _check_server(connection.info)
            # A pooler makes up the process id that it reports. Its sessions are shared with the app.
            served_by = connection.execute("SELECT pg_backend_pid()").fetchall()[0][0]
            connection.pooled = served_by != connection.pgconn.backend_pid
            if session_settings and not connection.pooled:
                connection.execute(session_settings.encode())
                connection.prepare_threshold = 0 if prepare else None
        except BaseException:
            connection.close()
            raise
        return connection


def _listed(parameters: dict[str, Any], name: str) -> list[str]:
    return str(parameters.get(name, "")).split(",")


def _host_first(parameters: dict[str, Any], reached: psycopg.ConnectionInfo) -> dict[str, Any]:
    """So that a silent host before it in the URL holds up only one connection."""
    lists = {name: _listed(parameters, name) for name in ("host", "hostaddr", "port")}
    lists = {name: values for name, values in lists.items() if len(values) > 1}
    for position, values in enumerate(zip(*lists.values(), strict=False)):
        if all(value in ("", str(getattr(reached, name))) for name, value in zip(lists, values, strict=True)):
            return parameters | {name: ",".join(each[position:] + each[:position]) for name, each in lists.items()}
    return parameters


def _check_server(info: psycopg.ConnectionInfo) -> None:
    if (major := info.server_version // 10_000) < _OLDEST:
        raise ConfigurationError(f"JobKit needs PostgreSQL {_OLDEST} or later, and the server is {major}.")
    if (encoding := info.parameter_status("server_encoding")) not in _ENCODINGS:
        raise ConfigurationError(
            f"The database's encoding is {encoding}, which cannot hold every job. Use one with ENCODING 'UTF8'."
        )


def _engine(connect: Callable[[], _Connection]) -> Engine:
    return pooled_engine(
        "postgresql+psycopg://",
        creator=connect,
        isolation_level="AUTOCOMMIT",
        pool_reset_on_return=None,
        use_native_hstore=False,
    )


@lru_cache(256)
def _pyformat(statement: str) -> bytes:
    return str(text(statement).compile(dialect=PGDialect_psycopg(paramstyle="pyformat"))).encode()


def _connection_parameters(url: URL) -> dict[str, Any]:
    if ssl := url.normalized_query.get("ssl"):  # asyncpg's spelling
        mode = {"true": "require", "1": "require", "false": "disable", "0": "disable"}.get(ssl[0].lower(), ssl[0])
        url = url.update_query_dict({"sslmode": mode})
    url = url.difference_update_query(["ssl", *_OPTIONS_OF_OTHER_DRIVERS])
    parameters: dict[str, Any] = dict(PGDialect_psycopg().create_connect_args(url)[1])
    known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
    if unknown := sorted(set(parameters) - known):
        raise ConfigurationError(f"The setting url has the option {unknown[0]!r}, which libpq lacks. Remove it.")
    return parameters


def describe(url: URL) -> str:
    shown = {option: url.query[option] for option in ("host", "port") if option in url.query}
    return url.set(drivername="postgresql", query=shown).render_as_string(hide_password=True)


def diagnose(error: Exception) -> tuple[Fault, str] | None:
    cause = error.orig if isinstance(error, DBAPIError) else error
    if not isinstance(cause, psycopg.Error):
        return None
    said = str(cause).strip().split("\n")[0].rstrip(".")
    code = cause.sqlstate or ""
    if code in ("40001", "40P01", "55P03"):
        return Fault.BUSY, f"{said}. Look for a long transaction that holds locks on JobKit's tables."
    if code == "42501":
        return Fault.REFUSED, f"{said}. Grant the user that privilege."
    if code == "42P01":
        return Fault.REFUSED, f"{said}. The tables were dropped; restart the app to create them again."
    if fix := _FIXES.get("25006" if "read-only" in said else code):
        return Fault.AWAY, f"{said}. {fix}"
    if not isinstance(cause, psycopg.OperationalError | psycopg.InterfaceError):
        return None
    # libpq gives no SQLSTATE for a failed connection, only the server's words.
    if any(words in said for words in ("authentication failed", "no password", "does not exist", "pg_hba")):
        return Fault.REFUSED, f"{said}. Check the user, password and database name in url."
    return Fault.AWAY, f"{said}. Check that the server is running, and the host and port in url."
