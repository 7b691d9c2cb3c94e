"""What passes between a framework adapter and the dashboard."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from urllib.parse import parse_qs, quote

MAX_BODY = 64 * 1024


class Fields(dict[str, list[str]]):
    """A query string or a form, in the shape that WTForms reads."""

    @classmethod
    def parse(cls, encoded: bytes) -> "Fields":
        return cls(parse_qs(encoded.decode(errors="replace")))

    def getlist(self, name: str) -> list[str]:
        return self.get(name, [])

    def first(self, name: str) -> str:
        return next(iter(self.getlist(name)), "")


@dataclass(frozen=True, slots=True)
class Request:
    """`path` is decoded, and begins with any proxy's prefix. `headers` has lower-case names.

    `form` is `None` if the body is longer than `MAX_BODY`.
    """

    path: str
    query: Fields
    form: Fields | None
    headers: Mapping[str, str]
    is_secure: bool

    def cookie(self, name: str) -> str:
        """The first of that name, which is the one with the longest path."""
        pairs = (part.strip().partition("=") for part in self.headers.get("cookie", "").split(";"))
        return next((value for key, _, value in pairs if key == name), "")

    def mount(self, pattern: str) -> str:
        """What stands before a route's pattern. It never begins with `//`, which would name another host."""
        segments = [segment for segment in self.path.split("/") if segment]
        kept = segments[: len(segments) - pattern.count("/")]
        return "".join(f"/{quote(segment, safe='@:+,=', errors='replace')}" for segment in kept)


@dataclass(slots=True)
class Response:
    status: int
    body: bytes = b""
    headers: list[tuple[str, str]] = field(default_factory=list)


class HttpError(Exception):
    """Ends a request with an error page that shows `reason`."""

    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status
