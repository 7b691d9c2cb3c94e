"""Drops what a forked child must not share with its parent: sockets, threads and held locks.

A server that forks in C, as uWSGI does, runs none of Python's fork hooks. So code that uses such state first calls
`notice_fork`, which compares the process id.
"""

import atexit
import os
import threading
from abc import ABC, abstractmethod
from weakref import WeakSet


class ForkAware(ABC):
    def __init__(self) -> None:
        self.after_fork()
        reset_after_fork(self)

    @abstractmethod
    def after_fork(self) -> None:
        """Makes the state that belongs to one process. It runs at first, and again in each forked child."""


_aware: WeakSet[ForkAware] = WeakSet()
_reset_begun_in = _reset_done_in = os.getpid()
_locks: dict[int, threading.RLock] = {}  # by process id, as an inherited lock may be held


def reset_after_fork(owner: ForkAware) -> None:
    notice_fork()  # first, or a later call would reset this new object as if it were the parent's
    _aware.add(owner)


def notice_fork() -> None:
    """Resets every registered object, if this is the first call in a forked child."""
    global _reset_begun_in, _reset_done_in
    if (pid := os.getpid()) == _reset_done_in:
        return
    with _locks.setdefault(pid, threading.RLock()):
        if _reset_begun_in == pid:  # by another thread, or further up this one's stack
            return
        _reset_begun_in = pid
        for owner in list(_aware):
            owner.after_fork()
        _reset_done_in = pid


atexit.register(notice_fork)  # before the interpreter's teardown closes what the parent still uses
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=notice_fork)
