"""The places in concurrency limits that this process has borrowed. They pass from job to job without the store."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

from jobkit_core.limits.permits import Permit
from jobkit_core.model.times import SECOND

_LONGEST_WAIT = SECOND // 100  # a job that would wait longer for a place is parked, which frees its slot
_MOST_CLAIMS = 8


@dataclass(slots=True)
class _Loan:
    """One worker's places in one limit.

    Others ignore the places of a worker that holds no job. So only a job that it held when the loan was last
    stored may rely on it, and `claims` has the tokens of those.
    """

    size: int = 0
    used: int = 0
    expected: int = 0
    stalled: bool = False  # a job has waited in vain since the last release
    claims: list[str | None] = field(default_factory=list)
    line: deque[tuple[Permit, Future[None]]] = field(default_factory=deque)


class PermitPool:
    def __init__(self, now: Callable[[], int]) -> None:
        self._now = now
        self._lock = threading.Lock()
        self._loans: dict[tuple[str, str | None], _Loan] = {}
        self._hold_times: dict[str, float] = {}  # a running mean for each job name

    def expect(self, claimed: list[Permit]) -> None:
        with self._lock:
            for each in claimed:
                if not each.window:
                    each.expected = True
                    self._opened(each).expected += 1

    def take(self, wanted: Permit) -> bool:
        with self._lock:
            return self._take(wanted)

    def needs_renewal(self, wanted: Permit) -> bool:
        loan = self._loan(wanted)
        return bool(loan.size) and wanted.job.token not in loan.claims

    async def wait(self, wanted: Permit, on_loop: bool) -> bool:
        """Stands in line for a place, if one should come soon. Returns whether it has one."""
        turn: Future[None] = Future()
        with self._lock:
            if self._take(wanted):
                return True
            loan = self._loan(wanted)
            if not (loan.size and wanted.job.token in loan.claims and self.room_in_line(wanted)):
                return False
            loan.line.append((wanted, turn))
        if on_loop:
            await asyncio.wait([asyncio.wrap_future(turn)], timeout=_LONGEST_WAIT / SECOND)
        else:
            with suppress(TimeoutError):
                turn.result(_LONGEST_WAIT / SECOND)
        with self._lock:
            if not wanted.taken_at:
                loan.line.remove((wanted, turn))
                loan.stalled = True
            return self._take(wanted)

    def room_in_line(self, wanted: Permit) -> int:
        """How many more jobs of its kind would get a place in time."""
        loan, hold_time = self._loan(wanted), self._hold_times.get(wanted.job.name)
        if hold_time is None or wanted.window or loan.stalled:
            return 0
        return max(0, int(max(loan.size, 1) * _LONGEST_WAIT / max(hold_time, 1)) - len(loan.line))

    def release(self, held: Permit) -> None:
        with self._lock:
            loan = self._loan(held)
            loan.expected -= held.expected
            held.released = True  # its task may have been cancelled while it asked, or stood in line
            taken_at, held.taken_at, held.expected = held.taken_at, None, False
            if taken_at:
                loan.used -= 1
                loan.stalled = False
                self._serve_line(loan)
            if taken_at and held.used:
                name, hold_time = held.job.name, self._now() - taken_at
                self._hold_times[name] = (7 * self._hold_times.get(name, hold_time) + hold_time) / 8

    def shrink(self, of: Permit) -> int:
        """Gives up the idle places, but for one if a job is expected. Returns how many the worker still holds."""
        with self._lock:
            loan = self._loan(of)
            loan.size = min(loan.size, loan.used or min(loan.expected, 1))
            if not (loan.used or loan.expected or loan.line):
                self._loans.pop((of.key, of.job.owner), None)
            return max(loan.size, loan.used)

    def renew(self, asking: list[Permit], size: int) -> None:
        """The store has lent `size` places in all to the worker of these jobs."""
        with self._lock:
            loan = self._opened(asking[0])
            loan.size = size
            loan.claims = list(dict.fromkeys([*loan.claims[-_MOST_CLAIMS:], *(each.job.token for each in asking)]))
            self._serve_line(loan)

    def renew_and_take(self, asking: list[Permit], size: int) -> None:
        self.renew(asking, size)
        for each in asking:
            self.take(each)

    def _loan(self, of: Permit) -> _Loan:
        return self._loans.get((of.key, of.job.owner)) or _Loan()

    def _opened(self, of: Permit) -> _Loan:
        return self._loans.setdefault((of.key, of.job.owner), self._loan(of))

    def _take(self, wanted: Permit) -> bool:
        loan = self._loan(wanted)
        if not wanted.taken_at:
            if wanted.released or loan.used >= loan.size or wanted.job.token not in loan.claims:
                return False
            loan.used += 1
        wanted.taken_at = self._now()  # the time that it took to wake is not part of the hold
        return True

    def _serve_line(self, loan: _Loan) -> None:
        while loan.line and loan.used < loan.size:
            following, turn = loan.line.popleft()
            if not following.released:
                loan.used += 1
                following.taken_at = self._now()
                turn.set_result(None)
