"""Moving to `jobkit_core.settings`."""

import re


def unquoted(text: str) -> str:
    """Docker's --env-file and Windows' `set` keep the quotes around a value."""
    quoted = re.fullmatch(r""""([^"]*)"|'([^']*)'""", text := text.strip())
    return (quoted[1] or quoted[2] or "").strip() if quoted else text
