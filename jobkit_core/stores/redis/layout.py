"""A namespace's keys: marking, copying and dropping them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from importlib.resources import files

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.stores.formats import leased_lock
from jobkit_core.stores.redis.connection import RedisConnection, key_prefix

_LOCK = files(__package__).joinpath("lock.lua").read_bytes()


class RedisLayout:
    def __init__(self, connection: RedisConnection, timeout: float) -> None:
        self.client = connection.client
        self.prefix = connection.prefix
        self._timeout = timeout

    def stored_format(self) -> str | None:
        found = self.client.get(f"{self.prefix}format")
        return None if found is None else str(found.decode())

    def set_format(self, value: str) -> None:
        self.client.set(f"{self.prefix}format", value)

    def lock(self) -> AbstractContextManager[object]:
        return leased_lock(self._change_lock, self._change_lock, self._timeout)

    def create(self) -> None:
        """Keys appear as they are written."""

    def clone(self, namespace: str, format: str) -> None:
        if str(self.client.info()["redis_version"]).startswith("6.0"):  # it has no COPY
            raise ConfigurationError(
                "backup=True needs Redis 6.2 or later, so nothing was changed. "
                "Take a snapshot of the server, and then start without it."
            )
        theirs = key_prefix(namespace)
        self._drop(theirs)
        for keys in self._data_keys(self.prefix):
            with self.client.pipeline(transaction=False) as pipeline:
                for key in keys:
                    pipeline.copy(key, theirs + key.removeprefix(self.prefix))
                pipeline.execute()
        self.client.set(f"{theirs}format", format)

    def drop(self) -> None:
        self._drop(self.prefix)

    def _change_lock(self, *arguments: str | int) -> bool:
        return bool(self.client.eval(_LOCK, 1, f"{self.prefix}lock", *arguments))

    def _drop(self, prefix: str) -> None:
        for keys in self._data_keys(prefix):
            self.client.unlink(*keys)
        self.client.unlink(f"{prefix}format")

    def _data_keys(self, prefix: str) -> Iterator[list[str]]:
        cursor = None
        while cursor != 0:
            cursor, found = self.client.scan(cursor or 0, f"{prefix}*", 1000)
            if keys := [key for key in map(bytes.decode, found) if key not in (f"{prefix}format", f"{prefix}lock")]:
                yield keys
