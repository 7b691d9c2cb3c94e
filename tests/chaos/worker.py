"""A worker process. Run as a program it has no supervisor, and `jobkit worker` calls `worker_kit`."""

import logging
import sys
import time

import psutil

from jobkit_core import StoreUnavailable, signals
from jobkit_core.worker.lease import Lease
from tests.chaos.app import new_kit
from tests.chaos.observers import Observer, observe
from tests.chaos.safeguards import remove
from tests.chaos.workflows import WITHOUT
from tests.chaos.workload import note


def skew_clock(seconds):
    real = time.time_ns
    time.time_ns = lambda: real() + seconds * 10**9
    time.time = lambda: time.time_ns() / 1e9


def note_heartbeats():
    """The checks need to know when a lease was kept."""
    beat = Lease.beat

    def noted_beat(lease):
        began = time.monotonic()
        beat(lease)
        note("beat", began)

    Lease.beat = noted_beat


def worker_kit(skew, **settings):
    """`skew` is that of its clock."""
    note("born", *(each.pid for each in psutil.Process().parents()))
    if skew:
        skew_clock(skew)
    note_heartbeats()
    remove(WITHOUT)
    logging.getLogger("jobkit").addFilter(lambda record: "MeantToFail" not in str(record.exc_info))
    signals.job_succeeded.connect(observe)
    return new_kit(filters=[Observer()], **settings)


if __name__ == "__main__":
    try:
        worker_kit(int(sys.argv[1]), queues=["default", "mixed"]).worker().run()
    except StoreUnavailable as error:  # at the start; the run starts another
        sys.exit(str(error))
