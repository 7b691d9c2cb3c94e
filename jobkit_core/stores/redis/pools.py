"""The pool of connections that a Redis URL stands for: to one server, or to the primary that Sentinel names."""

import re
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry
from redis.sentinel import SentinelConnectionPool

from jobkit_core.model.errors import ConfigurationError
from jobkit_core.stores.redis.sentinels import Sentinels
from jobkit_core.stores.urls import SENTINEL_URL, unreadable_url

NO_CLUSTER = "JobKit cannot use Redis Cluster, where moving a slot could split a write. Use one server, or Sentinel."
_SENTINEL_PORT = 26379
_LONGEST_SENTINEL_WAIT = 1.0
_SENTINEL_PARTS = re.compile(r"(?P<login>[^/?]*@)?(?P<hosts>[^/?@]+)/(?P<service>[^/?@]+)(?P<rest>.*)")


def pool_for(url: str, timeout: float) -> redis.ConnectionPool:
    """It grows on demand, and opens no connection yet."""
    scheme, _, rest = url.partition("://")
    plain, _, variant = scheme.lower().replace("valkey", "redis").partition("+")
    if variant == "cluster":
        raise ConfigurationError(NO_CLUSTER)
    if variant not in ("", "sentinel"):
        raise ConfigurationError(f"The setting url starts with {scheme}. Use redis, rediss or redis+sentinel.")
    try:
        pool = (
            _sentinel_pool(plain, rest, timeout) if variant else redis.ConnectionPool(**_options(plain, rest, timeout))
        )
        pool.connection_class(**pool.connection_kwargs)
    except ConfigurationError:
        raise
    except ValueError:
        raise unreadable_url() from None
    except (TypeError, redis.RedisError) as error:
        raise ConfigurationError(f"The setting url has an option that redis-py refuses: {error}") from None
    return pool


def _options(scheme: str, rest: str, timeout: float) -> dict[str, Any]:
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
    options.update(socket_timeout=timeout, socket_connect_timeout=timeout, max_connections=2**31, protocol=2)
    options.update(retry=Retry(NoBackoff(), 0), retry_on_timeout=False, decode_responses=False, encoding="utf-8")
    return options


def _sentinel_pool(scheme: str, rest: str, timeout: float) -> redis.ConnectionPool:
    if not (parts := _SENTINEL_PARTS.fullmatch(rest)):
        raise unreadable_url(f"For Sentinel, write it as {SENTINEL_URL}.")
    options = _options(scheme, f"{parts['login'] or ''}{parts['rest']}", timeout)
    options.pop("connection_class", None)
    options["ssl"] = scheme == "rediss"
    places = [urlsplit(f"//{host.strip()}") for host in parts["hosts"].split(",")]
    asking = {name: value for name, value in options.items() if name.startswith("ssl") or name in ("protocol", "retry")}
    asking |= {name: options.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    # A silent sentinel must leave time to ask the others.
    asking |= dict.fromkeys(
        ("socket_timeout", "socket_connect_timeout"), min(timeout / (len(places) + 1), _LONGEST_SENTINEL_WAIT)
    )
    service = unquote(parts["service"])
    sentinels = Sentinels([(each.hostname or "", each.port or _SENTINEL_PORT) for each in places], service, asking)
    return SentinelConnectionPool(service, sentinels, **options)  # type: ignore[no-untyped-call]


def disconnect(pool: redis.ConnectionPool) -> None:
    """Closes the idle connections. The pool can be used again."""
    pool.disconnect(inuse_connections=False)
    if isinstance(pool, SentinelConnectionPool):
        pool.sentinel_manager.disconnect()


def confirm_primary(pool: redis.ConnectionPool, connection: Any) -> None:
    """Raises `redis.ConnectionError` if Sentinel has named another server than this connection's."""
    if isinstance(pool, SentinelConnectionPool):
        pool.sentinel_manager.confirm(connection)
