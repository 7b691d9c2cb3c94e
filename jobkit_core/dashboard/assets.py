"""The few static files. They hold no data, so they alone are served without `authorize`."""

from functools import cache
from hashlib import blake2b
from importlib.resources import files

CONTENT_TYPES = {
    "dashboard.css": "text/css; charset=utf-8",
    "dashboard.js": "text/javascript; charset=utf-8",
    "icon.svg": "image/svg+xml",
}


@cache
def content(name: str) -> bytes:
    return files("jobkit_core.dashboard").joinpath("static", name).read_bytes()


@cache
def version(name: str) -> str:
    """It goes in the file's URL, so that a browser may keep the file for long."""
    return blake2b(content(name), digest_size=6).hexdigest()
