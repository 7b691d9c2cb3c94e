"""Reaching a MongoDB server, and what its errors mean."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

from bson import CodecOptions
from pymongo import MongoClient, ReadPreference, WriteConcern, errors, timeout, uri_parser
from pymongo.database import Database
from pymongo.read_concern import ReadConcern

from jobkit_core.concurrency.forks import notice_fork, reset_after_fork
from jobkit_core.model.errors import ConfigurationError
from jobkit_core.stores import advice
from jobkit_core.stores.pool import SWEEP_EVERY, ConnectionPool
from jobkit_core.stores.retries import Fault, time_for_a_check
from jobkit_core.stores.urls import unreadable_url

Document = dict[str, Any]

OLDEST_WIRE_VERSION = 9
_UNAUTHORIZED, _AUTHENTICATION_FAILED, _ATLAS_REFUSAL = 13, 18, 8000
_RACES = (112, 117, 12586, 12587)  # a write conflict, or two starts that build one index
_SHUTTING_DOWN = (91, 11600)
_NOT_PRIMARY = (189, 10107, 11602, 13435, 13436)

_carries_jobs = ContextVar("jobkit_carries_jobs", default=False)
logging.getLogger("pymongo.command").addFilter(lambda record: not _carries_jobs.get())


@contextmanager
def unlogged() -> Iterator[None]:
    """At DEBUG the driver logs each command and reply, and with them the secrets in jobs."""
    before = _carries_jobs.set(True)
    try:
        yield
    finally:
        _carries_jobs.reset(before)


class MongoConnection:
    def __init__(self, url: str, store_timeout: float) -> None:
        scheme, _, rest = url.partition("://")
        self._url = f"{scheme.lower()}://{rest}"
        self._timeout = store_timeout
        if scheme.lower() not in ("mongodb", "mongodb+srv"):
            raise ConfigurationError(f"The setting url starts with {scheme}. Use mongodb or mongodb+srv.")
        try:
            if "@" in urlsplit(url).path + urlsplit(url).fragment:
                raise unreadable_url()
            uri_parser.parse_uri(f"mongodb://{rest}")  # as mongodb+srv it would ask DNS
        except (ValueError, errors.InvalidURI):
            raise unreadable_url() from None
        except OSError as error:
            raise ConfigurationError(f"The setting url names a TLS file that cannot be used: {error}") from None
        except errors.ConfigurationError as error:
            if "srv" not in str(error).lower():
                raise ConfigurationError(f"The setting url has an option that PyMongo refuses: {error}") from None
        # The driver keeps the connections, and reuses the latest first. Each turn stands for one of them.
        self._turns = ConnectionPool(object, self._check, bool)
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._database: Database[Document] | None = None

    @property
    def database(self) -> Database[Document]:
        """With JobKit's own options, whatever the URL says: a stale read or a lost write would break a promise."""
        with self._lock:
            if self._database is None:
                milliseconds = self._timeout * 1000
                client: MongoClient[Document] = MongoClient(
                    self._url,
                    maxPoolSize=None,
                    maxIdleTimeMS=2000 * SWEEP_EVERY,
                    serverSelectionTimeoutMS=milliseconds,
                    connectTimeoutMS=milliseconds,
                )
                self._database = client.get_default_database(
                    "jobkit",
                    CodecOptions(),
                    ReadPreference.PRIMARY,
                    WriteConcern("majority", j=True),
                    ReadConcern(),
                )
            return self._database

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Around each use of `database`, so that its connections are shared and checked as other stores' are."""
        turn = self._turns.take()
        try:
            yield
        finally:
            self._turns.put(turn)

    def _check(self, turn: object) -> None:
        try:
            with timeout(time_for_a_check(self._timeout)):
                self.database.command("ping")
        except errors.NetworkTimeout:
            # The driver would go on to its other idle connections, which are as dead. But the server may only be
            # slow, and closing would then make every call under way start again.
            if not self._turns.in_use:
                self.close()
            raise

    def close(self) -> None:
        notice_fork()
        with self._lock:
            database, self._database = self._database, None
        if database is not None:
            with timeout(1):  # it says goodbye, and would wait for a server that is away
                database.client.close()


def check_server(hello: Document) -> None:
    """Older releases of PyMongo would accept it."""
    if hello["maxWireVersion"] < OLDEST_WIRE_VERSION:
        raise ConfigurationError("JobKit needs MongoDB 4.4 or later, and the server is older.")


def diagnose(error: Exception) -> tuple[Fault, str] | None:
    if not isinstance(error, errors.PyMongoError):
        return None
    details, code = getattr(error, "details", None), getattr(error, "code", None)
    said = details.get("errmsg") if isinstance(details, dict) else None
    # What follows these words is the whole command, with the jobs' arguments, or the driver's view of the servers.
    said = said or str(error)
    for rest in (" { ", " (configured timeouts", ", Timeout:", ", full error"):
        said = said.partition(rest)[0].rstrip(".")
    if code == _AUTHENTICATION_FAILED or "bad auth" in said:
        return Fault.REFUSED, f"{said}. Check the user, password and authSource in url."
    if code in (_UNAUTHORIZED, _ATLAS_REFUSAL):
        return Fault.REFUSED, f"{said}. Check the user and database name in url, and grant that user readWrite on it."
    if code in _RACES or isinstance(error, errors.InvalidOperation):  # another thread closed the client
        return Fault.BUSY, f"{said}."
    if "wire version" in said:  # PyMongo's own check, which names both versions
        return Fault.REFUSED, f"{said}. Upgrade the older of the two."
    if "CERTIFICATE_VERIFY_FAILED" in said:
        return Fault.REFUSED, f"{said}. {advice.trust_authority('tlsCAFile')}"
    if code in _NOT_PRIMARY or isinstance(error, errors.NotPrimaryError):
        return Fault.AWAY, f"{said}. Name the replica set's members in url, without directConnection."
    away = errors.ConnectionFailure | errors.ConfigurationError | errors.WriteConcernError
    unconfirmed = isinstance(details, dict) and details.get("writeConcernErrors")
    if isinstance(error, away) or error.timeout or unconfirmed or code in _SHUTTING_DOWN:
        return Fault.AWAY, f"{said}. {advice.CHECK_SERVER}"
    return Fault.REFUSED, f"{said}."
