"""The connection pool of the stores on servers.

A driver's own pool costs as much as the round trip of a small write, and never shrinks.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from jobkit_core.concurrency.forks import ForkAware, notice_fork
from jobkit_core.concurrency.threads import start_thread
from jobkit_core.stores.retries import Retrier, checking_connection

C = TypeVar("C")

LONGEST_WAIT = 0.05
SWEEP_EVERY = 4.0
_TRUSTED_FOR = 1.0  # after that, a connection is checked before its next use
_TRUSTED_BY_ROUTINES_FOR, _UNUSED_AFTER = 30.0, 5.0  # on a routine thread, while the connection is in steady use
_LIFETIME = 300.0  # then the host is looked up again, in case its name has moved and the old server still answers
_MOST_AT_ONCE = 10  # more calls than this gain little under one GIL, and a server has few connections to give
_HANGS_AFTER = 1.0  # then a call no longer counts among those, as it may wait for a lock or on a dead connection
_MOST_IDLE = _MOST_AT_ONCE + 6  # with room for routine threads, so that steady load closes no connection
# The load is a leaky bucket, in seconds. Each caller fills it in real time, and it drains at this rate.
_DRAIN_RATE = 0.25
_QUIET_LOAD, _MOST_LOAD = 0.1, 1.0

_thread = threading.local()


def mark_routine_thread() -> None:
    """This thread asks the store every second or so, and no caller waits for it.

    It does not wait in line, and its connection is seldom checked, as a check would double its calls.
    """
    _thread.is_routine = True


def share_connections(patience: Callable[[], float]) -> None:
    """Under any load, this thread waits that many seconds for a connection in use before it opens another."""
    _thread.patience = patience


def _is_routine() -> bool:
    return getattr(_thread, "is_routine", False)


@dataclass(slots=True, eq=False)
class _Pooled(Generic[C]):
    connection: C
    checked_at: float
    expires_at: float
    used_at: float = 0.0

    def needs_check(self, now: float) -> bool:
        if now - self.checked_at <= _TRUSTED_FOR:
            return False
        is_in_use = _is_routine() and now - self.used_at < _UNUSED_AFTER
        return not is_in_use or now - self.checked_at > _TRUSTED_BY_ROUTINES_FOR


class ConnectionPool(ForkAware, Generic[C]):
    """Under light load, callers share one connection. Under heavy load, a few get one each and the rest wait in line.

    A routine thread's waits are short, so a heartbeat always gets a connection. `check` raises if a connection is no
    longer of use.
    """

    def __init__(
        self, connect: Callable[[], C], check: Callable[[C], object], close: Callable[[C], object], retrier: Retrier
    ) -> None:
        self._retrier = retrier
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
        self._line: deque[threading.Condition] = deque()
        self._preparing: dict[int, float] = {}  # the threads that open or check a connection, and since when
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
        thread = threading.get_ident()
        try:
            with self._lock:
                if patience:
                    self._wait_patiently(patience)
                else:
                    self._update_load(+1)
                if wait and self._callers > _MOST_AT_ONCE and not _is_routine():
                    self._wait_in_line()
                elif wait and not patience:
                    if not self._idle and self.is_quiet:
                        self._returned.wait_for(lambda: self._idle or self._callers == 1, LONGEST_WAIT)
                    elif 0 < len(self._idle) <= self._patient:
                        # A thread that calls in a loop would always be back before the one that it woke could run.
                        self._returned.wait(LONGEST_WAIT)
                pooled = self._idle.pop() if self._idle else None
                now = self._preparing[thread] = time.monotonic()
            pooled = self._usable(pooled, now)
        except BaseException:
            with self._lock:
                self._preparing.pop(thread, None)
                self._leave()
            raise
        with self._lock:
            pooled.used_at = self._preparing.pop(thread, now)
            self._lent[id(pooled.connection)] = pooled
        return pooled.connection

    def put(self, connection: C, *, keep: bool = True) -> None:
        with self._lock:
            if not (pooled := self._lent.pop(id(connection), None)):
                return  # it was taken before a fork
            now = pooled.used_at = self._leave()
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

    def _wait_in_line(self) -> None:
        """Callers go in order of arrival. One that runs out of time goes too, and fails as on a silent server."""
        turn, arrived = threading.Condition(self._lock), time.monotonic()
        deadline = arrived + self._retrier.remaining
        self._line.append(turn)
        try:
            while (left := deadline - time.monotonic()) > 0:
                is_next = self._line[0] is turn
                if is_next and self._has_room():
                    break
                turn.wait(min(left, LONGEST_WAIT) if is_next else left)  # no event tells that a call hangs
        finally:
            self._line.remove(turn)
            self._call_next()
        if (waited := time.monotonic() - arrived) > _HANGS_AFTER or left <= 0:
            self._retrier.spend(waited)

    def _has_room(self) -> bool:
        long_ago = time.monotonic() - _HANGS_AFTER
        starts = [*self._preparing.values(), *(each.used_at for each in self._lent.values())]
        hanging = sum(start < long_ago for start in starts)
        return self._callers - len(self._line) - hanging < _MOST_AT_ONCE

    def _call_next(self) -> None:
        if self._line:
            self._line[0].notify()

    def _leave(self) -> float:
        self._call_next()
        return self._update_load(-1)

    def _usable(self, pooled: _Pooled[C] | None, now: float) -> _Pooled[C]:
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
