"""What the kits of all web frameworks share: one kit, and a runtime for each of its apps."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from jobkit_core.hooks.injection import Host
from jobkit_core.kit import JobKit
from jobkit_core.model.errors import ConfigurationError, InvalidJob

App = TypeVar("App")

_OF_THE_KIT = ("handlers", "records", "filters", "defaults", "activator", "serializer", "overrides")


def no_kit() -> ConfigurationError:
    return ConfigurationError("This app has no JobKit. Call JobKit(app, ...) or kit.init_app(app).")


def text_of_404(error: Exception) -> str:
    """For a `JobNotFound` in a route. An enqueue whose parent is missing is the app's fault, and is raised again."""
    if isinstance(error, InvalidJob):
        raise error
    return str(error)


class HostedKit(JobKit, ABC, Generic[App]):
    def for_app(self, app: App) -> Self:
        """This kit for one of its apps, to use outside a request or job. Raises `ConfigurationError` for another."""
        kit = self._kit_in(app)
        return self._only(kit.runtime if kit else None)

    @staticmethod
    @abstractmethod
    def _kit_in(app: App) -> JobKit | None:
        """What `_adopt` returned for the app, from where the adapter keeps it."""

    def _adopt(self, app: App, host: Host, config: Mapping[str, Any], folder: Path, options: Mapping[str, Any]) -> Self:
        """Returns this kit for that app alone. `options` are the keywords of `init_app`."""
        if self._kit_in(app):
            raise ConfigurationError("This app has a JobKit already. Register every handler with that one.")
        if shared := [name for name in options if name in _OF_THE_KIT]:
            raise ConfigurationError(
                f"All the apps of a kit share its {shared[0]}, so pass {shared[0]}= to JobKit(...). "
                "init_app takes settings and recurring."
            )
        return self._only(self._attach(host, config, folder, **options))

    def _attach_by_itself(self) -> None:
        """It waits for `init_app`."""
