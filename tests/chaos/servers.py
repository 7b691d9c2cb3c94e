"""Servers of a test's own, which it may stop and kill."""

import tempfile
from contextlib import contextmanager

from tests.support.servers import MongoServer, MySqlServer, RedisServer, SentinelGroup
from tests.support.stores import new_postgres, running

SERVERS = {
    "sqlite": None,
    "postgres": new_postgres,
    # Under everysec, Redis answers before it writes while an earlier sync is slow, and a kill then loses that write.
    "redis": lambda: running(RedisServer("--appendfsync", "always")),
    "sentinel": lambda: running(SentinelGroup()),
    "mysql": lambda: running(MySqlServer()),
    "mongo": lambda: running(MongoServer()),
}


@contextmanager
def empty_store(store, sqlite_folder=None):
    """Yields its URL and its server."""
    if store == "sqlite":
        with tempfile.TemporaryDirectory(dir=sqlite_folder) as folder:
            yield f"sqlite:///{folder}/jobs.db", None
    else:
        with SERVERS[store]() as server:
            yield server.url(), server
