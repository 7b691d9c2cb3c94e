"""Hides the credentials in URLs, which drivers and HTTP clients put in their errors and log lines.

Both searches take linear time, since the text may come from outside.
"""

import re

from jobkit_core.model.text import shortened

MASK = "**********"

# Matched right after `://`. People leave `/`, `?`, `#` and `@` in a password unescaped, so it may hold those.
_PASSWORD = re.compile(
    r"""
    ([^\s"',/?#:\[]* :)                         # the user
    (?! \d+ (?:,[^\s/?#@]*)? ["'/?#] )          # but not a host and its port, or a list of those
    [^\s"@]* @ (?:[^\s"'/?#]*@)?
    """,
    re.VERBOSE,
)
# It needs no scheme or host before it: many errors quote only the path and the query.
_PARAMETER = re.compile(
    r"""
    ([?&#] [\w%$.:;+~\[\]-]+ =) (?!=)
    ([^\s"'`<>&#]* (?:'\w[^\s"'`<>&#]*)*)       # an apostrophe ends the value, unless a word follows
    """,
    re.VERBOSE,
)
_PUNCTUATION = ".,:;)\\"
_MAX_SCANNED = 1024 * 1024


def masked_excerpt(text: str, limit: int) -> str:
    """Masks before it shortens, because half of a URL is not recognized. Of a huge text it reads only the ends."""
    unread = max(0, len(text) - _MAX_SCANNED)
    return shortened(masked(shortened(text, _MAX_SCANNED)), limit, unread)


def masked(text: str) -> str:
    """Masks the password and the query values of each URL."""
    return _PARAMETER.sub(_without_value, without_passwords(text))


def without_passwords(text: str) -> str:
    before, *urls = text.split("://")
    return "://".join([before, *map(_without_password, urls)])


def _without_password(url: str) -> str:
    found = _PASSWORD.match(url)
    return f"{found[1]}{MASK}@{url[found.end() :]}" if found else url


def _without_value(found: re.Match[str]) -> str:
    name, value = found.groups()
    length = len(value.rstrip(_PUNCTUATION))  # what follows belongs to the sentence around the URL
    return f"{name}{MASK}{value[length:]}" if length else found[0]
