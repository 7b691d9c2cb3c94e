"""Runs an app's lifespan for a standalone worker, as an ASGI server would."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.types import ASGIApp, Message

from jobkit_core import JobKitError

log = logging.getLogger("jobkit")

FOR_A_WORKER = "jobkit.worker"  # in the scope of such a lifespan


@asynccontextmanager
async def lifespan_of(app: ASGIApp) -> AsyncIterator[dict[str, Any]]:
    """Yields the lifespan's state. It calls the whole app, as FastAPI's telemetry and some middleware start there."""
    state: dict[str, Any] = {}
    scope = {"type": "lifespan", "asgi": {"version": "3.0", "spec_version": "2.0"}, "state": state, FOR_A_WORKER: True}
    events: asyncio.Queue[Message] = asyncio.Queue()
    replies: asyncio.Queue[Message] = asyncio.Queue()
    task = asyncio.ensure_future(app(scope, events.get, replies.put))
    task.add_done_callback(lambda _: replies.put_nowait({"type": "ended"}))

    async def completes(event: str) -> bool:
        events.put_nowait({"type": f"lifespan.{event}"})
        reply = await replies.get()
        if reply["type"] == f"lifespan.{event}.failed":
            task.cancel()  # in case it does not end by itself
            await asyncio.wait([task])
            error = None if task.cancelled() else task.exception()
            raise error or JobKitError(f"The app's {event} failed: {reply.get('message', '')}")
        return bool(reply["type"] != "ended")

    if not await completes("startup"):
        log.warning("The app does not answer lifespan events, so jobs run without one", exc_info=task.exception())
        yield state
        return
    try:
        yield state
    finally:
        if not await completes("shutdown"):
            task.result()
