"""Prefetch for the lines of `InOrder`. A follower is a job that is claimed before the job ahead of it has ended.

Passing a turn through the store costs two writes. A follower needs neither: it is claimed with the turn, and starts
once the success of the job ahead is stored. If that job is slow, or ends in any other way, its followers go back.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from jobkit_core.execution.attempt import Attempt
from jobkit_core.model.job import SUCCEEDED, Job
from jobkit_core.model.transitions import Outcome

_QUICK = 2000  # microseconds. Beside a longer attempt, the two writes cost little


class Followers:
    """The followers of a line hang on its leader, which is the attempt that may run now."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._leaders: dict[Attempt, float] = {}  # each with the time at which it began to lead, oldest first
        self.quick_names: set[str] = set()  # of the jobs whose last attempt in a line was a quick success
        self.count = 0
        self.start: Callable[[list[Attempt]], None] = lambda leaders: None
        self.hand_back: Callable[[list[Attempt]], None] = lambda followers: None

    def add(self, claimed: Iterable[Attempt]) -> None:
        with self._lock:
            now = time.monotonic()
            for attempt in claimed:
                if attempt.followers:
                    self._attach(attempt, attempt.followers, now)

    def move_up(self, ended: Sequence[Attempt], stored: Iterable[Job]) -> None:
        """For attempts in lines whose ends are written. `stored` lacks the jobs that they had lost."""
        succeeded = {job.id for job in stored if job.state == SUCCEEDED}
        leaders: list[Attempt] = []
        dropped: list[Attempt] = []
        with self._lock:
            now = time.monotonic()
            for attempt in ended:
                has_succeeded = attempt.job.id in succeeded
                if type(outcome := attempt.ending) is Outcome:
                    is_quick = has_succeeded and outcome.at - (attempt.started_at or 0) < _QUICK
                    (self.quick_names.add if is_quick else self.quick_names.discard)(attempt.job.name)
                if followers := self._detach(attempt):
                    if not has_succeeded:
                        dropped += followers
                        continue
                    leaders.append(leader := followers.popleft())
                    if followers:
                        self._attach(leader, followers, now)
        self.hand_back(dropped)
        if leaders:
            self.start(leaders)

    def hand_back_stalled(self, since: float) -> None:
        """Hands back the followers of each leader that has led since before that time."""
        dropped: list[Attempt] = []
        with self._lock:
            while self._leaders and self._leaders[leader := next(iter(self._leaders))] < since:
                dropped += self._detach(leader) or ()
        self.hand_back(dropped)

    def _attach(self, leader: Attempt, followers: deque[Attempt], now: float) -> None:
        leader.followers, self._leaders[leader] = followers, now
        self.count += len(followers)

    def _detach(self, leader: Attempt) -> deque[Attempt] | None:
        followers, leader.followers = leader.followers, None
        if followers:
            del self._leaders[leader]
            self.count -= len(followers)
        return followers
