"""Starts the workers last and stops them first, around whatever lifespan the app has."""

import asyncio
import logging
import traceback
from collections.abc import Callable
from contextvars import ContextVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jobkit_core import JobKit
from jobkit_core.runtime import Runtime
from jobkit_fastapi.activation import FastAPIHost, current_request
from jobkit_fastapi.dependencies import SCOPE_KEY
from jobkit_fastapi.lifespan import FOR_A_WORKER

log = logging.getLogger("jobkit")

current_runtime: ContextVar[Runtime | None] = ContextVar("jobkit_runtime", default=None)


class JobKitMiddleware:
    def __init__(self, app: ASGIApp, kit: JobKit, host: FastAPIHost, on_end: Callable[[Runtime], None]) -> None:
        self._app = app
        self._kit = kit
        self._host = host
        self._on_end = on_end
        self._runtime = kit.runtime
        self._expects_lifespan = self._runtime.settings.run_workers is not False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        token = current_runtime.set(self._runtime)
        try:
            if scope["type"] != "lifespan":
                await self._request(scope, receive, send)
            else:
                await (self._app if FOR_A_WORKER in scope else self._lifespan)(scope, receive, send)
        finally:
            current_runtime.reset(token)

    async def _request(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._expects_lifespan:
            self._expects_lifespan = False
            log.warning(
                "The app got no lifespan event, so no worker runs in this process. Give the kit to the outermost "
                "app, turn the server's lifespan on, or set run_workers=False."
            )
        scope[SCOPE_KEY] = self._kit
        token = current_request.set(scope)
        try:
            return await self._app(scope, receive, send)
        finally:
            current_request.reset(token)

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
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
                self._host.state = scope.get("state", {})
                runtime.loops.app = asyncio.get_running_loop()
                if runtime.settings.run_workers is not False:
                    runtime.start_embedded()
            await send(message)

        async def stop() -> None:
            await asyncio.to_thread(runtime.stop_embedded)
            self._host.state = runtime.loops.app = None

        async def stop_first() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                await stop()
            return message

        try:
            await self._app(scope, stop_first, start_last)
        finally:
            if self._host.state is not None:
                await stop()
            self._on_end(runtime)
