"""Reaching a MongoDB server, and what its errors mean."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from urllib.parse import urlsplit

from bson import CodecOptions
from pymongo import MongoClient, ReadPreference, WriteConcern, errors, timeout, uri_parser
from pymongo.read_concern import ReadConcern

from jobkit_core.concurrency.forks import ForkAware, notice_fork
from jobkit_core.model.errors import ConfigurationError, StoreUnavailable
from jobkit_core.settings import Settings
from jobkit_core.stores import advice
from jobkit_core.stores.mongo.documents import Document
from jobkit_core.stores.mongo.layout import UNAUTHORIZED, MongoLayout
from jobkit_core.stores.pool import SWEEP_EVERY, ConnectionPool
from jobkit_core.stores.retries import Fault, Retrier, T
from jobkit_core.stores.urls import current_url, unreadable_url, without_secrets

_AUTHENTICATION_FAILED, _ATLAS_REFUSAL = 18, 8000
_RACES = (112, 117, 12586, 12587)  # a write conflict, or two starts that build one index
_SHUTTING_DOWN = (91, 11600)
_NOT_PRIMARY = (189, 10107, 11602, 13435, 13436)

# At DEBUG the driver logs each command and reply, and with them the secrets in jobs.
_carries_jobs = ContextVar("jobkit_carries_jobs", default=False)
logging.getLogger("pymongo.command").addFilter(lambda record: not _carries_jobs.get())


class MongoConnection(ForkAware):
    """It makes a client from the URL, or borrows the app's, which it never closes."""

    def __init__(self, settings: Settings, retrier: Retrier) -> None:
        self._settings, self._retrier = settings, retrier
        self._url = "" if settings.mongo_client is not None else _checked(settings.url)
        # The driver owns the connections. A pool of placeholders limits and checks them, as on other stores.
        self._pool = ConnectionPool(object, self._check, lambda placeholder: None, retrier)
        super().__init__()

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._layout: MongoLayout | None = None

    @property
    def layout(self) -> MongoLayout:
        """The collections. They ignore the client's options, as a stale read or a lost write would break a promise."""
        with self._lock:
            if self._layout is None:
                client = self._settings.mongo_client if self._is_borrowed else self._new_client()
                database = client.get_default_database(
                    "jobkit", CodecOptions(), ReadPreference.PRIMARY, WriteConcern("majority", j=True), ReadConcern()
                )
                self._layout = MongoLayout(database, self._settings.namespace, self._retrier)
            return self._layout

    def with_current_url(self, work: Callable[[], T]) -> T:
        """PyMongo opens connections by itself, with its first URL. So a function's new URL needs a new client."""
        layout, url = self.layout, self._url
        try:
            return work()
        except errors.InvalidOperation as error:
            if self._is_borrowed:
                raise StoreUnavailable(f"The MongoClient in the setting url is unusable: {error}.") from None
            raise
        except (errors.OperationFailure, errors.ConnectionFailure) as error:
            is_refused = getattr(error, "code", None) in (_AUTHENTICATION_FAILED, UNAUTHORIZED, _ATLAS_REFUSAL)
            if not self._settings.url_function or not (is_refused or isinstance(error, errors.ConnectionFailure)):
                raise
            if self._layout is layout:  # else another thread has replaced the client
                if _checked(current_url(self._settings)) == url:
                    raise
                self.close()
            if not is_refused:  # this try's time is spent
                raise
        return work()

    @contextmanager
    def in_use(self) -> Iterator[MongoLayout]:
        """Wraps each call that reads or writes jobs or entries: pooled, timed and kept out of the driver's log."""
        placeholder, before = self._pool.take(), _carries_jobs.set(True)
        try:
            with timeout(self._retrier.remaining):
                yield self.layout
        finally:
            _carries_jobs.reset(before)
            self._pool.put(placeholder)

    def _check(self, placeholder: object) -> None:
        try:
            with timeout(self._retrier.remaining):
                self.layout.database.command("ping")
        except errors.NetworkTimeout:
            # The driver's other idle connections are likely dead too, so close them all. But not while other calls
            # run: if the server is only slow, they would start again for ever.
            if not self._pool.in_use:
                self.close()
            raise

    def close(self) -> None:
        notice_fork()
        with self._lock:
            layout, self._layout = self._layout, None
        if layout and not self._is_borrowed:
            with timeout(1):  # closing ends the sessions on the server, which may be down
                layout.database.client.close()

    @property
    def _is_borrowed(self) -> bool:
        return self._settings.mongo_client is not None

    def _new_client(self) -> MongoClient[Document]:
        self._url, milliseconds = _checked(current_url(self._settings)), self._settings.store_timeout * 1000
        return MongoClient(
            self._url,
            maxPoolSize=None,
            maxIdleTimeMS=2000 * SWEEP_EVERY,
            serverSelectionTimeoutMS=milliseconds,
            connectTimeoutMS=milliseconds,
        )


def describe(settings: Settings) -> str:
    if (client := settings.mongo_client) is None:
        return without_secrets(settings.url)
    return f"mongodb://(the app's client)/{client.get_default_database('jobkit').name}"


def _checked(given: str) -> str:
    scheme, _, rest = given.partition("://")
    url = f"{scheme.lower()}://{rest}"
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
    return url


def diagnose(error: Exception) -> tuple[Fault, str] | None:
    if not isinstance(error, errors.PyMongoError):
        return None
    details = found if isinstance(found := getattr(error, "details", None), dict) else {}
    code = getattr(error, "code", None)
    text = details.get("errmsg") or str(error)
    # What follows these words is the whole command, with the jobs' arguments, or the driver's view of the servers.
    for rest in (" { ", " (configured timeouts", ", Timeout:", ", full error"):
        text = text.partition(rest)[0].rstrip(".")
    if code == _AUTHENTICATION_FAILED or "bad auth" in text:
        return Fault.REFUSED, f"{text}. Check the user, password and authSource in url."
    if code in (UNAUTHORIZED, _ATLAS_REFUSAL):
        return Fault.REFUSED, f"{text}. Check the user and database name in url, and grant that user readWrite on it."
    if code in _RACES or isinstance(error, errors.InvalidOperation):  # another thread closed the client
        return Fault.BUSY, f"{text}."
    if "wire version" in text:  # PyMongo's own check, which names both versions
        return Fault.REFUSED, f"{text}. Upgrade the older of the two."
    if "CERTIFICATE_VERIFY_FAILED" in text:
        return Fault.REFUSED, f"{text}. {advice.trust_authority('tlsCAFile')}"
    if code in _NOT_PRIMARY or isinstance(error, errors.NotPrimaryError):
        return Fault.AWAY, f"{text}. Name the replica set's members in url, without directConnection."
    away = errors.ConnectionFailure | errors.ConfigurationError | errors.WriteConcernError
    if isinstance(error, away) or error.timeout or details.get("writeConcernErrors") or code in _SHUTTING_DOWN:
        return Fault.AWAY, f"{text}. {advice.CHECK_SERVER}"
    return Fault.REFUSED, f"{text}."
