"""Sends commands and scripts to a Redis server, or to the primary that Sentinel or the cluster names."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from hashlib import sha1
from importlib.resources import files
from typing import Any
from weakref import WeakKeyDictionary

import hiredis
import redis
from redis import exceptions

from jobkit_core.settings import Settings
from jobkit_core.stores.pool import ConnectionPool
from jobkit_core.stores.redis.cluster import Cluster
from jobkit_core.stores.redis.sentinels import Sentinels
from jobkit_core.stores.redis.urls import RedisUrl, read_url
from jobkit_core.stores.retries import Retrier
from jobkit_core.stores.urls import current_url

pack_command: Any = hiredis.pack_command  # its stub allows only one part
_FROM_A_SOUND_PRIMARY = (exceptions.NoScriptError, exceptions.AskError)  # but not its subclass, MovedError
# unpack() takes fewer than 8,000 values, so an operation with more arguments than these reads ARGV itself.
_DISPATCH = b"return operations[ARGV[1]](unpack(ARGV, 2, math.min(#ARGV, 12)))"


class Script:
    """Lua files, joined. Redis runs a script's every line at each call, so each has only the parts that it needs."""

    def __init__(self, *parts: str, prelude: bytes = b"") -> None:
        texts = [files(__package__).joinpath(f"{part}.lua").read_bytes() for part in ("shared", *parts)]
        self.text = b"\n".join((*texts, prelude, _DISPATCH))
        self.sha = sha1(self.text, usedforsecurity=False).hexdigest()


# An insert leaves the inbox alone, because a full server refuses only a script's first write.
_EMPTY_INBOX = b"if ARGV[1] ~= 'insert' then operations.empty_inbox() end"
WRITES = Script("writes", prelude=_EMPTY_INBOX)
WAITING = Script("writes", "waiting", prelude=_EMPTY_INBOX)
READS = Script("writes", "reads", prelude=_EMPTY_INBOX)
JOURNAL = Script("writes", "journal", prelude=_EMPTY_INBOX)
ENTRIES = Script("entries")


def key_prefix(namespace: str) -> str:
    return f"{{{namespace}}}:"  # the braces are a hash tag


