"""Which server is the primary, by the latest word of the sentinels."""

import threading
import time
from typing import Any

import redis
from redis.sentinel import MasterNotFoundError, Sentinel

from jobkit_core.concurrency.forks import reset_after_fork

Address = tuple[str, int]

_TRUSTED_FOR = 0.25
_LONGEST_IDLE = 30.0  # after that, a NAT may have dropped the connections to the sentinels
_REST = 10  # a sentinel that kept callers waiting in vain is left alone for this many times as long


class Sentinels(Sentinel):
    """redis-py asks only when it connects, and believes the first sentinel that answers, however stale."""

    def __init__(self, places: list[Address], service: str, options: dict[str, Any]) -> None:
        super().__init__(places, sentinel_kwargs=options)
        self._service = service
        self._primary: Address | None = None
        self._is_down = False
        self._asked_at = 0.0
        self._rests_until = [0.0] * len(places)
        self._complaint = ""
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._asking = threading.Lock()

    def discover_master(self, service_name: str) -> Address:
        """For a new connection. While no sentinel answers, that goes to the last primary that one named."""
        with self._asking:
            if not self._ask():
                self._ask(also_resting=True)
            if not self._primary or self._is_down:
                raise MasterNotFoundError(f"No master found for {service_name!r}{self._complaint}")
            return self._primary

    def confirm(self, connection: Any) -> None:
        """Raises if its server is no longer the primary.

        After a failover the old primary goes on taking writes for ten seconds or more, and then throws them away.
        """
        if time.monotonic() - self._asked_at > _TRUSTED_FOR:
            with self._asking:
                if time.monotonic() - self._asked_at > _TRUSTED_FOR:
                    self._ask()
        if (connection.host, connection.port) != self._primary:
            raise redis.ConnectionError("Sentinel has named another primary")

    def disconnect(self) -> None:
        for sentinel in self.sentinels:
            sentinel.connection_pool.disconnect(inuse_connections=False)

    def _ask(self, *, also_resting: bool = False) -> bool:
        """Returns whether any answered."""
        began, answers = time.monotonic(), []
        if began - self._asked_at > _LONGEST_IDLE:
            self.disconnect()
        for position, sentinel in enumerate(self.sentinels):
            if (now := time.monotonic()) >= self._rests_until[position] or also_resting:
                try:
                    answers.append(self._view_of(sentinel))
                except redis.RedisError as error:
                    self._complaint = f": {error}"
                    self._rests_until[position] = now + (time.monotonic() - now) * (1 + _REST)
        if answers:
            _, is_up, self._primary = max(answers)
            self._is_down = not is_up
        self._asked_at = began
        return bool(answers)

    def _view_of(self, sentinel: Any) -> tuple[int, bool, Address]:
        """The number of the last failover that it knows, whether the primary is up, and where that is."""
        with sentinel.pipeline(transaction=False) as pipeline:
            # Until every replica has moved over, only the second command gives the new address.
            for question in ("MASTER", "GET-MASTER-ADDR-BY-NAME"):
                pipeline.execute_command("SENTINEL", question, self._service)
            fields, (host, port) = pipeline.execute()
        state = dict(zip(fields[::2], fields[1::2], strict=True))
        is_down = b"_down" in state[b"flags"] and (state[b"ip"], state[b"port"]) == (host, port)
        return int(state[b"config-epoch"]), not is_down, (host.decode(), int(port))
