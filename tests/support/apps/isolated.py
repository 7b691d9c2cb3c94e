import asyncio
import ctypes
import logging
import os
import signal
import time
from dataclasses import dataclass

from jobkit_core import Concurrency, JobKit, job
from tests.support.apps import demanding
from tests.support.apps.demanding import Convert
from tests.support.apps.jobs import note
from tests.support.kits import handler_for


@job(isolate=True, retries=1, retry_delays=[0])
@dataclass(frozen=True)
class Alone:
    action: str = "return"


@job(timeout=1)
@dataclass(frozen=True)
class TimedAlone(Alone):
    pass


@job(limits=[Concurrency(1)])
@dataclass(frozen=True)
class AsyncAlone(Alone):
    pass


@job(isolate=True)
@dataclass(frozen=True)
class ConvertAlone(Convert):
    pass


def act(job, ctx):
    note("started", job.action)
    if job.action == "exit":
        os._exit(3)
    if job.action == "terminate":
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    if job.action == "raise":
        raise LookupError("no such page")
    if job.action == "hang":
        logging.getLogger(__name__).warning("about to hang")
        ctx.progress(50, "half")
        time.sleep(0.6)
        ctypes.PyDLL(None).sleep(3600)
    if job.action == "resume" and not ctx.checkpoint:
        ctx.save_checkpoint(ctx.jobs.enqueue(Alone()))
        os._exit(3)
    return ctx.checkpoint or os.getpid()


async def act_async(job, ctx):
    await asyncio.sleep(0)
    return act(job, ctx)


RUNS = {Alone: act, TimedAlone: act, AsyncAlone: act_async, ConvertAlone: demanding.convert}
RECORDS = [*RUNS, *demanding.RECORDS]
HANDLERS = [*demanding.HANDLERS, *(handler_for(record, run) for record, run in RUNS.items())]
kit = JobKit(handlers=HANDLERS)
