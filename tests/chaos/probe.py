"""A producer that shows what a failover costs: which acknowledged jobs it lost, and how long work stood still."""

import threading
import time
from typing import NamedTuple

from jobkit_core import JobNotFound, StoreUnavailable


class Call(NamedTuple):
    began: float
    returned: float


class Probe:
    """While it is entered, a thread calls `enqueue` again and again. That returns the ids of its jobs."""

    def __init__(self, enqueue, pause):
        self._enqueue, self._pause = enqueue, pause
        self._calls = {}
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._run)
        self.refused = 0

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._over.set()
        self._thread.join()

    @property
    def acknowledged(self):
        """The call that stored each job, by the job's id, oldest first."""
        return self._calls.copy()

    def lost(self, jobs):
        """The ids of the acknowledged jobs that this manager cannot find."""
        return [job_id for job_id in self.acknowledged if not _is_stored(jobs, job_id)]

    def first_served(self, since, ran_at):
        """When work went on: the earliest `ran_at(id)` among the jobs acknowledged after `since`, or `None`."""
        instants = (ran_at(job_id) for job_id, call in self.acknowledged.items() if call.returned > since)
        return min(filter(None, instants), default=None)

    def _run(self):
        while not self._over.wait(self._pause):
            began = time.monotonic()
            try:
                ids = self._enqueue()
            except StoreUnavailable:
                self.refused += 1
            else:
                self._calls.update(dict.fromkeys(ids, Call(began, time.monotonic())))


def _is_stored(jobs, job_id):
    try:
        jobs.get(job_id)
    except JobNotFound:
        return False
    return True
