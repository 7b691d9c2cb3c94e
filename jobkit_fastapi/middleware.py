"""Gives each request its app's managers, and runs the workers inside whatever lifespan the app has."""

import asyncio
import traceback
from contextvars import ContextVar
from typing import Annotated

from fastapi import Depends
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jobkit_core import AsyncJobManager, JobKit, JobManager
from jobkit_core.hosted import no_kit
from jobkit_core.lifespan import FOR_A_WORKER
from jobkit_core.logs import log
from jobkit_core.stores import Store

SCOPE_KEY = "jobkit"

# The store of the app that is handling a request or its lifespan, and the request's scope.
current_call: ContextVar[tuple[Store | None, Scope | None]] = ContextVar("jobkit_call", default=(None, None))


def _kit(connection: HTTPConnection) -> JobKit:
    # The scope, not `connection.app`, so that a mounted app finds the kit of the app around it.
    kit: JobKit | None = connection.scope.get(SCOPE_KEY)
    if kit is None:
        raise no_kit()
    return kit


async def get_jobs(connection: HTTPConnection) -> JobManager:
    """The dependency behind `Jobs`. Tests may put a mock for it in `app.dependency_overrides`."""
    return _kit(connection).jobs


async def get_async_jobs(connection: HTTPConnection) -> AsyncJobManager:
    """The dependency behind `AsyncJobs`. Tests may put a mock for it in `app.dependency_overrides`."""
    return _kit(connection).async_jobs


Jobs = Annotated[JobManager, Depends(get_jobs)]
AsyncJobs = Annotated[AsyncJobManager, Depends(get_async_jobs)]


class JobKitMiddleware:
    def __init__(self, app: ASGIApp, kit: JobKit) -> None:
        self._app = app
        self._kit = kit
        self._runtime = kit.runtime
        self._expects_lifespan = self._runtime.settings.run_workers is not False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = None if scope["type"] == "lifespan" else scope
        token = current_call.set((self._runtime.store, request))
        try:
            if request:
                self._warn_if_lifespan_is_missing()
                scope[SCOPE_KEY] = self._kit
            elif FOR_A_WORKER not in scope:
                return await self._lifespan(scope, receive, send)
            await self._app(scope, receive, send)
        finally:
            current_call.reset(token)

    def _warn_if_lifespan_is_missing(self) -> None:
        if self._expects_lifespan:
            self._expects_lifespan = False
            log.warning(
                "The app got no lifespan event, so no worker runs in this process. Give the kit to the outermost "
                "app, turn the server's lifespan on, or set run_workers=False."
            )

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The workers start after everything else in the lifespan, and stop before it."""
        runtime, self._expects_lifespan = self._runtime, False
        try:
            runtime.check_handlers()
        except Exception:
            # Without this message a server concludes that the app has no lifespan, and serves it.
            await receive()
            await send({"type": "lifespan.startup.failed", "message": traceback.format_exc(limit=0)})
            raise

        async def start_last(message: Message) -> None:
            if message["type"] == "lifespan.startup.complete":
                runtime.host.state = scope.get("state", {})
                runtime.loops.app = asyncio.get_running_loop()
                if runtime.settings.run_workers is not False:
                    runtime.start_embedded()
            await send(message)

        async def stop() -> None:
            await asyncio.to_thread(runtime.stop_embedded)
            runtime.host.state = runtime.loops.app = None

        async def stop_first() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                await stop()
            return message

        try:
            await self._app(scope, stop_first, start_last)
        finally:
            if runtime.host.state is not None:
                await stop()
            runtime.host.has_ended = True
