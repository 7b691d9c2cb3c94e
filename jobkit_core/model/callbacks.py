"""Checks a user's function where it is declared, so that a mistake does not wait for the first job to show."""

import inspect
from collections.abc import Callable

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.model.signatures import signature


def check_callback(function: Callable[..., object], what: str, *parameters: str) -> None:
    form = f"{what} must be a plain function of ({', '.join(parameters)})"
    if inspect.iscoroutinefunction(function):
        raise ConfigurationError(f"{form}, not an async one.")
    try:
        declared = signature(function, follow_wrapped=False)
    except ValueError:
        return  # many built-in functions have no signature
    try:
        declared.bind(*parameters)
    except TypeError:
        raise ConfigurationError(f"{form}, not of {declared}.") from None
