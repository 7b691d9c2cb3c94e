"""Sends commands and scripts to a Redis server, or to the primary that Sentinel names."""

import re
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha1
from importlib.resources import files
from typing import Any

import hiredis
import redis

from jobkit_core.settings import Settings
from jobkit_core.stores.pool import ConnectionPool
from jobkit_core.stores.redis.urls import read_url
from jobkit_core.stores.retries import Retrier

pack_command: Any = hiredis.pack_command  # its stub allows only one part


class Script:
    """Lua files, joined. Redis runs a script's every line at each call, so entries have a small one of their own."""

    def __init__(self, *parts: str, prelude: bytes = b"") -> None:
        texts = [files(__package__).joinpath(f"{part}.lua").read_bytes() for part in ("shared", *parts)]
        self.text = b"\n".join((*texts, prelude, b"return operations[ARGV[1]](unpack(ARGV, 2))"))
        self.sha = sha1(self.text, usedforsecurity=False).hexdigest()


# An insert leaves the inbox alone, because a full server refuses only a script's first write.
JOBS = Script("writes", "reads", prelude=b"if ARGV[1] ~= 'insert' then operations.empty_inbox() end")
ENTRIES = Script("entries")


def key_prefix(namespace: str) -> str:
    return f"{{{namespace}}}:"  # the braces are a hash tag


class RedisConnection:
    """Uses redis-py's connections directly, because its client and pool would take a third of an insert's time."""

    def __init__(self, settings: Settings, retrier: Retrier) -> None:
        self._timeout, self._retrier = settings.store_timeout, retrier
        self._new_connection, database, self._sentinels = read_url(settings.url, self._timeout)
        self._pool: ConnectionPool[Any] = ConnectionPool(self._connect, self._check, lambda each: each.disconnect())
        self.prefix = key_prefix(settings.namespace)
        self._jobs, self._inbox = f"{self.prefix}jobs", f"{self.prefix}inbox"
        self.channel = f"{self.prefix}wake:{database}"  # channels are shared by all databases
        self._wake = pack_command(("PUBLISH", self.channel, "")) if settings.notify else b""
        self._expects_empty_inbox = True

    def execute(self, *command: object) -> Any:
        return self._send(pack_command(command))

    def pipeline(self, commands: Sequence[tuple[object, ...]]) -> None:
        self._send(b"".join(map(pack_command, commands)), replies=len(commands))

    def run(self, script: Script, arguments: tuple[Any, ...]) -> Any:
        try:
            return self._send(pack_command(("EVALSHA", script.sha, 1, self._jobs, *arguments)))
        except redis.exceptions.NoScriptError:
            return self.execute("EVAL", script.text, 1, self._jobs, *arguments)

    def info(self) -> dict[str, str]:
        return dict(re.findall(r"^(\w+):(\S*)", self.execute("INFO").decode(errors="replace"), re.MULTILINE))

    def append_to_inbox(self, lines: bytes) -> int:
        """Returns the inbox's length. Only its first job wakes the workers, as their next claim sees the others."""
        wake = self._wake if self._expects_empty_inbox else b""
        length: int = self._send(pack_command(("RPUSH", self._inbox, lines)), wake)
        self._expects_empty_inbox = length == 1
        if length == 1 and self._wake and not wake:
            self._send(b"", self._wake, replies=0)
        return length

    def subscribe(self) -> Any:
        """Returns a connection of its own that listens to `channel`. The caller disconnects it."""
        connection = self._connect()
        try:
            connection.send_command("SUBSCRIBE", self.channel)
            connection.read_response()
        except BaseException:
            connection.disconnect()
            raise
        return connection

    def confirm_primary(self, connection: Any) -> None:
        """Raises if Sentinel has named another server. A demoted primary takes writes for a while, and drops them."""
        if self._sentinels and (connection.host, connection.port) != self._sentinels.recent_primary():
            raise redis.ConnectionError("Sentinel has named another primary")

    def close(self) -> None:
        self._pool.close()
        if self._sentinels:
            self._sentinels.disconnect()

    def _send(self, commands: bytes, wake: bytes = b"", replies: int = 1) -> Any:
        """One round trip, which returns the last reply. `wake` is a PUBLISH that follows the commands."""
        connection, reply = self._pool.take(), None
        try:
            connection.send_packed_command([commands + wake], False)
            for _ in range(replies):
                reply = connection.read_response()
            if wake:
                with suppress(redis.ResponseError):  # a user who may not publish must not be told that the write failed
                    connection.read_response()
            self.confirm_primary(connection)  # afterwards, as a failover may have happened during the wait
        except BaseException:
            self._pool.close()  # what broke this one, such as a restart, has likely broken the others too
            raise
        finally:
            # A connection that was opened for a retry has a shortened timeout, which the next call must not inherit.
            self._pool.put(connection, keep=connection.socket_timeout == self._timeout)
        return reply

    def _connect(self) -> Any:
        timeout = min(self._retrier.remaining, self._timeout)
        connection = self._new_connection(socket_timeout=timeout, socket_connect_timeout=timeout)
        if self._sentinels:
            connection.host, connection.port = self._sentinels.find_primary()
        connection.connect()
        return connection

    def _check(self, connection: Any) -> None:
        connection.send_command("TIME")  # not PING, which would be one more command for an ACL to allow
        if not connection.can_read(self._retrier.remaining):
            raise redis.TimeoutError("The server did not answer")
        connection.read_response()
