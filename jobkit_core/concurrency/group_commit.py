"""Lets callers that need the store at the same moment share one round trip, and so one commit."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from jobkit_core.concurrency.forks import ForkAware, notice_fork
from jobkit_core.concurrency.threads import Threads
from jobkit_core.model.errors import StoreUnavailable

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(slots=True)
class _Request:
    item: Any
    done: "threading.Lock | asyncio.Future[None]"  # a thread waits to get the lock, which costs less than a future
    result: Any = None
    error: Exception | None = None


class GroupCommit(ForkAware, Generic[Item, Result]):
    """One `commit` runs at a time, and the next takes every item that came meanwhile. It returns a result for each."""

    def __init__(self, commit: Callable[[list[Item]], Sequence[Result]]) -> None:
        self._commit = commit
        self._threads = Threads()
        super().__init__()

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._is_busy = False
        self._waiting: list[_Request] = []

    async def submit(self, item: Item, on_loop: bool) -> Result:
        """A sync caller that finds no commit under way runs its own. All others wait for a background thread."""
        notice_fork()
        request = None
        with self._lock:
            was_idle, self._is_busy = not self._is_busy, True
            if on_loop or not was_idle:
                done: Any = asyncio.get_running_loop().create_future() if on_loop else _held_lock()
                self._waiting.append(request := _Request(item, done))
        if request:
            if was_idle:
                self._start_serving()
            await done if on_loop else done.acquire()
            if request.error:
                raise request.error
            result: Result = request.result
            return result
        try:
            return self._commit([item])[0]
        except StoreUnavailable as error:
            self._fail_waiting(str(error))
            raise
        finally:
            with self._lock:
                more = self._is_busy = bool(self._waiting)
            if more:
                self._start_serving()

    def _start_serving(self) -> None:
        try:
            self._threads.submit(self._serve)
        except RuntimeError as error:
            self._fail_waiting(f"No thread could be started to reach the store: {error}.", stay_busy=False)

    def _serve(self) -> None:
        while True:
            with self._lock:
                requests, self._waiting = self._waiting, []
                self._is_busy = bool(requests)
            if not requests:
                return
            self._commit_together(requests)
            _reply(requests)

    def _commit_together(self, requests: list[_Request]) -> None:
        try:
            for request, result in zip(requests, self._commit([each.item for each in requests]), strict=True):
                request.result = result
        except StoreUnavailable as error:
            for request in requests:
                request.error = StoreUnavailable(str(error))
            self._fail_waiting(str(error))
        except Exception as error:
            if len(requests) == 1:
                requests[0].error = error
            else:  # one caller's data must not fail the others
                for request in requests:
                    self._commit_together([request])

    def _fail_waiting(self, message: str, *, stay_busy: bool = True) -> None:
        """After an outage, a commit of their own would keep these callers waiting past `store_timeout`."""
        with self._lock:
            requests, self._waiting, self._is_busy = self._waiting, [], stay_busy
        for request in requests:
            request.error = StoreUnavailable(message)
        _reply(requests)


def _held_lock() -> threading.Lock:
    lock = threading.Lock()
    lock.acquire()
    return lock


def _reply(requests: list[_Request]) -> None:
    """Wakes each event loop once, however many of its tasks are waiting."""
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for request in requests:
        if isinstance(request.done, asyncio.Future):
            by_loop[request.done.get_loop()].append(request.done)
        else:
            request.done.release()
    for loop, futures in by_loop.items():
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.cancelled():
            future.set_result(None)
