"""Finds the primary of a Redis Cluster that serves a namespace. All of a namespace's keys are in one slot."""

from typing import Any

import redis
from redis.cluster import ClusterNode, RedisCluster
from redis.exceptions import RedisClusterException

from jobkit_core.stores.redis.sentinels import wait_for_each
from jobkit_core.stores.redis.urls import Address, RedisUrl

_NODES_TO_ASK = 3  # within the timeout. How many the cluster has is not known before one answers
_NOT_FOR_CLIENT = ("host", "port", "db", "retry", "connection_class")


class Cluster:
    """It remembers every node, so the one in the URL is needed only at the start."""

    def __init__(self, key: str, timeout: float) -> None:
        self._key = key
        self._wait = wait_for_each(_NODES_TO_ASK, timeout)
        self._nodes: list[Address] = []
        self._primary: Address | None = None

    def find_primary(self, url: RedisUrl, seed: Address) -> Address:
        """`seed` is the URL's node. It asks the cluster only after `forget_primary`."""
        if primary := self._primary:
            return primary
        own = {name: value for name, value in url.options.items() if name not in _NOT_FOR_CLIENT}
        own |= {"ssl": url.uses_tls, "socket_timeout": self._wait, "socket_connect_timeout": self._wait}
        nodes = [ClusterNode(*each) for each in dict.fromkeys([*self._nodes, seed])]  # type: ignore[no-untyped-call]
        try:
            with RedisCluster(startup_nodes=nodes, require_full_coverage=False, **own) as client:
                owner: Any = client.get_node_from_key(self._key)
                known = [(node.host, node.port) for node in client.get_nodes()]
        except RedisClusterException as error:
            if isinstance(error.__cause__, redis.RedisError):
                raise error.__cause__ from None
            raise redis.ConnectionError(str(error)) from error
        primary = self._primary = (owner.host, owner.port)
        # The primary is asked last: the next question comes when it has failed, and it may not know its successor.
        self._nodes = sorted(known, key=lambda node: node == primary)
        return primary

    def forget_primary(self) -> None:
        self._primary = None
