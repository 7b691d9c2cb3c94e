"""Connections to PostgreSQL that never wait past `store_timeout`, and what their errors mean."""

import math
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from selectors import EVENT_READ, DefaultSelector
from threading import Event
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from sqlalchemy import URL, Connection, event, func, select
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg
from sqlalchemy.exc import DBAPIError

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.model.job import ENQUEUED, SCHEDULED, Job
from jobkit_core.settings import Settings
from jobkit_core.stores import advice
from jobkit_core.stores.pool import LONGEST_WAIT, ConnectionPool
from jobkit_core.stores.retries import Fault, T
from jobkit_core.stores.sql.engines import close_unused, pooled_engine
from jobkit_core.stores.sql.generic.connections import Connections
from jobkit_core.stores.sql.json_dialect import Run
from jobkit_core.stores.sql.postgres.floor import Floor
from jobkit_core.stores.sql.postgres.statements import DirectConnection

CLOCK = "CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS bigint)"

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
_ADDRESS = ("host", "hostaddr", "port")
_OLDEST = 12  # for plan_cache_mode
_ENCODINGS = ("UTF8", "SQL_ASCII")  # the second stores bytes as they come
_ADVICE = {
    **dict.fromkeys(("40001", "40P01", "55P03"), (Fault.BUSY, advice.LOOK_FOR_LOCKS)),
    "42501": (Fault.REFUSED, advice.GRANT),
    "42P01": (Fault.REFUSED, "The tables were dropped; restart the app to create them again."),
    "25006": (Fault.AWAY, advice.USE_PRIMARY),
    "25P03": (Fault.AWAY, advice.CHECK_SERVER),  # this process was stalled in a transaction
    "53100": (Fault.AWAY, advice.CHECK_DISK),
    "53300": (Fault.AWAY, "Raise max_connections, or put a pooler in front."),
    "57014": (Fault.AWAY, f"{advice.LOOK_FOR_LOCKS.rstrip('.')}, or raise statement_timeout."),
}
_RISKS = {
    "fsync": "a power cut can corrupt the database",
    "full_page_writes": "a power cut can corrupt the database",
    "synchronous_commit": "a crash can lose the newest jobs",
}
_KEEP_FOR_SEARCHES = 40.0
# NOTIFY takes a server-wide lock at commit, so in a burst a process sends one per interval, marked with `_MORE`.
# A listener makes up for those that were left out by waking its worker again after each of these pauses.
_MORE = "more"
_NOTIFY_INTERVAL = 0.005
_WAKE_AGAIN = (0.006, 0.02, 0.1)
_NOTIFIES = "jobkit_notifies"
_state = attrgetter("state")
# A listener sends nothing, so a NAT would drop its connection, and nobody would notice.
_KEEPALIVES = {"keepalives_idle": 30, "keepalives_interval": 10, "keepalives_count": 3}
_OPTIONS_OF_OTHER_DRIVERS = ("prepared_statement_cache_size", "statement_cache_size", "async_fallback", "pgbouncer")


