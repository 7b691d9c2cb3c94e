"""Connections to MySQL and MariaDB that never wait past `store_timeout`, and what their errors mean."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pymysql
from sqlalchemy import Connection, ExceptionContext, event, text
from sqlalchemy.exc import DBAPIError

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.model.job import Job
from jobkit_core.settings import Settings
from jobkit_core.stores import advice
from jobkit_core.stores.retries import Fault, T
from jobkit_core.stores.sql.engines import pooled_engine
from jobkit_core.stores.sql.generic.connections import Connections
from jobkit_core.stores.sql.mysql.timeouts import TimedConnection
from jobkit_core.stores.sql.mysql.urls import connection_parameters

_OLDEST = {"MySQL": (8, 0, 21), "MariaDB": (10, 8)}
_SMALLEST_PACKET = 16 * 2**20
_LARGER_PACKETS = "Raise max_allowed_packet to 16M or more."
_READ_ONLY = (1290, 1792, 1836)
_ADVICE = {
    # A changed row, a duplicate, a lock wait, a deadlock, and a conflict in group replication.
    **dict.fromkeys((1020, 1062, 1205, 1213, 3101), (Fault.BUSY, advice.LOOK_FOR_LOCKS)),
    **dict.fromkeys((1045, 1130, 1698), (Fault.REFUSED, advice.CHECK_LOGIN)),
    1044: (Fault.REFUSED, "Check the database name in url, and grant the user privileges on it."),
    1049: (Fault.REFUSED, "Check the database name in url."),
    **dict.fromkeys((1142, 1143, 1227), (Fault.REFUSED, advice.GRANT)),
    1146: (Fault.REFUSED, "The tables were dropped; restart the app to create them again."),
    1153: (Fault.REFUSED, _LARGER_PACKETS),
    **dict.fromkeys((1021, 1114), (Fault.REFUSED, advice.CHECK_DISK)),
    1665: (Fault.REFUSED, "Set binlog_format to ROW or MIXED."),
    1709: (Fault.REFUSED, "Set innodb_default_row_format to DYNAMIC."),
    3159: (Fault.REFUSED, "Remove the option that turns TLS off from url."),
    **dict.fromkeys(_READ_ONLY, (Fault.AWAY, advice.USE_PRIMARY)),
    **dict.fromkeys((1040, 1203, 1226), (Fault.AWAY, "Raise the server's or the user's limit.")),
    **dict.fromkeys((1969, 3024), (Fault.AWAY, f"{advice.LOOK_FOR_LOCKS} Or raise the time limit for statements.")),
    # A Galera node that is not ready, shutting down, killed, and the client's own codes for a lost server.
    **dict.fromkeys((0, 1047, 1053, 1317, 1927, 2002, 2003, 2006, 2013, 2014, 4031), (Fault.AWAY, advice.CHECK_SERVER)),
}
# Under other defaults a commit would begin a transaction that nobody ends, or a read would be cut short or refused.
# MySQL tells a new connection that autocommit is on even if it is off, so the driver does not set it.
_SESSION = (
    "SET SESSION autocommit = ON, completion_type = NO_CHAIN, sql_select_limit = 18446744073709551615, "
    "sql_big_selects = ON, group_concat_max_len = 1048576, innodb_lock_wait_timeout = %s, wait_timeout = %s"
)
# A process that is cut off in a transaction keeps its locks until the server ends its session. MySQL has only one
# timeout for that and for an idle connection, so this is no shorter than the pauses of an idle worker.
_SHORTEST_WAIT_TIMEOUT = 30


class MySqlConnections(Connections):
    def __post_init__(self) -> None:
        self._parameters = connection_parameters(self.url)
        if not self.url.database:
            raise ConfigurationError("The setting url names no database. End it with one, as in mysql://host/app.")
        # Full names keep the statements right on a user's connection.
        self.schema = self.settings.sql_schema or self.url.database
        options = {"isolation_level": "AUTOCOMMIT", "skip_autocommit_rollback": True}
        self.engine = pooled_engine(
            "mysql+pymysql://", self.retrier, _check_is_primary, creator=lambda: self._connect(), **options
        )
        event.listen(self.engine, "handle_error", _leave_a_replica)

    def _connect(self) -> TimedConnection:
        strict = "STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION"
        # Reading the URL loads its TLS files, which is too slow to repeat for nothing.
        parameters = connection_parameters(self.current_url()) if self.settings.url_function else self._parameters
        connection = TimedConnection(self.retrier, **parameters, charset="utf8mb4", autocommit=True, sql_mode=strict)
        with connection.cursor() as cursor:
            # Without gap locks, claims and inserts never wait for each other.
            cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
            abandoned_after = max(math.ceil(self.settings.store_timeout), _SHORTEST_WAIT_TIMEOUT)
            cursor.execute(_SESSION, [math.ceil(self.retrier.remaining), abandoned_after])
        _check_is_primary(connection)
        return connection

    @contextmanager
    def connect_to_open(self, settings: Settings) -> Iterator[Connection]:
        with self.connect() as connection:
            _check_server(connection)
            try:
                connection.exec_driver_sql("SET SESSION wait_timeout = DEFAULT")  # the app's backup may take long
                yield connection
            finally:
                connection.invalidate()

    def _write_once(self, work: Callable[[Connection], T], atomic: bool, written: Sequence[Job]) -> T:
        with self.connect() as connection:
            try:
                connection.exec_driver_sql("START TRANSACTION")
                answer = work(connection)
                connection.exec_driver_sql("COMMIT")
            except BaseException:
                connection.invalidate()  # rolls back, even after a reply that was cut short
                raise
        return answer

    def read_clock(self) -> int:
        statement = text("SELECT TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))")
        return int(self.read(lambda connection: connection.execute(statement).scalar_one()))

    def review(self) -> list[tuple[str, str]]:
        statement = text("SELECT @@innodb_flush_log_at_trx_commit, @@log_bin, @@sync_binlog")
        flush, has_binlog, sync_binlog = self.read(lambda connection: connection.execute(statement).one())
        unsafe = {} if flush in (1, 3) else {"innodb_flush_log_at_trx_commit": flush}
        if has_binlog and sync_binlog != 1:  # recovery rolls back what the binary log lacks
            unsafe["sync_binlog"] = sync_binlog
        return [
            (f"The server runs with {name} = {value}, so a power cut can lose the newest jobs.", f"Set {name} = 1.")
            for name, value in unsafe.items()
        ]

    def diagnose(self, error: Exception) -> tuple[Fault, str] | None:
        cause = error.orig if isinstance(error, DBAPIError) else error
        if not isinstance(cause, pymysql.Error) or not cause.args:
            return None
        said = str(cause.args[-1] or "the connection is closed").rstrip(".")
        if "CERTIFICATE_VERIFY_FAILED" in said:
            return Fault.REFUSED, f"{said}. {advice.trust_authority('ssl_ca')}"
        if known := _ADVICE.get(cause.args[0]):
            return known[0], f"{said}. {known[1]}"
        return (Fault.REFUSED, f"{said}.") if isinstance(cause, pymysql.OperationalError) else None


def _check_server(connection: Connection) -> None:
    dialect = connection.dialect
    server = "MariaDB" if getattr(dialect, "is_mariadb", False) else "MySQL"
    if (version := dialect.server_version_info or ()) < _OLDEST[server]:
        needed, found = (".".join(map(str, each[:3])) for each in (_OLDEST[server], version))
        raise ConfigurationError(f"JobKit needs {server} {needed} or later, and the server is {found}.")
    # With less, a job could be accepted whose outcome can never be stored.
    if (packet := connection.exec_driver_sql("SELECT @@max_allowed_packet").scalar_one()) < _SMALLEST_PACKET:
        raise ConfigurationError(f"The server's max_allowed_packet is {packet} bytes. {_LARGER_PACKETS}")
    try:
        connection.exec_driver_sql("DO GET_LOCK('jobkit check', 0), RELEASE_LOCK('jobkit check')")
    except DBAPIError as error:
        if "GET_LOCK" not in str(error.orig):
            raise
        raise ConfigurationError(
            f"JobKit needs GET_LOCK, and the server refuses it: {error.orig}. On a Galera cluster, upgrade MariaDB, "
            "or on Percona's set pxc_strict_mode to PERMISSIVE, and point url at one node."
        ) from None


def _check_is_primary(connection: Any) -> None:
    """A demoted primary goes on taking the writes of a user with SUPER or READ ONLY ADMIN, and they are lost."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT @@read_only")
        (read_only,) = cursor.fetchone()
    if read_only not in (0, "OFF"):
        connection.close()
        raise pymysql.OperationalError(_READ_ONLY[0], "The server is read-only")


def _leave_a_replica(context: ExceptionContext) -> None:
    """A demoted primary keeps its connections. New ones look the host up again."""
    if next(iter(context.original_exception.args), None) in _READ_ONLY:
        context.is_disconnect = True
