"""Runs the app's lifespan around its standalone workers."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager

from jobkit_core.concurrency.forks import notice_fork, reset_after_fork
from jobkit_core.concurrency.threads import Loops
from jobkit_core.hooks.injection import Host


class Lifespan:
    def __init__(self, host: Host, loops: Loops) -> None:
        self._host = host
        self._loops = loops
        self.after_fork()
        reset_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[asyncio.Event, Future[None]] | None = None
        self.workers = 0

    @contextmanager
    def around_a_worker(self) -> Iterator[None]:
        """It runs from the first worker's start to the last one's end."""
        notice_fork()
        with self._lock:
            if not self.workers and (lifespan := self._host.serving()):
                self._running = self._enter_on_loop(lifespan)
            self.workers += 1
        try:
            yield
        finally:
            with self._lock:
                self.workers -= 1
                if not self.workers and self._running:
                    (stop, ended), self._running = self._running, None
                    self._loops.current().call_soon_threadsafe(stop.set)
                    ended.result()

    def _enter_on_loop(self, lifespan: AbstractAsyncContextManager[object]) -> tuple[asyncio.Event, Future[None]]:
        """One task enters and leaves it, as task groups and cancel scopes inside require."""
        entered, stop = threading.Event(), asyncio.Event()

        async def serve() -> None:
            async with lifespan:
                entered.set()
                await stop.wait()

        ended = asyncio.run_coroutine_threadsafe(serve(), self._loops.current())
        ended.add_done_callback(lambda _: entered.set())
        entered.wait()
        if ended.done():
            ended.result()
        return stop, ended
