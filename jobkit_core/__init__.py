"""Durable background jobs. `jobkit_flask` and `jobkit_fastapi` bind them to a web framework."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jobkit_core._public import *  # noqa: F403
else:
    # Names load on first use, so that `jobkit --help` and the supervisor's process load neither pydantic nor a store.

    def __getattr__(name):
        # `from jobkit_core import signals` asks here first, also while `_public` is still loading.
        if name == "signals":
            return import_module("jobkit_core.signals")
        if name == "__all__":
            return [each for each in dir(import_module("jobkit_core._public")) if not each.startswith("_")]
        if not name.startswith("_") and hasattr(public := import_module("jobkit_core._public"), name):
            return globals().setdefault(name, getattr(public, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__getattr__("__all__")})
