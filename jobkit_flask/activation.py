"""Builds handlers and filters with svcs, in an app context."""

import inspect
from collections.abc import Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from typing import Any

import svcs
from flask import Flask, current_app, has_app_context

from jobkit_core.concurrency.threads import running_loop
from jobkit_core.hooks.injection import Activation, Activator, Body, Host, WithoutArguments, constructor_parameters
from jobkit_flask.services import get_services, registry_of, services_for

_CONTAINER = "svcs_container"  # in `g`, once the app context has used a service


class FlaskHost(Host):
    def __init__(self, app: Flask, activator: Activator | None) -> None:
        super().__init__(activator)
        self._app = app
        self.is_testing = lambda: app.testing

    def activation(self, classes: Sequence[type], *, in_job: bool) -> Activation:
        inner = super().activation(classes, in_job=in_job) if self.activator else _with_services(self._app, classes)
        return _InAppContext(self._app, inner, in_job)


class _InAppContext(Activation):
    def __init__(self, app: Flask, inner: Activation, in_job: bool) -> None:
        self._app = app
        self._inner = inner
        self._in_job = in_job

    @property
    def needs_loop(self) -> bool:  # type: ignore[override]
        return self._inner.needs_loop

    def run_async(self, body: Body) -> Coroutine[Any, Any, None]:
        return self.run(body, on_loop=True)

    async def run(self, body: Body, on_loop: bool = False) -> None:
        run = self._inner.run_async if on_loop else self._inner.run
        if not self._in_job and has_app_context() and current_app.extensions is self._app.extensions:
            await run(body)  # in the caller's own scope, which the caller closes
            return
        with self._app.app_context() as context:
            try:
                await run(body)
            except BaseException as error:
                await _close_services(context.g.get(_CONTAINER), error)
                raise
            if (container := context.g.get(_CONTAINER)) is not None:
                await _close_services(container, None)


def _with_services(app: Flask, classes: Sequence[type]) -> Activation:
    registry = registry_of(app)
    services = [(cls, services_for(cls, constructor_parameters(cls, resolved=True), registry)) for cls in classes]
    return _FromServices(registry, services) if any(kinds for _, kinds in services) else WithoutArguments(classes)


class _FromServices(Activation):
    def __init__(self, registry: svcs.Registry, services: list[tuple[type, dict[str, Any]]]) -> None:
        self._services = services
        self._kinds = [kind for _, kinds in services for kind in kinds.values() if kind in registry]
        factories = [inspect.unwrap(registry.get_registered_service_for(kind).factory) for kind in self._kinds]
        self.needs_loop = any(inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f) for f in factories)

    async def run(self, body: Body) -> None:
        await body([cls(**get_services(kinds)) for cls, kinds in self._services])

    async def run_async(self, body: Body) -> None:
        await svcs.flask.svcs_from().aget(*self._kinds)  # the container keeps them, for `run` to find
        await self.run(body)


async def _close_services(container: Any, error: BaseException | None) -> None:
    """Closes an app context's services as nested `with` blocks would.

    By default svcs shows each a clean exit, so a failed job would commit, and it only logs a commit that fails.
    It has no public way to change both, so this takes its private list. pyproject.toml bounds its version for that.
    """
    if container is None or not container._on_close:
        return
    services, container._on_close = container._on_close, []
    failure = (type(error), error, error.__traceback__) if error else (None, None, None)

    async def close(service: Any, *raised_since: Any) -> None:
        """It never suppresses: a service that swallows the failure must not show the next one a success."""
        raised = raised_since if raised_since[0] else failure
        if isinstance(service, AbstractAsyncContextManager) and running_loop():
            await service.__aexit__(*raised)
        else:
            service.__exit__(*raised)

    async with AsyncExitStack() as stack:
        for _, service in services:
            stack.push_async_exit(partial(close, service))
