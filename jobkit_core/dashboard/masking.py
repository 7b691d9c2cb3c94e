"""Hides the credentials in a job's headers. A declared `SecretStr` is masked before it is stored."""

import re
from collections.abc import Mapping
from typing import Any

from jobkit_core.model.masking import MASK

_CREDENTIAL = re.compile("authorization|cookie|password|secret|token|api.?key", re.IGNORECASE)


def without_credentials(headers: Mapping[str, Any]) -> dict[str, Any]:
    return {name: MASK if _CREDENTIAL.search(name) else value for name, value in headers.items()}
