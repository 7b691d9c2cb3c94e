"""Jobs that start processes, hold the interpreter lock or kill their process."""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from jobkit_core import JobKit, job
from tests.support.apps import jobs
from tests.support.apps.jobs import note
from tests.support.kits import handler_for

CONVERTER = """
import os, sys, time
name = sys.argv[1]
with open("ledger", "a") as file:
    file.write(f"converting {name} {os.getpid()} {time.time()}\\n")
while not os.path.exists(f"release-{name}"):
    time.sleep(0.02)
"""


@job(retries=0)
@dataclass(frozen=True)
class Pooled:
    pass


@job(retries=0)
@dataclass(frozen=True)
class Convert:
    name: str = "convert"
    own_session: bool = False


@job(timeout=1, retries=1, retry_delays=[0])
@dataclass(frozen=True)
class TimedConvert(Convert):
    pass


@job(retries=0)
@dataclass(frozen=True)
class Native:
    """Holds the interpreter lock for `seconds`, once the jobs in `after` have started."""

    seconds: int
    name: str = "native"
    after: tuple[str, ...] = ()


@job(timeout=1)
@dataclass(frozen=True)
class TimedNative(Native):
    pass


@dataclass(frozen=True)
class LockingNative:
    """The first time, it stalls its process in the middle of a write to a SQLite file."""

    file: str


@job(retries=0)
@dataclass(frozen=True)
class OutOfMemory:
    """Is killed once so many jobs have started beside it, or after a moment if it is alone."""

    neighbours: int


@dataclass(frozen=True)
class Gathering:
    """Ends only once the job that kills has failed, and `size` of its kind run at the same time."""

    size: int
    culprit: str


def pool(job, ctx):
    for _ in range(5):
        with multiprocessing.get_context("fork").Pool(2) as workers:
            total = sum(workers.map(abs, range(-4, 0)))
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(3600,))
    child.start()
    child.terminate()
    # Another thread's `start` may reap this child, and `join` then returns before the exit code is known.
    deadline = time.monotonic() + 20
    while child.exitcode is None and time.monotonic() < deadline:
        child.join(0.05)
    child.kill()
    return total, child.exitcode


def convert(job, ctx):
    note("started", job.name)
    subprocess.run([sys.executable, "-SE", "-c", CONVERTER, job.name], check=True, start_new_session=job.own_session)
    return os.getpid()


def native(job, ctx):
    note("started", job.name)
    while not set(job.after) <= set(jobs.names("started")):
        time.sleep(0.01)
    if job.seconds:
        ctypes.PyDLL(None).sleep(job.seconds)
    else:
        time.sleep(0.5)
    return os.getpid()


def lock_and_stall(job, ctx):
    note("started", "locking")
    if len(jobs.names("started")) == 1:
        (connection := sqlite3.connect(job.file, timeout=60)).execute("BEGIN IMMEDIATE")
        ctypes.PyDLL(None).sleep(3600)
        connection.close()


def run_out_of_memory(job, ctx):
    note("started", "culprit")
    deadline = time.monotonic() + 1
    while [pid for _, _, pid, _ in jobs.ledger("gathering")].count(os.getpid()) < job.neighbours:
        if time.monotonic() > deadline:
            break
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)


async def gather(job, ctx):
    note("gathering", ctx.id)
    while (await ctx.async_jobs.get(job.culprit)).state != "failed":
        await asyncio.sleep(0.05)
    Path(f"gathered-{ctx.id}").touch()
    while len(list(Path().glob("gathered-*"))) < job.size:
        await asyncio.sleep(0.05)


RUNS = {
    Pooled: pool,
    Convert: convert,
    TimedConvert: convert,
    Native: native,
    TimedNative: native,
    LockingNative: lock_and_stall,
    OutOfMemory: run_out_of_memory,
    Gathering: gather,
}
RECORDS = [*RUNS, *jobs.RECORDS]
HANDLERS = [*jobs.HANDLERS, *(handler_for(record, run) for record, run in RUNS.items())]
kit = JobKit(handlers=HANDLERS)
