"""Building handlers and filters with the host's dependency injection."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, suppress
from operator import call
from typing import Any

from jobkit_core.concurrency.threads import Loops
from jobkit_core.model.errors import ConfigurationError
from jobkit_core.model.signatures import signature

Activator = Callable[[type[Any]], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]
Body = Callable[[list[Any]], Awaitable[None]]

VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class NeedsLoop(BaseException):
    """An activation found out that it is async. It has built nothing, and can be run again on a loop."""


class Activation(ABC):
    """Builds one instance of each of some classes, in one scope. Set `needs_loop` if `run` itself may suspend."""

    needs_loop = False

    @abstractmethod
    async def run(self, body: Body) -> None:
        """Awaits `body` with the instances, then tears the scope down. The scope sees its exception."""

    def run_async(self, body: Body) -> Coroutine[Any, Any, None]:
        """Takes the place of `run` on an event loop. Override it only for a container that has a separate async API."""
        return self.run(body)

    async def run_anywhere(self, body: Body, on_loop: bool, loops: Loops) -> None:
        """For the core: runs it on the caller's thread if it can, and else on one of `loops`."""
        if on_loop or not self.needs_loop:
            with suppress(NeedsLoop):
                return await (self.run_async if on_loop else self.run)(body)
        return loops.run(self.run_async(body))


class Host:
    """The application around a kit. This one has no framework."""

    def __init__(self, activator: Activator | None) -> None:
        self.activator = activator
        self.asgi_app: Callable[..., Awaitable[None]] | None = None  # its lifespan runs around a standalone worker
        self.state: dict[str, Any] | None = None  # that of the app's lifespan, while it runs
        self.has_ended = False
        self.is_testing: Callable[[], bool] = bool

    def activation(self, classes: Sequence[type], *, in_job: bool) -> Activation:
        """`in_job` is false for filters that run where a job is enqueued. Raises `ConfigurationError`."""
        return _ByActivator(self.activator, classes) if self.activator else WithoutArguments(classes)


class WithoutArguments(Activation):
    def __init__(self, classes: Sequence[type]) -> None:
        for cls in classes:
            if required := [each.name for each in constructor_parameters(cls) if each.default is each.empty]:
                fix = "Give the kit an activator=, or use the JobKit of jobkit_flask or jobkit_fastapi."
                raise cannot_supply(required[0], cls, fix)
        self._classes = classes

    async def run(self, body: Body) -> None:
        await body([*map(call, self._classes)])

    run_async = run  # saves a call for each job


class _ByActivator(Activation):
    def __init__(self, activator: Activator, classes: Sequence[type]) -> None:
        self._activator = activator
        self._classes = classes
        self.needs_loop = inspect.isasyncgenfunction(inspect.unwrap(activator))

    def run_async(self, body: Body) -> Coroutine[Any, Any, None]:
        return self.run(body, on_loop=True)

    async def run(self, body: Body, on_loop: bool = False) -> None:
        scopes = [self._activator(cls) for cls in self._classes]
        for scope in scopes:
            if not isinstance(scope, AbstractContextManager | AbstractAsyncContextManager):
                raise ConfigurationError(
                    f"The activator returned {scope!r}. It must return a context manager that yields the "
                    "instance: use @contextmanager, or wrap the instance in nullcontext()."
                )
            if not (on_loop or isinstance(scope, AbstractContextManager)):
                self.needs_loop = True
                raise NeedsLoop
        async with AsyncExitStack() as stack:
            built = [
                await stack.enter_async_context(scope)
                if on_loop and isinstance(scope, AbstractAsyncContextManager)
                else stack.enter_context(scope)  # type: ignore[arg-type]
                for scope in scopes
            ]
            await body(built)


def constructor_parameters(cls: type, *, resolved: bool = False) -> list[inspect.Parameter]:
    """`resolved` evaluates annotations that are strings. From Python 3.14 on, others may hold a `ForwardRef`."""
    parameters = signature(cls).parameters.values()
    if resolved and any(isinstance(each.annotation, str) for each in parameters):
        try:
            parameters = inspect.signature(cls, eval_str=True).parameters.values()
        except NameError as error:
            raise type_not_found(f"The constructor of {cls.__name__}", str(error)) from None
    return [each for each in parameters if each.kind not in VARIADIC]


def cannot_supply(parameter: str, owner: Any, fix: str) -> ConfigurationError:
    return ConfigurationError(f"Nothing can supply {parameter!r} to {owner.__name__}(). {fix}")


def type_not_found(where: str, which: str) -> ConfigurationError:
    return ConfigurationError(
        f"{where} names a type that cannot be found ({which}). "
        "Import it at the top level of that module, outside TYPE_CHECKING."
    )
