"""Building handlers and filters with the host's dependency injection."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, nullcontext
from operator import call
from typing import Any

from jobkit_core.concurrency.threads import Loops
from jobkit_core.model.errors import ConfigurationError
from jobkit_core.model.signatures import signature

Activator = Callable[[type[Any]], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]
Body = Callable[[list[Any]], Awaitable[None]]


class NeedsLoop(BaseException):
    """An activation found out that it is async. It has built nothing, and can be run again on a loop."""


class Activation(ABC):
    """Builds one instance of each of some classes, in one scope."""

    needs_loop = False

    @abstractmethod
    async def run(self, body: Body, on_loop: bool) -> None:
        """Awaits `body` with the instances, then tears the scope down. The scope sees its exception."""

    async def run_anywhere(self, body: Body, on_loop: bool, loops: Loops) -> None:
        if on_loop or not self.needs_loop:
            try:
                return await self.run(body, on_loop)
            except NeedsLoop:
                pass
        return loops.run(self.run(body, True))


def activate(activation: Activation, body: Body, on_loop: bool) -> Coroutine[Any, Any, None]:
    """Raises `NeedsLoop` if it cannot do without one."""
    return activation.run(body, on_loop)


class Host:
    """The application around a kit. This one has no framework."""

    def __init__(self, activator: Activator | None) -> None:
        self.activator = activator

    def activation(self, classes: Sequence[type], *, in_job: bool) -> Activation:
        """`in_job` is false for filters that run where a job is enqueued. Raises `ConfigurationError`."""
        if self.activator:
            return _ByActivator(self.activator, classes)
        for cls in classes:
            self.check_constructor(cls)
        return Unassisted(classes)

    def check_constructor(self, cls: type) -> None:
        """Refuses, at registration, what can already be known not to work."""
        required = [each.name for each in constructor_parameters(cls) if each.default is each.empty]
        if required and not self.activator:
            raise ConfigurationError(
                f"Nothing can supply {required[0]!r} to {cls.__name__}(). Give the kit an activator=, "
                "or use the JobKit of jobkit_flask or jobkit_fastapi."
            )

    def serving(self) -> AbstractAsyncContextManager[object] | None:
        """What must be running around a standalone worker, if anything."""
        return None


class Unassisted(Activation):
    def __init__(self, classes: Sequence[type]) -> None:
        self._classes = classes

    async def run(self, body: Body, on_loop: bool) -> None:
        await body([*map(call, self._classes)])


class _ByActivator(Activation):
    def __init__(self, activator: Activator, classes: Sequence[type]) -> None:
        self._activator = activator
        self._classes = classes
        self.needs_loop = inspect.isasyncgenfunction(inspect.unwrap(activator))

    async def run(self, body: Body, on_loop: bool) -> None:
        scopes = [self._activator(cls) for cls in self._classes]
        for scope in scopes:
            if not isinstance(scope, AbstractContextManager | AbstractAsyncContextManager):
                raise ConfigurationError(
                    f"The activator returned {scope!r}. It must return a context manager that yields the "
                    f"instance: use @contextmanager, or wrap the instance in {nullcontext.__name__}()."
                )
            if not (on_loop or isinstance(scope, AbstractContextManager)):
                self.needs_loop = True
                raise NeedsLoop
        async with AsyncExitStack() as stack:
            await body(
                [
                    await stack.enter_async_context(scope)
                    if on_loop and isinstance(scope, AbstractAsyncContextManager)
                    else stack.enter_context(scope)  # type: ignore[arg-type]
                    for scope in scopes
                ]
            )


def constructor_parameters(cls: type, *, resolved: bool = False) -> list[inspect.Parameter]:
    """`resolved` evaluates annotations that are strings. From Python 3.14 on, others may hold a `ForwardRef`."""
    parameters = signature(cls).parameters.values()
    if resolved and any(isinstance(each.annotation, str) for each in parameters):
        try:
            parameters = inspect.signature(cls, eval_str=True).parameters.values()
        except NameError as error:
            raise type_not_found(f"The constructor of {cls.__name__}", str(error)) from None
    return [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def type_not_found(where: str, which: str) -> ConfigurationError:
    return ConfigurationError(
        f"{where} names a type that cannot be found ({which}). "
        "Import it at the top level of that module, outside TYPE_CHECKING."
    )
