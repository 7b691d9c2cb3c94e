"""How the SQL store reaches a database through any of SQLAlchemy's dialects, and what its errors mean."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, TypeAlias

from sqlalchemy import URL, Connection, Dialect, event, func, make_url, select
from sqlalchemy.exc import (
    ArgumentError,
    DBAPIError,
    IntegrityError,
    InterfaceError,
    NoSuchModuleError,
    OperationalError,
)

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.model.job import Job
from jobkit_core.model.times import SECOND
from jobkit_core.settings import Settings
from jobkit_core.stores import advice
from jobkit_core.stores.retries import Fault, Retrier, T
from jobkit_core.stores.sql.engines import pooled_engine
from jobkit_core.stores.urls import current_url, missing_driver, unreadable_url

Writer: TypeAlias = Any
"""What runs a dialect's writes: a SQLAlchemy connection by default, and a `Run` function for a `JsonDialect`."""

_SYNC_DRIVERS = {"mssql": "mssql+pymssql", "mssql+aioodbc": "mssql+pyodbc"}
_ZONE_STEP = 15 * 60 * SECOND


def parse_url(text: str) -> URL:
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        url = None
    if url is None or "@" in (url.host or ""):
        raise unreadable_url()
    return url.set(drivername=url.drivername.lower())


@dataclass(eq=False, repr=False)
class Connections:
    url: URL
    folder: Path
    settings: Settings
    retrier: Retrier
    call: Callable[[Callable[[], T]], T]  # opens the store if need be, and retries
    is_local = False

    def __post_init__(self) -> None:
        """Checks the URL, and sets `schema` and `engine`. It must not connect."""
        self.schema = self.settings.sql_schema
        url = self.url.set(drivername=_SYNC_DRIVERS.get(self.url.drivername, self.url.drivername))
        is_pymssql, timeout = url.drivername == "mssql+pymssql", math.ceil(self.settings.store_timeout)
        timeouts = {"timeout": timeout, "login_timeout": timeout} if is_pymssql else {}
        try:
            self.engine = pooled_engine(url, self.retrier, connect_args=timeouts)
        except ImportError as error:
            raise missing_driver(error.name, "mssql" if is_pymssql else None) from None
        except NoSuchModuleError:
            raise ConfigurationError(f"The setting url names {url.drivername}, which SQLAlchemy lacks.") from None

        def connect(dialect: Dialect, *first_arguments: object) -> Any:
            arguments, keywords = dialect.create_connect_args(self.current_url().set(drivername=url.drivername))
            return dialect.connect(*arguments, **{**keywords, **timeouts})

        event.listen(self.engine, "do_connect", connect)

    def current_url(self) -> URL:
        """For a new connection. Unlike `url`, it has the latest password."""
        return parse_url(current_url(self.settings))

    @staticmethod
    def describe(url: URL, folder: Path) -> str:
        return url.set(drivername=url.get_backend_name(), query={}).render_as_string(hide_password=True)

    def connect(self) -> AbstractContextManager[Connection]:
        return self.engine.connect()

    def connect_to_open(self, settings: Settings) -> AbstractContextManager[Connection]:
        """Checks the server, and gives a connection that can create the tables. It may also set `schema`."""
        return self.engine.begin()

    def read(self, work: Callable[[Connection], T]) -> T:
        def read_once() -> T:
            with self.connect() as connection:
                return work(connection)

        return self.call(read_once)

    def write(self, work: Callable[[Writer], T], *, atomic: bool = False, written: Sequence[Job] = ()) -> T:
        """Unless the work is `atomic`, each statement may commit alone. Workers may be woken for the `written` jobs."""
        return self.call(partial(self._write_once, work, atomic, written))

    def _write_once(self, work: Callable[[Writer], T], atomic: bool, written: Sequence[Job]) -> T:
        with self.engine.begin() as connection:
            return work(connection)

    def read_clock(self) -> int:
        """Standard SQL gives the time in an unknown zone, perhaps to the second. So it only corrects a gross error."""
        told = self.read(lambda connection: connection.execute(select(func.current_timestamp())).scalar_one())
        local = time.time_ns() // 1000
        ahead = int(told.replace(tzinfo=UTC).timestamp() * SECOND) - local
        ahead -= round(ahead / _ZONE_STEP) * _ZONE_STEP
        return local + ahead if abs(ahead) > 2 * SECOND else local

    def listen(self, wake: Callable[[], None], stop: Event) -> bool:
        """As `Store.listen`. Returns False at once if the database sends no notifications."""
        return False

    def review(self) -> list[tuple[str, str]]:
        return []

    def close(self) -> None:
        self.engine.dispose()

    def diagnose(self, error: Exception) -> tuple[Fault, str] | None:
        """Drivers share no error codes, so this goes by their words."""
        if isinstance(error, TypeError) and "connect() got an unexpected keyword" in str(error):
            return Fault.REFUSED, f"{error}. Remove that option from url."
        if not isinstance(error, DBAPIError):
            return None
        said = " ".join(str(error.orig).split()).rstrip(".")

        def says(*phrases: str) -> bool:
            return any(phrase in said.lower() for phrase in phrases)

        # A racing writer took the key or made the table, and the next try will see that.
        races = ("deadlock", "is locked", "already", "duplicate", "update conflict", "could not serialize")
        if isinstance(error, IntegrityError) or says(*races):
            return Fault.BUSY, f"{said}. {advice.LOOK_FOR_LOCKS}"
        if says("login failed", "authentication", "denied", "cannot open database"):
            return Fault.REFUSED, f"{said}. Check the user, password and database in url, and that user's privileges."
        if error.connection_invalidated or isinstance(error, OperationalError | InterfaceError):
            return Fault.AWAY, f"{said}. {advice.CHECK_SERVER}"
        return None
