"""A server's clock without a round trip for each reading."""

import time
from collections.abc import Callable

from jobkit_core.model.times import SECOND

_REFRESH = 15 * SECOND


class ServerClock:
    """Runs on the local monotonic clock from the last reading, so this machine's own date never matters."""

    def __init__(self, read: Callable[[], int]) -> None:
        self._read = read
        self._offset = 0
        self._fresh_until = 0

    def known_now(self) -> int:
        return time.monotonic_ns() // 1000 + self._offset

    def now(self) -> int:
        local = time.monotonic_ns() // 1000
        if local < self._fresh_until:
            return local + self._offset
        if expired_at := self._fresh_until:
            self._fresh_until = local + _REFRESH  # other threads go on with the old offset while this one asks
        try:
            server = self._read()
        except BaseException:
            self._fresh_until = expired_at  # the next call asks again, as the clock may step during an outage
            raise
        local = time.monotonic_ns() // 1000
        # A slow reply makes the server seem behind. Following that would put later jobs before earlier ones.
        if not self._fresh_until or not -SECOND // 10 < server - local - self._offset < 0:
            self._offset = server - local
        self._fresh_until = local + _REFRESH
        return local + self._offset
