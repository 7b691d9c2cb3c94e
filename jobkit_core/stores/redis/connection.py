"""Reaching a Redis server, what its errors mean, and whether it is fit to hold jobs."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import redis
from redis import exceptions
from redis.sentinel import MasterNotFoundError

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.stores import advice
from jobkit_core.stores.redis.pools import NO_CLUSTER, disconnect, pool_for
from jobkit_core.stores.retries import Fault
from jobkit_core.stores.urls import SENTINEL_URL

log = logging.getLogger("jobkit")

_OLDEST = (6, 0)
# By the server's error code, which Redis 6 puts in the middle of a script's error.
_ADVICE = {
    "NOPERM": (Fault.REFUSED, advice.GRANT),
    "OOM": (Fault.REFUSED, "Raise maxmemory, or lower keep_succeeded."),
    "MISCONF": (Fault.REFUSED, advice.CHECK_DISK),
    "BUSY": (Fault.AWAY, "Look for a long script."),
    "NOREPLICAS": (Fault.AWAY, "Check the server's replicas, and its min-replicas-to-write."),
    **dict.fromkeys(("READONLY", "MASTERDOWN"), (Fault.AWAY, advice.USE_PRIMARY)),
}
# For these the driver takes the code out of the message.
_CODE_OF_CLASS = {
    exceptions.NoPermissionError: "NOPERM",
    exceptions.OutOfMemoryError: "OOM",
    exceptions.ReadOnlyError: "READONLY",
    exceptions.MasterDownError: "MASTERDOWN",
}


class RedisConnection:
    """A client, and the names that one namespace has on its server."""

    def __init__(self, url: str, namespace: str, timeout: float) -> None:
        self._pool = pool_for(url, timeout)
        self.client: Any = redis.Redis(connection_pool=self._pool)
        self.prefix = key_prefix(namespace)
        database = self._pool.connection_kwargs.get("db", 0)
        self.channel = f"{self.prefix}wake:{database}"  # channels are shared by all databases

    @contextmanager
    def briefly(self) -> Iterator[Any]:
        """The client, for a rare task. It leaves no connection behind, also not to a primary that was demoted."""
        try:
            yield self.client
        finally:
            self._pool.disconnect(inuse_connections=False)

    def close(self) -> None:
        disconnect(self._pool)


def key_prefix(namespace: str) -> str:
    return f"{{{namespace}}}:"  # the braces are a hash tag


def check_server(info: Mapping[str, Any]) -> None:
    if tuple(map(int, str(info["redis_version"]).split(".")[:2])) < _OLDEST:
        raise ConfigurationError(f"JobKit needs Redis 6.0 or later, and the server is {info['redis_version']}.")
    if info.get("cluster_enabled"):
        raise ConfigurationError(NO_CLUSTER)
    if "sentinel_masters" in info:
        raise ConfigurationError(f"The setting url leads to a Sentinel. Write it as {SENTINEL_URL}.")
    if str(policy := info.get("maxmemory_policy")).startswith("allkeys"):
        raise ConfigurationError(
            f"The Redis server has maxmemory-policy {policy}, so it may evict jobs. "
            "Set maxmemory-policy to noeviction, or give JobKit a server that is not a cache."
        )
    # A server that is still loading its AOF reports it as off.
    if info.get("aof_enabled") == 0 and not (info.get("connected_slaves") or info.get("loading")):
        log.warning("Redis has no AOF and no replica, so a crash loses jobs. Set appendonly to yes")


def diagnose(error: Exception) -> tuple[Fault, str] | None:
    if not isinstance(error, redis.RedisError):
        return None
    said = str(error).partition(" script: ")[0].rstrip(".")
    if isinstance(error, exceptions.AuthenticationError):
        return Fault.REFUSED, f"{said}. {advice.CHECK_LOGIN}"
    if isinstance(error, MasterNotFoundError):
        return Fault.AWAY, f"{said}. Check the sentinels, the service's name, and any ?sentinel_password= in url."
    if known := _ADVICE.get("NOPERM" if "ACL" in said or "can't run this command" in said else _code(error)):
        return known[0], f"{said}. {known[1]}"
    if "DB index" in said:
        return Fault.REFUSED, f"{said}. Check the database number in url."
    if "certificate" in said.lower():
        return Fault.REFUSED, f"{said}. {advice.trust_authority('ssl_ca_certs')}"
    if isinstance(error, redis.ConnectionError | redis.TimeoutError):
        return Fault.AWAY, f"{said}. {advice.CHECK_SERVER}"
    return Fault.REFUSED, f"{said}."


def _code(error: redis.RedisError) -> str:
    return next((code for code in _ADVICE if f" -{code} " in f" -{error}"), _CODE_OF_CLASS.get(type(error), ""))
