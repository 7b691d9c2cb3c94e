"""Reads the signature of a user's function, even if an annotation names a type that is imported only for checking."""

import inspect
import sys
from functools import partial
from typing import ForwardRef, get_args

if sys.version_info >= (3, 14):
    from annotationlib import Format

    # By default, Python 3.14 evaluates annotations here and raises NameError.
    signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    signature = partial(inspect.signature)


def is_unresolved(annotation: object) -> bool:
    """Whether an annotation from `signature` names such a type."""
    return isinstance(annotation, ForwardRef) or any(map(is_unresolved, get_args(annotation)))
