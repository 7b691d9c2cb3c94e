"""Tells a dead worker from one that an outage of the store kept quiet. `rescuer.py` then takes back its jobs.

Silence counts only while another worker's heartbeats succeed, or the first one back after an outage would take the
running jobs of all the others. Each witness measures it on its own monotonic clock, as the store's clock may step.
The witnesses pass their counts on in one entry, since none may last a whole lease itself: servers recycle their
processes, and outages come in series.
"""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pydantic_core import from_json, to_json

from jobkit_core.model.times import SECOND, micros
from jobkit_core.stores import Entry, Store
from jobkit_core.worker_registry import Heartbeat

_KIND, _KEY = "worker-silence", "witnessed"
_LATE_AFTER = 4 * SECOND  # or half a lease. Until then nothing is written, as the next heartbeat is probably on its way


class _Silence(NamedTuple):
    version: int  # of the last heartbeat's entry
    witnessed: int


class DeadWorkerDetector:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._silences: dict[str, _Silence] = {}
        self._looked_at = 0.0
        self._stopping: deque[set[str]] = deque(maxlen=2)

    def was_stopping(self, owner: str) -> bool:
        """At the last look or the one before, since another witness may have removed its heartbeat in between."""
        return any(owner in owners for owners in self._stopping)

    def silent_for_a_lease(self, heartbeats: Sequence[Entry], asked_at: float, healthy_for: float) -> set[str]:
        """`heartbeats` were read after `asked_at`, when the caller's own had succeeded for `healthy_for` seconds."""
        elapsed = micros(max(0, min(asked_at - self._looked_at, healthy_for)))
        silences = {}
        for entry in heartbeats:
            last = self._silences.get(entry.key)
            is_same_beat = last and last.version == entry.version
            silences[entry.key] = _Silence(entry.version, last.witnessed + elapsed if last and is_same_beat else 0)
        self._silences, self._looked_at = silences, time.monotonic()

        beats, now = {entry.key: Heartbeat.of(entry) for entry in heartbeats}, self._store.now()
        self._stopping.append({owner for owner, beat in beats.items() if beat.stopping})
        # The store's clock only says when the shared counts are worth a look.
        late = [
            owner
            for owner, beat in beats.items()
            if max(silences[owner].witnessed, abs(now - beat.seen_at)) > min(_LATE_AFTER, beat.lease // 2)
        ]
        if late:
            self._pool_counts(late)
        return {owner for owner in late if silences[owner].witnessed > beats[owner].lease}

    def _pool_counts(self, late: list[str]) -> None:
        """Takes the larger of each two counts. They are never added, as two witnesses may have seen the same time."""
        [entry] = self._store.read(_KIND, [_KEY]) or [Entry(_KIND, _KEY, None)]
        for owner, counts in from_json(entry.value or "{}").items():
            theirs, ours = _Silence(*counts), self._silences.get(owner)
            if ours and ours.version == theirs.version and theirs.witnessed > ours.witnessed:
                self._silences[owner], self._looked_at = theirs, time.monotonic()
        pooled = {owner: self._silences[owner] for owner in late}
        self._store.swap([replace(entry, value=to_json(pooled).decode())])  # if it loses, the next look passes them on
