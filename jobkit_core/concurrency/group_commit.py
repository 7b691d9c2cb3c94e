"""Lets callers that need the store at the same moment share one round trip, and so one commit."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from jobkit_core.concurrency.forks import notice_fork, reset_after_fork
from jobkit_core.concurrency.threads import Threads
from jobkit_core.model.errors import StoreUnavailable

Question = TypeVar("Question")
Answer = TypeVar("Answer")


@dataclass(slots=True)
class _Request:
    question: Any
    future: "Future[Any] | asyncio.Future[Any]"
    answer: Any = None
    error: Exception | None = None


class GroupCommit(Generic[Question, Answer]):
    """One call is under way at a time, and the next takes every question that came meanwhile."""

    def __init__(self, answer_all: Callable[[list[Question]], Sequence[Answer]]) -> None:
        self._answer_all = answer_all
        self._threads = Threads()
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._calling = False
        self._waiting: list[_Request] = []

    async def ask(self, question: Question, on_loop: bool) -> Answer:
        """A thread that finds no call under way makes its own."""
        notice_fork()
        future: Any = None
        with self._lock:
            idle, self._calling = not self._calling, True
            if on_loop or not idle:
                future = asyncio.get_running_loop().create_future() if on_loop else Future()
                self._waiting.append(_Request(question, future))
        if future:
            if idle:
                self._start_serving()
            answer: Answer = await future if on_loop else future.result()
            return answer
        try:
            return self._answer_all([question])[0]
        except StoreUnavailable as error:
            self._fail_waiting(error)
            raise
        finally:
            with self._lock:
                more = self._calling = bool(self._waiting)
            if more:
                self._start_serving()

    def _start_serving(self) -> None:
        try:
            self._threads.submit(self._serve)
        except RuntimeError as error:  # no thread could start, so nobody would ever answer those who wait
            with self._lock:
                requests, self._waiting, self._calling = self._waiting, [], False
            for request in requests:
                request.error = StoreUnavailable(f"No thread could be started to reach the store: {error}.")
            _reply(requests)

    def _serve(self) -> None:
        while True:
            with self._lock:
                requests, self._waiting = self._waiting, []
                self._calling = bool(requests)
            if not requests:
                return
            self._answer_together(requests)
            _reply(requests)

    def _answer_together(self, requests: list[_Request]) -> None:
        try:
            for request, answer in zip(requests, self._answer_all([each.question for each in requests]), strict=True):
                request.answer = answer
        except StoreUnavailable as error:
            for request in requests:
                request.error = StoreUnavailable(str(error))
            self._fail_waiting(error)
        except Exception as error:
            if len(requests) == 1:
                requests[0].error = error
            else:  # one caller's data must not fail the others
                for request in requests:
                    self._answer_together([request])

    def _fail_waiting(self, error: StoreUnavailable) -> None:
        """Another try would keep these callers waiting past `store_timeout`."""
        with self._lock:
            requests, self._waiting = self._waiting, []
        for request in requests:
            request.error = StoreUnavailable(str(error))
        _reply(requests)


def _reply(requests: list[_Request]) -> None:
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[_Request]] = defaultdict(list)
    for request in requests:
        if isinstance(request.future, asyncio.Future):
            by_loop[request.future.get_loop()].append(request)
        else:
            _resolve([request])
    for loop, waiting in by_loop.items():
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_resolve, waiting)


def _resolve(requests: list[_Request]) -> None:
    for request in requests:
        if request.future.cancelled():
            continue
        if request.error:
            request.future.set_exception(request.error)
        else:
            request.future.set_result(request.answer)
