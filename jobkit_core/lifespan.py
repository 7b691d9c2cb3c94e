"""Runs an ASGI app's lifespan around its standalone workers, as a server would around its requests."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from jobkit_core.concurrency.forks import ForkAware, notice_fork
from jobkit_core.concurrency.threads import Loops
from jobkit_core.hooks.injection import Host
from jobkit_core.logs import log
from jobkit_core.model.errors import JobKitError

FOR_A_WORKER = "jobkit.worker"  # marks the scope of such a lifespan, so that no embedded worker starts in it


class Lifespan(ForkAware):
    def __init__(self, host: Host, loops: Loops) -> None:
        self._host = host
        self._loops = loops
        super().__init__()

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._call: _LifespanCall | None = None
        self.workers = 0

    @contextmanager
    def around_a_worker(self) -> Iterator[None]:
        """The lifespan runs from the first worker's start to the last one's end."""
        notice_fork()
        with self._lock:
            if not self.workers and self._host.asgi_app and self._host.state is None:
                call = _LifespanCall()
                self._loops.run(call.start(self._host.asgi_app))
                self._call, self._host.state = call, call.state
            self.workers += 1
        try:
            yield
        finally:
            with self._lock:
                self.workers -= 1
                if not self.workers and self._call:
                    call, self._call, self._host.state = self._call, None, None
                    self._loops.run(call.stop())


class _LifespanCall:
    """Calls the whole app and not just its router, as FastAPI's telemetry and some middleware start there."""

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}
        self._events: asyncio.Queue[dict[str, str]] = asyncio.Queue()
        self._replies: asyncio.Queue[dict[str, str]] = asyncio.Queue()

    async def start(self, app: Callable[..., Awaitable[None]]) -> None:
        versions = {"version": "3.0", "spec_version": "2.0"}
        scope = {"type": "lifespan", "asgi": versions, "state": self.state, FOR_A_WORKER: True}
        self._task = task = asyncio.ensure_future(app(scope, self._events.get, self._replies.put))
        task.add_done_callback(lambda _: self._replies.put_nowait({"type": "ended"}))
        self._has_started = await self._completes("startup")
        if not self._has_started:
            log.warning("The app does not answer lifespan events, so jobs run without one", exc_info=task.exception())

    async def stop(self) -> None:
        if self._has_started and not await self._completes("shutdown"):
            self._task.result()

    async def _completes(self, event: str) -> bool:
        self._events.put_nowait({"type": f"lifespan.{event}"})
        reply = await self._replies.get()
        if reply["type"] == f"lifespan.{event}.failed":
            self._task.cancel()  # in case it does not end by itself
            await asyncio.wait([self._task])
            error = None if self._task.cancelled() else self._task.exception()
            raise error or JobKitError(f"The app's {event} failed: {reply.get('message', '')}")
        return reply["type"] != "ended"
