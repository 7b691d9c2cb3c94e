"""The connection pool of the stores on servers.

A driver's own pool costs as much as the round trip of a small write, and never shrinks.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from jobkit_core.concurrency.forks import ForkAware, notice_fork
from jobkit_core.concurrency.threads import start_thread
from jobkit_core.stores.retries import checking_connection

C = TypeVar("C")

LONGEST_WAIT = 0.05
SWEEP_EVERY = 4.0
_TRUSTED_FOR = 1.0  # after that, a connection is checked before its next use
_TRUSTED_BY_ROUTINES_FOR, _UNUSED_AFTER = 30.0, 5.0  # on a routine thread, while the connection is in steady use
_LIFETIME = 300.0  # then the host is looked up again, in case its name has moved and the old server still answers
_MOST_IDLE = 8
# The load is a leaky bucket, in seconds. Each caller fills it in real time, and it drains at this rate.
_DRAIN_RATE = 0.25
_QUIET_LOAD, _MOST_LOAD = 0.1, 1.0

_thread = threading.local()


def mark_routine_thread() -> None:
    """This thread asks the store every second or so, and no caller waits for it. A check would double its calls."""
    _thread.is_routine = True


def share_connections(patience: Callable[[], float]) -> None:
    """Under any load, this thread waits that many seconds for a connection in use before it opens another."""
    _thread.patience = patience


@dataclass(slots=True, eq=False)
class _Pooled(Generic[C]):
    connection: C
    checked_at: float
    expires_at: float
    used_at: float = 0.0

    def needs_check(self, now: float) -> bool:
        if now - self.checked_at <= _TRUSTED_FOR:
            return False
        is_in_use = getattr(_thread, "is_routine", False) and now - self.used_at < _UNUSED_AFTER
        return not is_in_use or now - self.checked_at > _TRUSTED_BY_ROUTINES_FOR


class ConnectionPool(ForkAware, Generic[C]):
    """Under light load, callers take turns on one connection. Under heavy load, each gets its own at once.

    Every wait is short, so a heartbeat always gets a connection. `check` raises if a connection is no longer of use.
    """

    def __init__(self, connect: Callable[[], C], check: Callable[[C], object], close: Callable[[C], object]) -> None:
        self._connect = connect
        self._check = check
        self._close = close
        self._idle: list[_Pooled[C]] = []
        self._lent: dict[int, _Pooled[C]] = {}
        self._inherited: list[_Pooled[C]] = []
        super().__init__()

    def after_fork(self) -> None:
        self._inherited += [*self._idle, *self._lent.values()]  # closing one would end the parent's session
        self._idle, self._lent = [], {}
        self._lock = threading.Lock()
        self._returned = threading.Condition(self._lock)
        self._callers = self._patient = 0
        self._load = self._load_updated_at = 0.0
        self._is_sweeping = False

    @property
    def is_quiet(self) -> bool:
        return self._load < _QUIET_LOAD

    @property
    def in_use(self) -> int:
        return len(self._lent)

    def take(self, *, wait: bool = True) -> C:
        patience = wait and not self._idle and getattr(_thread, "patience", float)()
        try:
            with self._lock:
                if patience:
                    self._wait_patiently(patience)
                else:
                    self._update_load(+1)
                    if wait and not self._idle and self.is_quiet:
                        self._returned.wait_for(lambda: self._idle or self._callers == 1, LONGEST_WAIT)
                    elif wait and 0 < len(self._idle) <= self._patient:
                        # A thread that calls in a loop would always be back before the one that it woke could run.
                        self._returned.wait(LONGEST_WAIT)
                pooled = self._idle.pop() if self._idle else None
            pooled = self._usable(pooled)
        except BaseException:
            with self._lock:
                self._update_load(-1)
            raise
        with self._lock:
            self._lent[id(pooled.connection)] = pooled
        return pooled.connection

    def put(self, connection: C, *, keep: bool = True) -> None:
        with self._lock:
            if not (pooled := self._lent.pop(id(connection), None)):
                return  # it was taken before a fork
            now = pooled.used_at = self._update_load(-1)
            self._returned.notify()
            if keep and now < pooled.expires_at and len(self._idle) < _MOST_IDLE:
                self._idle.append(pooled)
                if len(self._idle) > 1 and not self._is_sweeping:
                    with suppress(RuntimeError):  # no thread could start, and the next caller tries again
                        start_thread("connections", self._sweep)
                        self._is_sweeping = True
                return
        self._close(connection)

    def close(self) -> None:
        """Those in use are closed when they come back. The pool can be used again."""
        notice_fork()
        with self._lock:
            idle, self._idle = self._idle, []
            for pooled in self._lent.values():
                pooled.expires_at = 0
        for pooled in idle:
            self._close(pooled.connection)

    def close_unused(self, seconds: float) -> None:
        """Unlike the sweep, it may close the last connection."""
        with self._lock:
            unused = [each for each in self._idle if time.monotonic() - each.used_at > seconds]
            self._idle = [each for each in self._idle if each not in unused]
        for pooled in unused:
            self._close(pooled.connection)

    def _wait_patiently(self, seconds: float) -> None:
        """It counts as a caller only afterwards, since this wait is no reason for the pool to grow."""
        self._patient += 1
        try:
            self._returned.wait_for(lambda: self._idle or not self._callers, seconds)
        finally:
            self._patient -= 1
            self._update_load(+1)

    def _usable(self, pooled: _Pooled[C] | None) -> _Pooled[C]:
        now = time.monotonic()
        if pooled and now >= pooled.expires_at:
            self._close(pooled.connection)
        elif pooled:
            if pooled.needs_check(now):
                try:
                    with checking_connection():
                        self._check(pooled.connection)
                except BaseException:
                    self._close(pooled.connection)
                    self.close()  # what broke this one, such as a NAT or a failover, has likely broken the others too
                    raise
                pooled.checked_at = now
            return pooled
        return _Pooled(self._connect(), now, now + _LIFETIME)

    def _update_load(self, new_callers: int) -> float:
        now = time.monotonic()
        load = self._load + (now - self._load_updated_at) * (self._callers - _DRAIN_RATE)
        self._load = 0 if load < 0 else load if load < _MOST_LOAD else _MOST_LOAD
        self._load_updated_at = now
        self._callers += new_callers
        return now

    def _sweep(self) -> None:
        """Closes spare connections. It ends when one is left, as a process that may yet fork should have no thread."""
        is_needed = True
        while is_needed:
            time.sleep(SWEEP_EVERY)
            with self._lock:
                now = self._update_load(0)
                spare = self._idle if self._lent else self._idle[:-1]
                closing = [each for each in spare if self.is_quiet or now - each.used_at > 2 * SWEEP_EVERY]
                self._idle = [each for each in self._idle if each not in closing]
                is_needed = self._is_sweeping = len(self._idle) + len(self._lent) > 1
            for pooled in closing:
                self._close(pooled.connection)
