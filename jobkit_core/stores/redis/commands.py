"""The commands that read and write a namespace. Each is atomic, and takes one round trip."""

from contextlib import suppress
from hashlib import sha1
from importlib.resources import files
from typing import Any

import hiredis
import redis

from jobkit_core.stores.pool import ConnectionPool
from jobkit_core.stores.redis.pools import confirm_primary
from jobkit_core.stores.retries import Retrier

pack_command: Any = hiredis.pack_command  # its stub allows only one part


class Script:
    """Redis runs a script's every line at each call, so entries have a small one of their own."""

    def __init__(self, *parts: str, first: bytes = b"") -> None:
        texts = [files(__package__).joinpath(f"{part}.lua").read_bytes() for part in ("shared", *parts)]
        self.text = b"\n".join((*texts, first, b"return operations[ARGV[1]](unpack(ARGV, 2))"))
        self.sha = sha1(self.text, usedforsecurity=False).hexdigest()


# A full server refuses an insert only if that is the script's first write.
JOBS = Script("writes", "reads", first=b"if ARGV[1] ~= 'insert' then operations.empty_inbox() end")
ENTRIES = Script("entries")


class Commands:
    """Straight on connections, as the client's and the pool's share of a single insert would be a third of its time."""

    def __init__(self, pool: redis.ConnectionPool, prefix: str, channel: str, retrier: Retrier) -> None:
        self._pool, self._retrier = pool, retrier
        self._jobs, self._inbox = f"{prefix}jobs", f"{prefix}inbox"
        self._wake = pack_command(("PUBLISH", channel, "")) if channel else b""
        self._expects_first = True
        self._idle: ConnectionPool[Any] = ConnectionPool(self._connect, self._check, lambda each: each.disconnect())
        self.close = self._idle.close

    def run(self, script: Script, arguments: tuple[Any, ...]) -> Any:
        try:
            return self._ask(pack_command(("EVALSHA", script.sha, 1, self._jobs, *arguments)))
        except redis.exceptions.NoScriptError:
            return self._ask(pack_command(("EVAL", script.text, 1, self._jobs, *arguments)))

    def time(self) -> tuple[int, int]:
        seconds, microseconds = self._ask(pack_command(("TIME",)))
        return int(seconds), int(microseconds)

    def append_to_inbox(self, lines: bytes) -> int:
        """Returns how many jobs are in it. Only the first wakes the workers, as their look takes in the others."""
        wake = self._wake if self._expects_first else b""
        length: int = self._ask(pack_command(("RPUSH", self._inbox, lines)), wake)
        self._expects_first = length == 1
        if length == 1 and self._wake and not wake:
            self._ask(b"", self._wake)
        return length

    def _ask(self, command: bytes, wake: bytes = b"") -> Any:
        connection = self._idle.take()
        try:
            connection.send_packed_command([command + wake], False)
            reply = connection.read_response() if command else None
            if wake:
                with suppress(redis.ResponseError):  # a user who may not publish must not be told that the write failed
                    connection.read_response()
            confirm_primary(self._pool, connection)  # afterwards, as the reply may have been long in coming
        except BaseException:
            self._idle.close()  # what broke this one, such as a restart, has likely broken the others too
            raise
        finally:
            # One that was made late in a call would be short of time in the next.
            self._idle.put(connection, keep=connection.socket_timeout == self._pool.connection_kwargs["socket_timeout"])
        return reply

    def _connect(self) -> Any:
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), self._retrier.remaining)
        connection = self._pool.connection_class(**self._pool.connection_kwargs | timeouts)
        connection.connect()
        return connection

    def _check(self, connection: Any) -> None:
        connection.send_command("TIME")  # not PING, which would be one more command for an ACL to allow
        if not connection.can_read(self._retrier.remaining):
            raise redis.TimeoutError("The server did not answer")
        connection.read_response()
