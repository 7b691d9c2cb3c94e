"""The faults that come one at a time, and are waited out. With no other fault to blame, the checks can be exact."""

import math
import signal
import time

from tests.chaos.checks import TIME_TO_STORE
from tests.chaos.cluster import send
from tests.chaos.observers import SLOW_FILE
from tests.chaos.real_work import Hanging, HangingWithGil, Hoarding, IsolatedHanging, Large, Late, Stalling
from tests.chaos.workload import LEASE, Work

DRILLS = ("slow_observers", "deploy", "large_jobs", "overrun", "hang_in_isolation", "stall", "stall_past_timeout")
_FINISHED = ("succeeded", "failed", "cancelled")


class Drills:
    def __init__(self, cluster, jobs, pick):
        self._cluster = cluster
        self._ledger = cluster.ledger
        self._jobs = jobs
        self._pick = pick

    def all(self):
        return [getattr(self, name) for name in DRILLS]

    def slow_observers(self):
        """Once they have fallen far behind, one worker is killed and the others are stopped."""
        calm_since = self._calm()
        (slow := self._cluster.folder / SLOW_FILE).touch()
        for _ in range(10):
            self._enqueue([Work()] * 200)
            self._cluster.tend(LEASE / 20)
        self._cluster.tend(TIME_TO_STORE + LEASE)
        killed, *stopped = self._pick.sample(self._cluster.workers, 3)
        for life in killed.living():
            life.calm_since = calm_since
        killed.kill()
        self._cluster.later(3 * LEASE, slow.unlink)
        self._stop(stopped, calm_since, lambda seat: seat.tree()[:1])
        self._cluster.heal()

    def deploy(self):
        """As systemd does by default, it signals a supervisor and everything under it, handlers' programs too."""
        calm_since = self._calm()
        self._cluster.tend(LEASE / 2)
        seats = [seat for seat in self._cluster.workers if seat.supervised]
        self._stop(seats, calm_since, lambda seat: seat.tree())

    def large_jobs(self):
        """A run of tiny jobs makes the claims long, just before they meet the large ones."""
        self._calm()
        self._jobs.pause_queue("mixed")
        self._enqueue([Work()] * 3000, queue="mixed")
        large = [job_id for _ in range(15) for job_id in self._enqueue([Large(text="x" * 900_000)] * 10, queue="mixed")]
        hoarding = self._enqueue([Hoarding(failures=2)] * 100, queue="mixed")
        self._jobs.resume_queue("mixed")
        self._cluster.tend_until(lambda: all(each in self._ledger.runs for each in large + hoarding), "large jobs ran")

    def stall(self):
        """A call with no timeout holds the GIL for two leases."""
        self._run_to_the_end(Stalling(seconds=math.ceil(2 * LEASE)))

    def stall_past_timeout(self):
        self._run_to_the_end(HangingWithGil())

    def overrun(self):
        self._run_to_the_end(Late(seconds=0.3), Hanging())

    def hang_in_isolation(self):
        self._run_to_the_end(*(IsolatedHanging(how=how) for how in ("with the GIL", "in a program", "by dying")))

    def _calm(self):
        """Waits until no fault lasts, and each worker has made two heartbeats since. Returns when that is."""
        self._cluster.heal()
        since = time.monotonic()

        def is_steady(seat):
            return any(len(life.beats) > 1 and life.beats[-2][0] > since for life in seat.living())

        self._cluster.tend_until(lambda: all(map(is_steady, self._cluster.workers)), "the workers recovered")
        return time.monotonic()

    def _stop(self, seats, calm_since, to_signal):
        processes = [seat.process for seat in seats]
        for seat in seats:
            for life in seat.living():
                life.calm_since, life.stopped_at = calm_since, time.monotonic()
            send(signal.SIGTERM, to_signal(seat))
        self._cluster.tend_until(lambda: all(each.poll() is not None for each in processes), "the workers stopped")

    def _run_to_the_end(self, *records):
        self._calm()
        ids = self._enqueue(records, priority=100)
        self._cluster.tend_until(
            lambda: all(self._jobs.get(each).state in _FINISHED for each in ids), f"{records} finished"
        )

    def _enqueue(self, records, **options):
        began = time.monotonic()
        ids = self._jobs.enqueue_many(records, **options)
        self._ledger.accepted.update(dict.fromkeys(ids, (began, time.monotonic())))
        return ids
