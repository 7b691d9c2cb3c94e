"""Jobs that fork, run programs, hold the GIL, hang or need much memory.

Those whose promises need `jobkit worker` are in the queue `supervised`.
"""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass

from jobkit_core import job
from tests.chaos.workload import SLOWDOWN, Work, note

TIMEOUT = 1.0 * SLOWDOWN
FOR_EVER = 300  # seconds; what a broken run leaves behind still ends by itself


def hold_the_gil(seconds):
    """Unlike `CDLL`, `PyDLL` keeps the GIL during a call."""
    ctypes.PyDLL(None).sleep(round(seconds))


def sigterm_ends_a_forked_child():
    reader, writer = multiprocessing.Pipe(duplex=False)
    with reader, writer:
        if not (pid := os.fork()):
            try:
                reader.poll(FOR_EVER)
            finally:
                os._exit(0)
        os.kill(pid, signal.SIGTERM)
        writer.send("Go on.")
    return os.WIFSIGNALED(os.waitpid(pid, 0)[1])


@contextmanager
def program(ctx):
    """Yields a program that runs until it is killed."""
    with subprocess.Popen(["sleep", str(FOR_EVER)], stdout=subprocess.DEVNULL) as child:
        note("descendant", ctx.id, child.pid)
        try:
            yield child
        finally:
            child.kill()


@dataclass(frozen=True)
class Large(Work):
    text: str = ""


@dataclass(frozen=True)
class Hoarding(Work):
    """Fails with much memory in a local variable."""

    def run(self, ctx):
        hoard = b"x" * 5_000_000
        self.fail_if_meant_to(ctx)
        return len(hoard)


@job(timeout=0.1)
@dataclass(frozen=True)
class Late(Work):
    """Returns just past its timeout, and never looks at `ctx.cancelled`."""


@dataclass(frozen=True)
class Forking(Work):
    def run(self, ctx):
        forks = multiprocessing.get_context("fork")
        with forks.Pool(2) as pool:
            for child in multiprocessing.active_children():
                note("descendant", "-", child.pid)  # it may be another job's
            pool.map(time.sleep, [self.seconds] * 2)
        # A pool ends its workers with SIGTERM, but hangs only now and then if they ignore it.
        if not sigterm_ends_a_forked_child():
            raise AssertionError("A forked child ignored SIGTERM.")


@job(queue="supervised")
@dataclass(frozen=True)
class Converting(Work):
    def run(self, ctx):
        with program(ctx):
            subprocess.run(["sleep", str(self.seconds)], check=True)


@job(queue="supervised")
@dataclass(frozen=True)
class Stalling(Work):
    def run(self, ctx):
        hold_the_gil(self.seconds)


@job(queue="supervised", timeout=TIMEOUT, retries=1)
@dataclass(frozen=True)
class Hanging(Work):
    """Its first attempt never returns."""

    how: str = "in a program"

    def run(self, ctx):
        if ctx.attempt > 1:
            return
        with program(ctx) as child:
            match self.how:
                case "in a program":
                    child.wait()
                case "with the GIL":
                    hold_the_gil(FOR_EVER)
                case "by dying":
                    os.kill(os.getpid(), signal.SIGKILL)


@dataclass(frozen=True)
class HangingWithGil(Hanging):
    how: str = "with the GIL"


@job(isolate=True)
@dataclass(frozen=True)
class Isolated(Converting):
    pass


@job(isolate=True)
@dataclass(frozen=True)
class IsolatedHanging(Hanging):
    pass


REAL_WORK = [Large, Hoarding, Late, Forking, Converting, Stalling, Hanging, HangingWithGil, Isolated, IsolatedHanging]
