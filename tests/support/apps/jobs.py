"""Jobs that write what they do to a ledger in the working folder, which is the test's own."""

import asyncio
import os
import time
from dataclasses import dataclass
from pathlib import Path

from jobkit_core import Concurrency, Handler, Rate, Recurring, job

_leaked = []


def note(event, name):
    with open("ledger", "a") as file:
        file.write(f"{event} {name} {os.getpid()} {time.time()}\n")


def ledger(event=None):
    """Lines as (event, name, pid, time)."""
    lines = Path("ledger").read_text().split("\n")[:-1] if Path("ledger").exists() else []
    entries = [(kind, name, int(pid), float(at)) for kind, name, pid, at in map(str.split, lines)]
    return [entry for entry in entries if event in (None, entry[0])]


def names(event):
    return [name for _, name, _, _ in ledger(event)]


def pids(event, name=None):
    return [pid for _, each, pid, _ in ledger(event) if name in (None, each)]


def release(name):
    Path(f"release-{name}").touch()


@dataclass(frozen=True)
class Quick:
    name: str = "quick"


@dataclass(frozen=True)
class Held:
    """Blocks its thread until the test releases it."""

    name: str = "held"


@dataclass(frozen=True)
class AsyncHeld(Held):
    pass


@job(timeout=0.2, retries=1, retry_delays=[0])
@dataclass(frozen=True)
class Stuck(Held):
    pass


@dataclass(frozen=True)
class Leaking:
    megabytes: int


@dataclass(frozen=True)
class Lethal:
    name: str = "lethal"


@dataclass(frozen=True)
class Tick:
    pass


@job(limits=[Concurrency(3)])
@dataclass(frozen=True)
class Limited:
    name: str


@job(limits=[Rate(10, per=0.5)])
@dataclass(frozen=True)
class Paced:
    name: str


class QuickHandler(Handler[Quick]):
    def handle(self, job, ctx):
        note("ran", job.name)
        return os.getpid()


class HeldHandler(Handler[Held]):
    def handle(self, job, ctx):
        note("started", job.name)
        while not Path(f"release-{job.name}").exists():
            time.sleep(0.01)
        note("ended", job.name)
        return os.getpid()


class AsyncHeldHandler(Handler[AsyncHeld]):
    async def handle(self, job, ctx):
        note("started", job.name)
        while not Path(f"release-{job.name}").exists():
            await asyncio.sleep(0.01)
        note("ended", job.name)
        return os.getpid()


class StuckHandler(Handler[Stuck]):
    handle = HeldHandler.handle


class LeakingHandler(Handler[Leaking]):
    def handle(self, job, ctx):
        _leaked.append(b"x" * (job.megabytes << 20))
        return os.getpid()


class LethalHandler(Handler[Lethal]):
    def handle(self, job, ctx):
        note("started", job.name)
        os._exit(9)


class TickHandler(Handler[Tick]):
    def handle(self, job, ctx):
        note("tick", int(ctx.scheduled_for.timestamp()))


class LimitedHandler(Handler[Limited]):
    def handle(self, job, ctx):
        note("started", job.name)
        time.sleep(0.02)
        note("ended", job.name)


class PacedHandler(Handler[Paced]):
    def handle(self, job, ctx):
        note("ran", job.name)


RECORDS = [Quick, Held, AsyncHeld, Stuck, Leaking, Lethal, Tick, Limited, Paced]
HANDLERS = [
    QuickHandler,
    HeldHandler,
    AsyncHeldHandler,
    StuckHandler,
    LeakingHandler,
    LethalHandler,
    TickHandler,
    LimitedHandler,
    PacedHandler,
]
RECURRING = [Recurring("tick", Tick(), cron="* * * * * *", overlap=True)] if os.environ.get("TICKS") else []
