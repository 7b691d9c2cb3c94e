"""Signatures of users' functions, whose annotations may name what is imported only for type checking."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import ForwardRef, get_args

from jobkit_core.model.errors import ConfigurationError

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # By default, Python 3.14 evaluates annotations here and raises NameError.
    signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    signature = partial(inspect.signature)


def is_unresolved(annotation: object) -> bool:
    return isinstance(annotation, ForwardRef) or any(map(is_unresolved, get_args(annotation)))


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
