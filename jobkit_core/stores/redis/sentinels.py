"""Finds the primary by asking every sentinel, and believing the one that knows the latest failover.

redis-py's own `Sentinel` asks only when it connects, and believes the first that answers, however stale.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

import redis
from redis.sentinel import MasterNotFoundError

from jobkit_core.concurrency.forks import ForkAware
from jobkit_core.stores.redis.urls import Address, RedisUrl

_LONGEST_WAIT = 1.0
_TRUSTED_FOR = 0.25
_LONGEST_IDLE = 30.0  # after that, a NAT may have dropped the connections to the sentinels
_SKIP_FACTOR = 10  # a sentinel that fails is skipped for this many times as long as it took to fail


def wait_for_each(servers: int, timeout: float) -> float:
    """Seconds to wait for each server that may name the primary. A silent one must leave time for the others."""
    return min(timeout / (servers + 1), _LONGEST_WAIT)


class _Login(redis.CredentialProvider):
    """redis-py asks it for each new connection, so a sentinel's password may rotate too."""

    def __init__(self, current_url: Callable[[], RedisUrl]) -> None:
        self._current_url = current_url

    def get_credentials(self) -> Any:
        return self._current_url().sentinel_login


class Sentinels(ForkAware):
    """While no sentinel answers, the primary is the last that one named."""

    def __init__(self, url: RedisUrl, current_url: Callable[[], RedisUrl], timeout: float) -> None:
        wait = wait_for_each(len(url.sentinels), timeout)
        options = {name: value for name, value in url.options.items() if name.startswith(("ssl", "protocol"))}
        options |= {"ssl": url.uses_tls, "retry": url.options["retry"], "credential_provider": _Login(current_url)}
        options |= {"socket_timeout": wait, "socket_connect_timeout": wait}
        self._skipped_until = {redis.Redis(host, port, **options): 0.0 for host, port in url.sentinels}
        self._service = url.service
        self._primary: Address | None = None
        self._is_up = False
        self._asked_at = 0.0
        self._last_error = ""
        super().__init__()

    def after_fork(self) -> None:
        self._asking = threading.Lock()

    def find_primary(self) -> Address:
        """Asks afresh, for a new connection."""
        with self._asking:
            if not self._ask():
                self._ask(skip_none=True)
            if not (self._primary and self._is_up):
                raise MasterNotFoundError(f"No master found for {self._service!r}{self._last_error}")
            return self._primary

    def recent_primary(self) -> Address | None:
        """Asks only if the last answer is older than `_TRUSTED_FOR`."""
        if time.monotonic() - self._asked_at > _TRUSTED_FOR:
            with self._asking:
                if time.monotonic() - self._asked_at > _TRUSTED_FOR:
                    self._ask()
        return self._primary

    def disconnect(self) -> None:
        for sentinel in self._skipped_until:
            sentinel.connection_pool.disconnect(inuse_connections=False)

    def _ask(self, *, skip_none: bool = False) -> bool:
        """Returns whether any sentinel answered."""
        began, answers = time.monotonic(), []
        if began - self._asked_at > _LONGEST_IDLE:
            self.disconnect()
        for sentinel, skipped_until in self._skipped_until.items():
            if (now := time.monotonic()) >= skipped_until or skip_none:
                try:
                    answers.append(self._view_of(sentinel))
                except redis.RedisError as error:
                    self._last_error = f": {error}"
                    self._skipped_until[sentinel] = now + (time.monotonic() - now) * (1 + _SKIP_FACTOR)
        if answers:
            _, self._is_up, self._primary = max(answers)
        self._asked_at = began
        return bool(answers)

    def _view_of(self, sentinel: redis.Redis) -> tuple[int, bool, Address]:
        """The epoch of the last failover that this sentinel knows, whether the primary is up, and its address."""
        with sentinel.pipeline(transaction=False) as pipeline:
            # Until every replica has moved over, only the second command gives the new address.
            for question in ("MASTER", "GET-MASTER-ADDR-BY-NAME"):
                pipeline.execute_command("SENTINEL", question, self._service)  # type: ignore[no-untyped-call]
            fields, (host, port) = pipeline.execute()
        state = dict(zip(fields[::2], fields[1::2], strict=True))
        is_down = b"_down" in state[b"flags"] and (state[b"ip"], state[b"port"]) == (host, port)
        return int(state[b"config-epoch"]), not is_down, (host.decode(), int(port))
