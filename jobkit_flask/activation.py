"""Builds handlers and filters with svcs, in an app context."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any

import svcs
from flask import Flask, current_app, has_app_context

from jobkit_core import ConfigurationError
from jobkit_core.hooks.injection import Activation, Activator, Body, Host, constructor_parameters
from jobkit_flask.services import registry_of, services_for


class FlaskHost(Host):
    def __init__(self, app: Flask, activator: Activator | None) -> None:
        super().__init__(activator)
        self._app = app

    def activation(self, classes: Sequence[type], *, in_job: bool) -> Activation:
        inner = super().activation(classes, in_job=in_job) if self.activator else _FromServices(self._app, classes)
        return _InAppContext(self._app, inner, in_job)

    def check_constructor(self, cls: type) -> None:
        """Services may be registered after the kit is built, so the check waits for the first worker."""


class _InAppContext(Activation):
    def __init__(self, app: Flask, inner: Activation, in_job: bool) -> None:
        self._app = app
        self._inner = inner
        self._in_job = in_job

    @property
    def needs_loop(self) -> bool:  # type: ignore[override]
        return self._inner.needs_loop

    async def run(self, body: Body, on_loop: bool) -> None:
        if not self._in_job and has_app_context() and current_app.extensions is self._app.extensions:
            return await self._inner.run(body, on_loop)  # the caller's own scope, which the caller closes
        with self._app.app_context() as context:
            failure = None
            try:
                return await self._inner.run(body, on_loop)
            except BaseException as error:
                failure = error
                raise
            finally:
                if container := context.g.get("svcs_container"):
                    await _close(container, failure, on_loop)


class _FromServices(Activation):
    def __init__(self, app: Flask, classes: Sequence[type]) -> None:
        registry = registry_of(app)
        self._recipes = [(cls, _services(cls, registry)) for cls in classes]
        kinds = (kind for _, services in self._recipes for kind in services.values() if kind in registry)
        factories = [inspect.unwrap(registry.get_registered_service_for(kind).factory) for kind in kinds]
        self.needs_loop = any(inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f) for f in factories)

    async def run(self, body: Body, on_loop: bool) -> None:
        built = []
        for cls, services in self._recipes:
            arguments = {}
            for name, kind in services.items():
                container = svcs.flask.svcs_from()
                if kind is svcs.Container:
                    arguments[name] = container
                else:
                    arguments[name] = await container.aget(kind) if on_loop else container.get(kind)
            built.append(cls(**arguments))
        await body(built)


def _services(cls: type, registry: svcs.Registry) -> dict[str, Any]:
    parameters = constructor_parameters(cls, resolved=True)
    services = services_for(parameters, registry)
    for each in parameters:
        if each.name not in services and each.default is each.empty:
            kind = getattr(each.annotation, "__name__", str(each.annotation))
            fix = f"Register it: svcs.flask.register_factory(app, {kind}, make_it)."
            if each.annotation is each.empty:
                fix = "Annotate it with a type that is registered with svcs."
            raise ConfigurationError(f"Nothing can supply {each.name!r} to {cls.__name__}(). {fix}")
    return services


async def _close(container: svcs.Container, error: BaseException | None, on_loop: bool) -> None:
    """Closes the services as nested `with` blocks would.

    svcs itself shows each a clean exit, so that a failed job would commit, and only logs a commit that fails.
    """
    failure = (type(error), error, error.__traceback__) if error else (None, None, None)
    services, container._on_close = container._on_close, []
    async with AsyncExitStack() as stack:
        for _, service in services:
            if on_loop and isinstance(service, AbstractAsyncContextManager):
                stack.push_async_exit(_never_suppressing(service.__aexit__, failure))
            else:
                stack.push_async_exit(_never_suppressing(service.__exit__, failure))  # type: ignore[union-attr]


def _never_suppressing(leave: Any, failure: tuple[Any, ...]) -> Any:
    """One service that swallows the failure must not make it look like a success to the next."""

    async def leaving(*raised_since: Any) -> None:
        if inspect.isawaitable(answer := leave(*(raised_since if raised_since[0] else failure))):
            await answer

    return leaving
