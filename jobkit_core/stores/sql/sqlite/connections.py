"""A process's connections to one SQLite file: one that writes, and a pool that reads."""

import os
import sqlite3
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from sqlalchemy import URL, Connection, QueuePool, create_engine
from sqlalchemy.exc import DBAPIError

from jobkit_core.concurrency.forks import ForkAware, notice_fork, reset_after_fork
from jobkit_core.model.errors import ConfigurationError
from jobkit_core.model.job import Job
from jobkit_core.settings import Settings
from jobkit_core.stores.formats import missing_schema
from jobkit_core.stores.retries import Fault, T
from jobkit_core.stores.sql.generic.connections import Connections
from jobkit_core.stores.sql.json_dialect import Fetched, Result, Run

# SQLite's own wait for a lock backs off to 100 ms, and would lose every race to a busy writer.
_LOCK_WAIT = 0.005
_LOG_BYTES = 3_800_000  # below the size at which the app's own connections would checkpoint
_LOG_INTERVAL = 0.005
_MOST_WRITES = 180  # that many small ones stay within those bytes. A file that has to grow is slower to sync
# How often to poll for other processes' commits: the longer ago the last job was, the more seldom.
_SHORTEST_POLL, _LONGEST_POLL = 0.001, 0.05
_POLLS_PER_WAIT = 25
_SHARED_LOCK_BYTES = (2**30 + 2, 510)  # where SQLite's file format puts the readers' lock, and its length
_FOR_THE_WRITER = "temp_store = MEMORY"  # its temporary data is never more than one batch
_SETTINGS = (
    "synchronous = FULL",
    "fullfsync = ON",  # on macOS a plain sync stops at the disk's cache
    "wal_autocheckpoint = 0",
    f"journal_size_limit = {_LOG_BYTES}",  # so that the file is larger only while the log is
)


