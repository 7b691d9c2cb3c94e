"""Reads a Redis URL, which names one server, or the sentinels that know the primary."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.stores.redis.sentinels import Sentinels
from jobkit_core.stores.redis.server import NO_CLUSTER
from jobkit_core.stores.urls import SENTINEL_URL, unreadable_url

_SENTINEL_PORT = 26379
_LONGEST_SENTINEL_WAIT = 1.0
_SENTINEL_PARTS = re.compile(r"(?P<login>[^/?]*@)?(?P<hosts>[^/?@]+)/(?P<service>[^/?@]+)(?P<rest>.*)")


def read_url(url: str, timeout: float) -> tuple[Callable[..., Any], int, Sentinels | None]:
    """Returns a factory for unopened connections, the database's number, and any sentinels."""
    scheme, _, rest = url.partition("://")
    plain, _, variant = scheme.lower().replace("valkey", "redis").partition("+")
    if variant == "cluster":
        raise ConfigurationError(NO_CLUSTER)
    if variant not in ("", "sentinel"):
        raise ConfigurationError(f"The setting url starts with {scheme}. Use redis, rediss or redis+sentinel.")
    try:
        options, sentinels = _with_sentinels(plain, rest, timeout) if variant else (_options(plain, rest), None)
        new_connection = partial(options.pop("connection_class", redis.Connection), **options)
        return new_connection, new_connection().db, sentinels  # making one also checks the options
    except ConfigurationError:
        raise
    except ValueError:
        raise unreadable_url() from None
    except (TypeError, redis.RedisError) as error:
        raise ConfigurationError(f"The setting url has an option that redis-py refuses: {error}") from None


def _options(scheme: str, rest: str) -> dict[str, Any]:
    parts = urlsplit(url := f"{scheme}://{rest}")
    has_stray_at = "@" in parts.path + parts.fragment + parts.query.partition("=")[0]
    if not has_stray_at and "," in parts.netloc.rpartition("@")[2]:
        raise ConfigurationError(f"The setting url names several hosts. For Sentinel, write it as {SENTINEL_URL}.")
    options = dict(parse_url(url))  # type: ignore[no-untyped-call]
    if has_stray_at or not (parts.path.strip("/") or "0").isdecimal():
        raise unreadable_url("On Redis the database is a number.")
    if "ssl" in options:
        raise ConfigurationError("The setting url has the option 'ssl'. Remove it, and start with rediss:// for TLS.")
    if "ssl_cert_reqs" in options:  # Celery's URLs spell it CERT_REQUIRED
        options["ssl_cert_reqs"] = options["ssl_cert_reqs"].lower().removeprefix("cert_")
    # These are JobKit's to decide, whatever the app's own URL says.
    options.pop("max_connections", None)
    options.update(protocol=2, decode_responses=False, encoding="utf-8")
    options.update(retry=Retry(NoBackoff(), 0), retry_on_timeout=False)
    return options


def _with_sentinels(scheme: str, rest: str, timeout: float) -> tuple[dict[str, Any], Sentinels]:
    if not (parts := _SENTINEL_PARTS.fullmatch(rest)):
        raise unreadable_url(f"For Sentinel, write it as {SENTINEL_URL}.")
    options = _options(scheme, f"{parts['login'] or ''}{parts['rest']}")
    hosts = [urlsplit(f"//{host.strip()}") for host in parts["hosts"].split(",")]
    wait = min(timeout / (len(hosts) + 1), _LONGEST_SENTINEL_WAIT)  # a silent sentinel must leave time for the others
    theirs = {name: value for name, value in options.items() if name.startswith("ssl") or name in ("protocol", "retry")}
    theirs |= {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    theirs |= {"ssl": scheme == "rediss", "socket_timeout": wait, "socket_connect_timeout": wait}
    clients = [redis.Redis(each.hostname or "", each.port or _SENTINEL_PORT, **theirs) for each in hosts]
    return options, Sentinels(clients, unquote(parts["service"]))