class RedisConnection:
    """Uses redis-py's connections directly, because its client and pool would take a third of an insert's time."""

    def __init__(self, settings: Settings, retrier: Retrier) -> None:
        self._settings, self._timeout, self._retrier = settings, settings.store_timeout, retrier
        url = read_url(settings.url)
        self._sentinels = Sentinels(url, self._current_url, self._timeout) if url.sentinels else None
        self.cluster: Cluster | None = None
        self._pool: ConnectionPool[Any] = ConnectionPool(
            self._connect, self._check, lambda each: each.disconnect(), retrier
        )
        self.prefix = key_prefix(settings.namespace)
        # The one key that a script declares. It never exists, so while a cluster moves the slot, the server answers
        # ASK before the script starts. JobKit then waits, as no node has all of the namespace's keys.
        self._absent_key = f"{self.prefix}none"
        self.channel = f"{self.prefix}wake:{url.options.get('db', 0)}"  # channels are shared by all databases
        self._wake = pack_command(("PUBLISH", self.channel, "")) if settings.notify else b""
        self._unread: WeakKeyDictionary[Any, Callable[[], None]] = WeakKeyDictionary()  # see `start`

    def execute(self, *command: object, wake: bool = False) -> Any:
        return self._send(pack_command(command), self._wake if wake else b"")

    def wake(self) -> None:
        if self._wake:
            self._send(b"", self._wake, replies=0)

    def pipeline(self, commands: Sequence[tuple[object, ...]]) -> None:
        self._send(b"".join(map(pack_command, commands)), replies=len(commands))

    def run(self, script: Script, arguments: tuple[Any, ...]) -> Any:
        try:
            return self._send(pack_command(("EVALSHA", script.sha, 1, self._absent_key, *arguments)))
        except exceptions.NoScriptError:
            return self.execute("EVAL", script.text, 1, self._absent_key, *arguments)

    def start(self, script: Script, operation: str, on_refusal: Callable[[], None]) -> None:
        """Does not wait for the script. The connection's next user reads the reply, and reports an error there."""
        self._send(pack_command(("EVALSHA", script.sha, 1, self._absent_key, operation)), replies=0, later=on_refusal)

    def keys(self, prefix: str) -> Iterator[list[str]]:
        """The keys that start with `prefix`, a few at a time."""
        cursor = None
        while cursor != b"0":
            cursor, found = self.execute("SCAN", cursor or 0, "MATCH", f"{prefix}*", "COUNT", 1000)
            yield list(map(bytes.decode, found))

    def info(self) -> dict[str, str]:
        return dict(re.findall(r"^(\w+):(\S*)", self.execute("INFO").decode(errors="replace"), re.MULTILINE))

    def primary_info(self) -> dict[str, str]:
        """If the URL leads to a node of a cluster, every later command goes to the namespace's primary."""
        info = self.info()
        if info.get("cluster_enabled") == "1" and not self.cluster:
            self.cluster = Cluster(self._absent_key, self._timeout)
            self._pool.close()
            return self.info()
        return info

    def subscribe(self) -> Any:
        """Returns a connection of its own that listens to `channel`. The caller disconnects it."""
        with ExitStack() as on_failure:
            on_failure.callback(self._start_afresh)
            connection = self._connect()
            on_failure.callback(connection.disconnect)
            connection.send_command("SUBSCRIBE", self.channel)
            connection.read_response()
            on_failure.pop_all()
        return connection

    def confirm_primary(self, connection: Any) -> None:
        """Raises if Sentinel has named another server. A demoted primary takes writes for a while, and drops them."""
        if self._sentinels and (connection.host, connection.port) != self._sentinels.recent_primary():
            raise redis.ConnectionError("Sentinel has named another primary")

    def close(self) -> None:
        self._pool.close()
        if self._sentinels:
            self._sentinels.disconnect()

    def _send(
        self, commands: bytes, wake: bytes = b"", replies: int = 1, later: Callable[[], None] | None = None
    ) -> Any:
        """One round trip, which returns the last reply. `wake` is a PUBLISH that follows the commands.

        With `later`, one more reply is left unread.
        """
        try:
            connection, reply = self._pool.take(), None
        except redis.RedisError:
            self._start_afresh()
            raise
        try:
            connection.send_packed_command([commands + wake], False)
            if self._unread:
                self._catch_up(connection)
            if later:
                self._unread[connection] = later
            for _ in range(replies):
                reply = connection.read_response()
            if wake:
                with suppress(redis.ResponseError):  # a user who may not publish must not be told that the write failed
                    connection.read_response()
            self.confirm_primary(connection)  # afterwards, as a failover may have happened during the wait
        except BaseException as error:
            if type(error) not in _FROM_A_SOUND_PRIMARY or replies > 1 or wake:  # other replies are left unread
                self._start_afresh()
            raise
        finally:
            # A connection that was opened for a retry has a shortened timeout, which the next call must not inherit.
            self._pool.put(connection, keep=connection.socket_timeout == self._timeout)
        return reply

    def _catch_up(self, connection: Any) -> None:
        if on_refusal := self._unread.pop(connection, None):
            try:
                connection.read_response()
            except redis.ResponseError:
                on_refusal()

    def _start_afresh(self) -> None:
        """What broke one connection, such as a restart or a failover, has likely broken the others too."""
        if self.cluster:
            self.cluster.forget_primary()
        self._pool.close()

    def _connect(self) -> Any:
        url, timeout = self._current_url(), min(self._retrier.remaining, self._timeout)
        connection = url.new_connection(socket_timeout=timeout, socket_connect_timeout=timeout)
        if self._sentinels:
            connection.host, connection.port = self._sentinels.find_primary()
        elif self.cluster:
            connection.host, connection.port = self.cluster.find_primary(url, (connection.host, connection.port))
        connection.connect()
        return connection

    def _current_url(self) -> RedisUrl:
        return read_url(current_url(self._settings))

    def _check(self, connection: Any) -> None:
        def wait() -> None:
            if not connection.can_read(self._retrier.remaining):
                raise redis.TimeoutError("The server did not answer")

        if connection in self._unread:
            wait()
            self._catch_up(connection)
        connection.send_command("TIME")  # not PING, which would be one more command for an ACL to allow
        wait()
        connection.read_response()
