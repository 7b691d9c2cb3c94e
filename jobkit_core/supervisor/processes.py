"""A child process that takes all its descendants with it when it ends.

Between the owner and the process stands a small keeper, which leads a session of its own. On Linux it also adopts the
descendants that leave that session. It ends only after all of them have, and it kills them if the owner disappears.
"""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

ORPHANS_TIME = 5.0  # for a process to hand back its jobs once its owner is gone
_LONGEST_SWEEP = 5.0  # a process of another user, or one that waits for a disk, may not die
_LOOK_INTERVAL = 0.02
_PR_SET_CHILD_SUBREAPER = 36
_KILLED_BY = 128  # plus the signal's number, as in a shell


class OwnedProcess:
    """Runs `target(pipe, *arguments)` in a fresh interpreter. `self.pipe` is the other end."""

    def __init__(self, target: Callable[..., None], *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.keeper = context.Process(target=_run_kept, args=(target, far_end, *arguments), name="jobkit-worker")
        self.keeper.start()
        far_end.close()
        self.keeper_pid = self.keeper.pid or 0

    def tell(self, message: object) -> None:
        with suppress(OSError):  # it has just ended
            self.pipe.send(message)

    def has_ended(self, timeout: float = 0) -> bool:
        """Whether it and its descendants are gone."""
        give_up_at = time.monotonic() + timeout
        while self.keeper.is_alive():
            if time.monotonic() >= give_up_at:
                return False
            self.keeper.join(_LOOK_INTERVAL)  # it waits for a pipe, which a dead keeper's descendants hold open
        if sys.platform != "win32":
            with suppress(OSError):  # something is left only if the keeper itself was killed
                os.killpg(self.keeper_pid, signal.SIGKILL)
        return True

    def kill(self) -> None:
        if not self.keeper.is_alive():
            return
        if sys.platform == "win32":
            signal_descendants(self.keeper_pid, psutil.Process.kill)
            self.keeper.kill()
        else:
            with suppress(ProcessLookupError):  # another thread has just reaped it
                os.kill(self.keeper_pid, signal.SIGUSR1)

    def kill_and_wait(self) -> None:
        """The order is repeated, as a keeper misses one that comes just before it begins to wait."""
        give_up_at = time.monotonic() + 2 * _LONGEST_SWEEP
        self.kill()
        while not self.has_ended(timeout=10 * _LOOK_INTERVAL) and time.monotonic() < give_up_at:
            self.kill()

    @property
    def cause_of_death(self) -> str:
        code = self.keeper.exitcode or 0
        number = -code if code < 0 else code - _KILLED_BY
        if number in signal.valid_signals():
            return f"was ended by signal {number} ({signal.strsignal(number)})"
        return f"ended with the exit code {code}"


def signal_descendants(pid: int, send: Callable[[psutil.Process], None]) -> None:
    """Spares the calling process."""
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                if process.pid != os.getpid():
                    send(process)


def ask_for_stacks(pid: int) -> None:
    """The process prints where each of its threads is, even if it cannot run Python."""
    if sys.platform != "win32":
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGWINCH)


def suspend_descendants() -> None:
    """For an owned process that is about to exit. Killing them would wake the handlers that wait for them."""
    keeper = os.getpid() if sys.platform == "win32" else os.getsid(0)
    signal_descendants(keeper, psutil.Process.suspend)


def reap_strangers(owned: list[OwnedProcess]) -> None:
    """As PID 1, a process inherits every orphan of its container. `multiprocessing` reaps the keepers."""
    if sys.platform == "linux" and os.getpid() == 1:
        keepers = {each.keeper_pid for each in owned}
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid in keepers:
                    break
                os.waitpid(ended.si_pid, 0)


def _run_kept(target: Callable[..., None], pipe: Connection, *arguments: object) -> None:
    multiprocessing.set_start_method(None, force=True)  # for the app to choose, as in any other process
    if sys.platform != "win32":
        os.setsid()  # so Ctrl+C reaches the supervisor alone, and not the handlers' subprocesses
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        if kept := os.fork():
            os._exit(_keep(kept))
    target(pipe, *arguments)


def _keep(kept: int) -> int:
    """Returns the exit code."""

    def kill_all(*_: object) -> None:
        signal_descendants(os.getpid(), psutil.Process.kill)

    def outlive_the_owner() -> None:
        if owner := multiprocessing.parent_process():
            owner.join()
            time.sleep(ORPHANS_TIME)
            kill_all()

    signal.signal(signal.SIGUSR1, kill_all)
    for number in (signal.SIGTERM, signal.SIGINT):  # systemd sends its signal to every process
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=outlive_the_owner, daemon=True).start()
    while (ended := os.wait())[0] != kept:
        pass
    give_up_at = time.monotonic() + _LONGEST_SWEEP
    with suppress(ChildProcessError):  # none is left
        while time.monotonic() < give_up_at:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                kill_all()
                time.sleep(0.005)
    code = os.waitstatus_to_exitcode(ended[1])
    return code if code >= 0 else _KILLED_BY - code