class PostgresConnections(Connections):
    """Two pools that grow on demand, so that a heartbeat never waits for a connection."""

    def __post_init__(self) -> None:
        self.schema = self.settings.sql_schema
        self.floor = Floor()
        self._reached: dict[str, str] = {}  # the address of the last connection
        self._channel = f"jobkit_{zlib.crc32(self.settings.namespace.encode()):08x}"
        self._written_at = self._silent_until = 0.0
        hosts = _listed(_connection_parameters(self.url), "host")
        addresses = max(2, len(hosts))  # even one host's name may have several
        limits = {"retrier": self.retrier, "addresses": addresses}
        self._connection_class: type[DirectConnection] = type("Connection", (DirectConnection,), limits)
        self.engine = pooled_engine(
            "postgresql+psycopg://",
            self.retrier,
            creator=partial(self._connect, "SET jit = off", prepare=False),
            isolation_level="AUTOCOMMIT",
            pool_reset_on_return=None,
            use_native_hstore=False,
        )
        # A process that is cut off in a transaction would keep its locks until the server's keepalive, for hours.
        abandoned = f"SET idle_in_transaction_session_timeout = {math.ceil(self.settings.store_timeout * 1000)}"
        connect = partial(self._connect, f"{abandoned}; {_INDEX_PLANS_ONLY}", prepare=True)
        self._writes = ConnectionPool(connect, DirectConnection.check, DirectConnection.close, self.retrier)

    @staticmethod
    def describe(url: URL, folder: Path) -> str:
        shown = {option: url.query[option] for option in ("host", "port") if option in url.query}
        return url.set(drivername="postgresql", query=shown).render_as_string(hide_password=True)

    @contextmanager
    def connect_to_open(self, settings: Settings) -> Iterator[Connection]:
        with self.engine.execution_options(isolation_level="READ COMMITTED").begin() as connection:
            # Full names keep the statements right on a user's connection, whatever its search path.
            if not (schema := settings.sql_schema or connection.scalar(select(func.current_schema()))):
                raise ConfigurationError("The user's search_path names no schema that exists. Set the setting schema.")
            self.schema = schema
            yield connection
        self.engine.dispose()  # most workers never search, and connections are few

    def fetch(self, statement: str, **parameters: object) -> Sequence[Any]:
        rows: Sequence[Any] = self.write(lambda run: run(statement, parameters).fetchall())
        return rows

    def _write_once(self, work: Callable[[Run], T], atomic: bool, written: Sequence[Job]) -> T:
        """Straight on the driver, as SQLAlchemy's share of a single insert would be a third of its time."""
        states = set(map(_state, written)) if written else ()
        wakes = ENQUEUED in states or SCHEDULED in states
        connection = self._take()
        try:
            if atomic:
                connection.discard_reply()
                with connection.transaction():
                    answer = work(connection.run)
            elif wakes and connection.can_follow_up and not self._is_burst():
                wakes = False
                answer = work(partial(connection.run, follow_up=self._notification()))
            else:
                answer = work(connection.run)
        except BaseException as error:
            is_idle = connection.pgconn.transaction_status == TransactionStatus.IDLE
            # After a failover, a new connection may reach the new primary.
            if not is_idle or isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                self.close()
            self._writes.put(connection)
            raise
        if ENQUEUED in states:
            self.floor.lower_for(written)
        if wakes and (notification := self._notification()):
            connection.send(notification)  # nobody waits for it, or hears if it fails
        self._writes.put(connection)
        return answer

    def notify_at_commit(self, connection: Connection) -> None:
        """For a user's transaction."""
        event.listen(connection, "commit", self._before_commit)
        connection.info[_NOTIFIES] = True

    def _before_commit(self, connection: Connection) -> None:
        if connection.info.pop(_NOTIFIES, False) and (notification := self._notification()):
            connection.exec_driver_sql(notification)

    def _is_burst(self) -> bool:
        return time.monotonic() - self._written_at < _NOTIFY_INTERVAL

    def _notification(self) -> str | None:
        is_burst = self._is_burst()
        now = self._written_at = time.monotonic()
        if not self.settings.notify or now < self._silent_until:
            return None
        if not is_burst:
            return f"NOTIFY {self._channel}"
        self._silent_until = now + _NOTIFY_INTERVAL
        return f"NOTIFY {self._channel}, '{_MORE}'"

    def listen(self, wake: Callable[[], None], stop: Event) -> bool:
        with self.call(partial(self._connect, "", prepare=False)) as connection, suppress(psycopg.OperationalError):
            if connection.pooled:  # a pooler would pass the LISTEN on to its other clients
                return False
            connection.execute(f"LISTEN {self._channel}".encode())
            wake()
            pauses: list[float] = []
            faults = self.retrier.faults
            with DefaultSelector() as selector:  # waiting in `notifies` would take half of an idle worker's time
                selector.register(connection, EVENT_READ)
                # After a failover the old server may keep this connection open in silence. The caller listens again.
                while not stop.is_set() and self.retrier.faults == faults:
                    is_readable = selector.select(pauses[0] if pauses else 0.25)
                    heard = list(connection.notifies(timeout=0)) if is_readable else []
                    if heard or pauses:
                        wake()
                    if any(each.payload == _MORE for each in heard):
                        pauses = list(_WAKE_AGAIN)
                    elif not heard:
                        pauses = pauses[1:]
        return True

    def read_clock(self) -> int:
        """A worker reads the clock a few times a minute, which is also when it gives up a connection for searches."""
        now = int(self.fetch(f"SELECT {CLOCK}")[0][0])
        close_unused(self.engine, _KEEP_FOR_SEARCHES)
        return now

    def review(self) -> list[tuple[str, str]]:
        values = self.read(lambda connection: connection.execute(select(*map(func.current_setting, _RISKS))).one())
        off = [name for name, value in zip(_RISKS, values, strict=True) if value == "off"]
        return [(f"PostgreSQL runs with {name} off, so {_RISKS[name]}.", f"Set {name} = on.") for name in off]

    def close(self) -> None:
        self.engine.dispose()
        self._writes.close()

    def diagnose(self, error: Exception) -> tuple[Fault, str] | None:
        cause = error.orig if isinstance(error, DBAPIError) else error
        if not isinstance(cause, psycopg.Error):
            return None
        said = str(cause).strip().split("\n")[0].rstrip(".")
        if known := _ADVICE.get("25006" if "read-only" in said else cause.sqlstate or ""):
            return known[0], f"{said}. {known[1]}"
        if not isinstance(cause, psycopg.OperationalError | psycopg.InterfaceError):
            return None
        # libpq gives no SQLSTATE for a failed connection, only the server's words.
        if any(words in said for words in ("authentication failed", "no password", "does not exist", "pg_hba")):
            return Fault.REFUSED, f"{said}. Check the user, password and database name in url."
        return Fault.AWAY, f"{said}. {advice.CHECK_SERVER}"

    def _take(self) -> DirectConnection:
        """Skips a connection that is still running a NOTIFY, so that the next write does not wait for it."""
        connection = self._writes.take()
        if not connection.is_busy_after(LONGEST_WAIT if self._writes.is_quiet else 0):
            return connection
        try:
            return self._writes.take(wait=False)
        finally:
            self._writes.put(connection)

    def _connect(self, session_settings: str, *, prepare: bool) -> DirectConnection:
        defaults = {
            **_KEEPALIVES,
            "connect_timeout": math.ceil(self.retrier.remaining),
            "fallback_application_name": "jobkit",
            "target_session_attrs": "read-write",  # after a failover, a name may still lead to the old primary
        }
        given = _host_first(_connection_parameters(self.current_url()), self._reached)
        parameters = {**defaults, **given, "client_encoding": "utf8"}
        connection = self._connection_class.connect(**parameters, autocommit=True, prepare_threshold=None)
        try:
            self._reached = {name: str(getattr(connection.info, name)) for name in _ADDRESS}
            _check_server(connection.info)
            # A pooler makes up the process id that it reports. Its sessions are shared with the app.
            served_by = connection.execute("SELECT pg_backend_pid()").fetchall()[0][0]
            connection.pooled = served_by != connection.pgconn.backend_pid
            if session_settings and not connection.pooled:
                connection.execute(session_settings.encode())
                connection.prepares = prepare
        except BaseException:
            connection.close()
            raise
        return connection


def _listed(parameters: dict[str, Any], name: str) -> list[str]:
    return str(parameters.get(name, "")).split(",")


def _host_first(parameters: dict[str, Any], reached: dict[str, str]) -> dict[str, Any]:
    """Moves the host that answered to the front, so that a silent one before it delays only one connection."""
    lists = {name: _listed(parameters, name) for name in _ADDRESS}
    lists = {name: values for name, values in lists.items() if len(values) > 1}
    for position, values in enumerate(zip(*lists.values(), strict=False)):
        if all(value in ("", reached.get(name)) for name, value in zip(lists, values, strict=True)):
            return parameters | {name: ",".join(each[position:] + each[:position]) for name, each in lists.items()}
    return parameters


def _check_server(info: psycopg.ConnectionInfo) -> None:
    if (major := info.server_version // 10_000) < _OLDEST:
        raise ConfigurationError(f"JobKit needs PostgreSQL {_OLDEST} or later, and the server is {major}.")
    if (encoding := info.parameter_status("server_encoding")) not in _ENCODINGS:
        raise ConfigurationError(
            f"The database's encoding is {encoding}, which cannot hold every job. Use one with ENCODING 'UTF8'."
        )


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
