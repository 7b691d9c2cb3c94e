"""Durable background jobs. `jobkit_flask` and `jobkit_fastapi` bind them to a web framework."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jobkit_core._public import *  # noqa: F403
else:
    # Names load on first use, so that `jobkit --help` and the supervisor's process load neither pydantic nor a store.

    def __getattr__(name):
        if name == "signals":
            return import_module("jobkit_core.signals")
        if name == "__all__":
            return [each for each in dir(import_module("jobkit_core._public")) if not each.startswith("_")]
        # `from jobkit_core import a_module` asks here first, and loading `_public` then could be circular.
        may_be_public = name.isidentifier() and not name.startswith("_") and not find_spec(f"jobkit_core.{name}")
        if may_be_public and hasattr(public := import_module("jobkit_core._public"), name):
            return globals().setdefault(name, getattr(public, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__getattr__("__all__")})
