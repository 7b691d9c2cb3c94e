"""The threads and event loops that a kit runs things on.

Logic that both sync and async callers need is written once, as a coroutine that takes `on_loop`. With
`on_loop=False` it never suspends, and `run_now` runs it on the calling thread without any event loop.
"""

import asyncio
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from jobkit_core.concurrency.forks import ForkAware, notice_fork

T = TypeVar("T")

_IDLE_THREAD_LIFE = 10.0


def run_now(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as returned:
        value: T = returned.value
        return value
    coroutine.close()
    raise RuntimeError("Async code was reached on a thread that has no event loop.")


async def blocking(on_loop: bool, call: Callable[..., T], *arguments: Any) -> T:
    """Makes a blocking call without blocking an event loop."""
    return await asyncio.to_thread(call, *arguments) if on_loop else call(*arguments)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class Threads(ForkAware):
    """A thread pool that grows on demand. Unlike `ThreadPoolExecutor`, it never keeps a process from exiting."""

    def after_fork(self) -> None:
        self._tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0

    def submit(self, task: Callable[[], object]) -> None:
        """If it raises because no thread can start, the task never runs."""
        notice_fork()
        with self._lock:
            if self._idle:
                self._idle -= 1
            else:
                start_thread("pool", self._serve)
            self._tasks.put(task)

    def _serve(self) -> None:
        while True:
            try:
                task = self._tasks.get(timeout=_IDLE_THREAD_LIFE)
            except Empty:
                with self._lock:
                    if self._idle:
                        self._idle -= 1
                        return
                continue
            task()
            del task
            with self._lock:
                self._idle += 1


class Loops(ForkAware):
    """Async code runs on the app's loop while there is one, and else on a loop that the kit owns."""

    def after_fork(self) -> None:
        self._app: asyncio.AbstractEventLoop | None = None
        self._own: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()

    @property
    def app(self) -> asyncio.AbstractEventLoop | None:
        notice_fork()
        return self._app

    @app.setter
    def app(self, loop: asyncio.AbstractEventLoop | None) -> None:
        notice_fork()
        self._app = loop

    def current(self) -> asyncio.AbstractEventLoop:
        if loop := self.app:
            return loop
        with self._lock:
            self._own = self._own or _start_loop()
            return self._own

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Blocks until it is done. It sees a copy of the caller's context variables."""
        if (loop := self.current()) is not running_loop():
            return asyncio.run_coroutine_threadsafe(coroutine, loop).result()
        loop = _start_loop()  # a temporary one, since the caller is blocking the usual loop
        try:
            return asyncio.run_coroutine_threadsafe(coroutine, loop).result()
        finally:
            loop.call_soon_threadsafe(loop.stop)

    def close(self) -> None:
        notice_fork()
        with self._lock:
            if self._own:
                self._own.call_soon_threadsafe(self._own.stop)
                self._own = None


def _start_loop() -> asyncio.AbstractEventLoop:
    # Async psycopg refuses Windows' default loop. But only that loop can run subprocesses, so it stays otherwise.
    needs_selector = sys.platform == "win32" and "psycopg" in sys.modules
    loop = asyncio.SelectorEventLoop() if needs_selector else asyncio.new_event_loop()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:  # cancels leftover tasks, and closes
            while True:
                # asyncio lets these out of any task, and one that a handler spawned must not end the loop.
                with suppress(SystemExit, KeyboardInterrupt):
                    return runner.get_loop().run_forever()

    try:
        start_thread("loop", run)
    except RuntimeError:
        loop.close()
        raise
    return loop


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Raises `RuntimeError` when the process may have no more threads."""
    thread = threading.Thread(target=target, name=f"jobkit-{name}", daemon=True)
    # On free-threaded Python a thread inherits the context variables of its starter, which may be a request.
    Context().run(thread.start)
    return thread
