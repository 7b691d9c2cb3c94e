"""What the kits of all web frameworks share: one kit, and a runtime for each of its apps."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from jobkit_core.hooks.injection import Host
from jobkit_core.hooks.observers import signalling_store
from jobkit_core.kit import JobKit
from jobkit_core.model.errors import ConfigurationError, InvalidJob
from jobkit_core.stores import Store

if TYPE_CHECKING:
    from jobkit_core.runtime import Runtime

App = TypeVar("App")

_SHARED_BY_APPS = ("handlers", "records", "filters", "defaults", "activator", "serializer", "overrides")


def no_kit() -> ConfigurationError:
    return ConfigurationError("This app has no JobKit. Call JobKit(app, ...) or kit.init_app(app).")


def text_of_404(error: Exception) -> str:
    """For a `JobNotFound` in a route. An enqueue whose parent is missing is the app's fault, and is raised again."""
    if isinstance(error, InvalidJob):
        raise error
    return str(error)


class HostedKit(JobKit, ABC, Generic[App]):
    _is_hosted = True

    def __init__(self, app: App | None = None, **options: Any) -> None:
        super().__init__(**options)
        if app is not None:
            self.init_app(app)

    @abstractmethod
    def init_app(self, app: App, **options: Any) -> None:
        """Calls `_adopt`, keeps the result with the app, and arranges for workers to start with its server."""

    def for_app(self, app: App) -> Self:
        """This kit for one of its apps, to use outside a request or job. Raises `ConfigurationError` for another."""
        if not (kit := self._kit_in(app)) or kit.runtime not in self._runtimes:
            raise ConfigurationError("That app does not use this kit. Call kit.init_app(app) first.")
        return self._only(kit.runtime)

    @property
    def runtime(self) -> "Runtime":
        """Not public: the wiring for the app that is sending a signal, or else for the current one."""
        if len(self._runtimes) == 1:
            return self._runtimes[0]
        if not self._runtimes:
            raise ConfigurationError("This kit has no app yet. Pass one to JobKit(app), or call kit.init_app(app).")
        for store in (signalling_store.get(None), self._current_store()):
            for runtime in self._runtimes:
                if runtime.store is store:
                    return runtime
        # Tests make an app each, and mean the newest. In production, a guess could put jobs in the wrong store.
        *earlier, newest = self._runtimes
        if newest.host.is_testing() or not newest.store.durable or all(each.host.has_ended for each in earlier):
            return newest
        raise ConfigurationError(
            f"This kit serves {len(self._runtimes)} apps, each with its own store, and none is current. "
            "Use it inside a request, a job or an app context, or choose one with kit.for_app(app)."
        )

    @staticmethod
    @abstractmethod
    def _kit_in(app: App) -> JobKit | None:
        """What `_adopt` returned for the app, from where the adapter keeps it."""

    def _current_store(self) -> Store | None:
        """The store of the app whose request or job is running, if the adapter can tell."""
        return None

    def _adopt(self, app: App, host: Host, config: Mapping[str, Any], folder: Path, options: Mapping[str, Any]) -> Self:
        """Returns this kit for that app alone. `options` are the keywords of `init_app`."""
        if self._kit_in(app):
            raise ConfigurationError("This app has a JobKit already. Register every handler with that one.")
        if shared := [name for name in options if name in _SHARED_BY_APPS]:
            raise ConfigurationError(
                f"All the apps of a kit share its {shared[0]}, so pass {shared[0]}= to JobKit(...). "
                "init_app takes settings and recurring."
            )
        return self._only(self._attach(host, config, folder, **options))

    def _only(self, runtime: "Runtime") -> Self:
        view = copy.copy(self)
        view._runtimes = [runtime]
        return view
