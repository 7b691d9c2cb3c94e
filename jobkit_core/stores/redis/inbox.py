"""The list to which new jobs are appended. Every script stores its jobs before it reads or changes any.

An append is as durable as a script's write and much quicker, so the server indexes the jobs while the caller goes on.
"""

from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter

import redis

from jobkit_core.model.job import Job
from jobkit_core.stores.redis.connection import WRITES, RedisConnection

_FULL = 50  # jobs
_LARGEST_JOB, _MOST_JOBS = 8192, 1000  # an append logs the bytes once more, and a script reads the whole inbox at once
_has_key = attrgetter("has_key")


class Inbox:
    def __init__(self, connection: RedisConnection) -> None:
        self._connection = connection
        self._key = f"{connection.prefix}incoming"
        self._expects_to_be_first = True
        self.is_open = False  # until a script has stored a job, so that a missing privilege shows

    def takes(self, jobs: Sequence[Job], text: bytes) -> bool:
        """A key must be checked at once."""
        fits = len(jobs) <= _MOST_JOBS and len(text) < _LARGEST_JOB * len(jobs)
        return self.is_open and fits and not any(map(_has_key, jobs))

    def append(self, text: bytes, jobs: int) -> None:
        """Only the first in the list wakes the workers, as their next claim sees the others."""
        wakes = self._expects_to_be_first
        length: int = self._connection.execute("RPUSH", self._key, text, wake=wakes)
        if length == 1 and not wakes:
            self._connection.wake()
        is_full = length * jobs >= _FULL
        self._expects_to_be_first = length == 1 or is_full
        if is_full:
            with suppress(redis.RedisError):  # the jobs are stored
                self._connection.start(WRITES, "empty_inbox", on_refusal=self._close)

    def _close(self) -> None:
        self.is_open = False
