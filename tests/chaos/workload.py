"""The jobs of the fault run. Each process writes its part of the ledger to its standard output."""

import asyncio
import os
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from sqlalchemy import BigInteger, Column, MetaData, String, Table, create_engine
from sqlalchemy.orm import Session

from jobkit_core import Concurrency, Handler, Rate, job
from tests.support.sql import sync_url

SLOWDOWN = int(os.environ.get("SLOWDOWN", "1"))  # stretches the run's times, for an emulated server
LEASE = 2.0 * SLOWDOWN
GRACE = 1.0 * SLOWDOWN
SLOTS = 10
AT_ONCE = 3
PER_SECOND = 20

effects = Table("effects", MetaData(), Column("job_id", String(32)), Column("claim", BigInteger))


def note(*words):
    """The monotonic clock is shared by all processes, and a skewed date does not move it."""
    os.write(1, f"{time.monotonic()} {os.getpid()} {' '.join(map(str, words))}\n".encode())


class MeantToFail(Exception):
    pass


@dataclass(frozen=True)
class Work:
    seconds: float = 0
    failures: int = 0  # how many of its attempts fail

    def run(self, ctx):
        if self.seconds:
            time.sleep(self.seconds)

    def fail_if_meant_to(self, ctx):
        if ctx.attempt <= self.failures:
            raise MeantToFail


@dataclass(frozen=True)
class AsyncWork(Work):
    pass


@job(limits=[Concurrency(AT_ONCE)])
@dataclass(frozen=True)
class Limited(Work):
    pass


@job(limits=[Rate(PER_SECOND, per=1)])
@dataclass(frozen=True)
class Paced(Work):
    pass


@dataclass(frozen=True)
class Effect(Work):
    pass


@dataclass(frozen=True)
class Tick(Work):
    pass


@contextmanager
def noted(job, ctx):
    """Yields the claim's version, which orders a job's attempts and becomes the result."""
    claim = ctx.current.job.version
    note("start", ctx.id, claim, ctx.name, ctx.attempt, ctx.scheduled_for.timestamp() if ctx.name == "Tick" else 0)
    try:
        yield claim
        job.fail_if_meant_to(ctx)
    except BaseException:
        note("raised", ctx.id, claim)
        raise
    note("returned", ctx.id, claim)


def sync_handler(record):
    class Sync(Handler[record]):
        def handle(self, job, ctx):
            with noted(job, ctx) as claim:
                job.run(ctx)
            return claim

    return Sync


class AsyncWorkHandler(Handler[AsyncWork]):
    async def handle(self, job, ctx):
        with noted(job, ctx) as claim:
            await asyncio.sleep(job.seconds)
        return claim


@cache
def app_engine():
    return create_engine(sync_url(os.environ["JOBKIT_URL"]), pool_size=SLOTS)


class EffectHandler(Handler[Effect]):
    def handle(self, job, ctx):
        with noted(job, ctx) as claim:
            time.sleep(job.seconds)
            ctx.complete_in(session := Session(app_engine()))
            session.execute(effects.insert().values(job_id=ctx.id, claim=claim))
        return claim