class SqliteConnections(Connections, ForkAware):
    is_local = True

    def __post_init__(self) -> None:
        if sqlite3.sqlite_version_info < (3, 35):
            raise ConfigurationError(f"JobKit needs SQLite 3.35 or later, and Python has {sqlite3.sqlite_version}.")
        self.path = _path(self.url, self.folder)
        self.schema = None  # SQLite has none, so the setting is ignored
        self.claimed_at = 0.0
        self._log = f"{self.path.resolve()}-wal"
        self._check_log_at = 0.0
        self._writes = 0  # since the last checkpoint
        self.engine = create_engine(
            "sqlite://", creator=lambda: self._connect(), poolclass=QueuePool, max_overflow=-1, hide_parameters=True
        )
        self._writer: sqlite3.Connection | None = None
        self._has_connected = False
        self._unclosable: list[object] = []
        self._reset_locks()
        reset_after_fork(self)
        _open.add(self)

    @staticmethod
    def describe(url: URL, folder: Path) -> str:
        return f"sqlite:///{_path(url, folder)}"

    def read_clock(self) -> int:
        return time.time_ns() // 1000

    @contextmanager
    def connect_to_open(self, settings: Settings) -> Iterator[Connection]:
        if not settings.create_schema and not self.path.exists():
            raise missing_schema(settings)
        if self.path.parent == self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
        with self.connect() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            yield connection

    def after_fork(self) -> None:
        """A fork that ran no hook leaves the parent's connections open. They must close before any other opens."""
        was_in_use = self._writing.locked() or self._readers
        self._reset_locks()
        if self in _held:
            return
        if was_in_use:  # closing would roll back the parent's transaction in the shared memory, or hang
            self._unclosable += [self._writer, self.engine.pool]
            self._writer = None
            self.engine.dispose(close=False)
        elif self._has_connected:
            with _as_another_reader(self.path):
                self.close()

    def _reset_locks(self) -> None:
        self._writing = threading.Lock()
        self._reading = threading.Condition()
        self._readers = 0

    def _write_once(self, work: Callable[[Run], T], atomic: bool, written: Sequence[Job]) -> T:
        """Unless it is atomic, the work holds the writer only for each statement, and not while it packs rows."""
        if not atomic:
            return work(self.run)
        writer = self._take_writer()
        try:
            writer.execute("BEGIN IMMEDIATE")
            with writer:
                answer = work(writer.execute)
            self._checkpoint_if_due(writer)
            return answer
        finally:
            self._writing.release()

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        with self._as_a_reader(), self.engine.connect() as connection:
            yield connection

    def look_up(self, work: Callable[[Run], T]) -> T:
        """Reads straight on the driver, as SQLAlchemy's share of a short read would be most of its time."""

        def look_up_once() -> T:
            with self._as_a_reader(), closing(self.engine.raw_connection()) as connection:
                return work(connection.cursor().execute)

        return self.call(look_up_once)

    @contextmanager
    def _as_a_reader(self) -> Iterator[None]:
        with self._reading:
            self._readers += 1
        try:
            yield
        finally:
            with self._reading:
                self._readers -= 1
                self._reading.notify_all()

    def listen(self, wake: Callable[[], None], stop: threading.Event) -> bool:
        self.call(lambda: None)  # opens the store
        seen = None
        while not stop.is_set():
            if (version := self._data_version()) not in (seen, None):
                seen = version
                wake()
            pause = (time.monotonic() - self.claimed_at) / _POLLS_PER_WAIT
            time.sleep(min(max(pause, _SHORTEST_POLL), _LONGEST_POLL))
        return True

    def _data_version(self) -> int | None:
        """Changes when any connection but the writer commits. `None` while that cannot be asked."""
        if not self._writing.acquire(blocking=False):
            return None
        try:
            self._writer = self._writer or self._connect(_FOR_THE_WRITER)
            return int(self._writer.execute("PRAGMA data_version").fetchall()[0][0])
        except sqlite3.OperationalError:
            return None
        finally:
            self._writing.release()

    def close(self) -> None:
        notice_fork()
        self.close_and_hold()
        self.release()

    def close_and_hold(self) -> None:
        self._writing.acquire()
        self._reading.acquire()
        self._reading.wait_for(lambda: not self._readers)
        self.engine.dispose()
        if self._writer:
            self._writer.close()
            self._writer = None

    def release(self) -> None:
        self._reading.release()
        self._writing.release()

    def run(self, statement: str, parameters: dict[str, Any] | tuple[Any, ...]) -> Result:
        """A statement that commits by itself."""
        writer = self._take_writer()
        try:
            cursor = writer.execute(statement, parameters)
            fetched = Fetched(cursor.fetchall(), cursor.rowcount)
            self._checkpoint_if_due(writer)
            return fetched
        finally:
            self._writing.release()

    def _checkpoint_if_due(self, writer: sqlite3.Connection) -> None:
        """In place of SQLite's own checkpoints, which do not hold the write lock.

        Before 3.51.3, one that races with another connection's restart of the log can lose commits.
        """
        self._writes += 1
        if (now := time.monotonic()) < self._check_log_at and self._writes < _MOST_WRITES:
            return
        self._check_log_at = now + _LOG_INTERVAL
        with suppress(OSError, sqlite3.Error, DBAPIError):  # the write has landed, and the next one tries again
            if self._writes >= _MOST_WRITES or os.path.getsize(self._log) > _LOG_BYTES:
                self._writes = 0
                writer.execute("BEGIN IMMEDIATE")
                with writer, self.connect() as connection:
                    connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)").all()

    def _take_writer(self) -> sqlite3.Connection:
        if not (self._writing.acquire(False) or self._writing.acquire(timeout=self.retrier.remaining)):
            raise sqlite3.OperationalError("database is locked")
        try:
            writer = self._writer = self._writer or self._connect(_FOR_THE_WRITER)
        except BaseException:
            self._writing.release()
            raise
        return writer

    def _connect(self, *settings: str) -> sqlite3.Connection:
        if self._unclosable:
            raise ConfigurationError(
                "This process was forked, without Python's fork hooks, while another thread used the SQLite file, "
                "so its writes could be lost. Load the app after the fork, as with uWSGI's --lazy-apps."
            )
        self._has_connected = True
        connection = sqlite3.connect(self.path, timeout=_LOCK_WAIT, isolation_level=None, check_same_thread=False)
        try:
            for setting in (*_SETTINGS, *settings):
                connection.execute(f"PRAGMA {setting}")
        except BaseException:
            connection.close()
            raise
        return connection

    def diagnose(self, error: Exception) -> tuple[Fault, str] | None:
        cause = error.orig if isinstance(error, DBAPIError) else error
        if isinstance(cause, sqlite3.OperationalError) and ("is locked" in str(cause) or "locking" in str(cause)):
            return Fault.BUSY, (
                "another connection holds the file's write lock. If that is the caller's own open transaction, "
                "pass it as session=, make the step a steps.transaction, or commit first."
            )
        if isinstance(cause, sqlite3.OperationalError) and "json_" in str(cause):
            return Fault.REFUSED, f"{cause}. Use a Python whose SQLite is 3.38 or later, or was built with JSON."
        if isinstance(cause, OSError | sqlite3.OperationalError) or type(cause) is sqlite3.DatabaseError:
            return Fault.REFUSED, (
                f"{cause}. Check that the folder exists and is writable, that the disk has room, "
                "and that the file is a SQLite database."
            )
        return None


def _path(url: URL, folder: Path) -> Path:
    if url.host or url.password or not url.database or ":memory:" in url.database or url.database.startswith("file:"):
        raise ConfigurationError(
            "A SQLite url needs a file's path, as in sqlite:///jobs.db or sqlite:////var/lib/app/jobs.db. "
            "For a store without a file, use memory://."
        )
    return folder / Path(url.database).expanduser()


@contextmanager
def _as_another_reader(path: Path) -> Iterator[None]:
    """The last connection to close deletes the log by its name. For an inherited one, that may be a newer log.

    Unlike SQLite's own locks, one on an open file description also counts against this process.
    """
    if sys.platform != "linux" or not path.exists():
        yield
        return
    import fcntl

    def lock(kind: int) -> None:
        fcntl.fcntl(file, fcntl.F_OFD_SETLKW, struct.pack("hhqqi", kind, os.SEEK_SET, *_SHARED_LOCK_BYTES, 0))

    file = os.open(path, os.O_RDONLY)  # never closed, as that would drop the locks of the app's own connections
    lock(fcntl.F_RDLCK)
    try:
        yield
    finally:
        lock(fcntl.F_UNLCK)


# SQLite tracks its file locks per process. A child that inherits an open connection believes that it holds
# locks that it does not, even on new connections, and its commits can be lost. So none may cross a fork.
_open: WeakSet[SqliteConnections] = WeakSet()
_held: list[SqliteConnections] = []
_forking = threading.Lock()


def _before_fork() -> None:
    notice_fork()
    _forking.acquire()
    for connections in list(_open):
        connections.close_and_hold()
        _held.append(connections)


def _in_parent() -> None:
    while _held:
        _held.pop().release()
    _forking.release()


def _in_child() -> None:
    notice_fork()
    _held.clear()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
