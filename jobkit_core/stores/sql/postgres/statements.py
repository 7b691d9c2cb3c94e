"""Runs statements through `psycopg.pq`, because a cursor would add a fifth to the time of a small write."""

import selectors
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import count
from typing import Any

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ConnStatus, DiagnosticField, ExecStatus, Format
from psycopg.pq.abc import PGresult
from sqlalchemy import text
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from jobkit_core.stores.sql.json_dialect import Fetched, Result
from jobkit_core.stores.sql.postgres.timeouts import TimedConnection

_MOST_PREPARED = 100
_FAILED, _SYNC, _BINARY = int(ExecStatus.FATAL_ERROR), int(ExecStatus.PIPELINE_SYNC), int(Format.BINARY)
_OPERATIONAL_CLASSES = ("", "08", "53", "57", "58")  # libpq's own errors, as for a lost connection, have no SQLSTATE
# Unlike the default selector, these hold no file descriptor, so they need no closing. Windows has no poll.
_Selector: type[selectors.BaseSelector] = getattr(selectors, "PollSelector", selectors.SelectSelector)
_numbers = count()


class DirectConnection(TimedConnection):
    pooled = False  # it leads to a pooler, whose sessions are shared with the app
    prepares = False
    _awaits_reply = _is_pipelined = False

    def check(self) -> None:
        self.run("", {})

    @cached_property
    def can_follow_up(self) -> bool:
        return not self.pooled and psycopg.capabilities.has_pipeline()

    def run(self, statement: str, values: dict[str, Any], follow_up: str | None = None) -> Result:
        """`follow_up` is as for `send`. It travels with the statement, and runs after that has committed or failed."""

        def send() -> None:
            if follow_up:
                pgconn.enter_pipeline_mode()
                self._is_pipelined = self._awaits_reply = True
            if name:
                pgconn.send_query_prepared(name, dumped, adapter.formats, _BINARY)
            else:
                pgconn.send_query_params(sql, dumped, adapter.types, adapter.formats, _BINARY)
            if follow_up:
                pgconn.pipeline_sync()
                pgconn.send_query_params(follow_up.encode(), None)
                pgconn.pipeline_sync()

        self.discard_reply()
        pgconn, adapter = self.pgconn, self._adapter
        sql, parameters, formats = _numbered(statement)
        dumped = adapter.dump_sequence([values[each] for each in parameters], formats)
        name = self.prepares and (self._names.get((sql, adapter.types)) or self._prepare(sql, adapter.types))
        result = self._exchange(send)
        if not result.ntuples:
            return Fetched([], result.command_tuples or 0)
        adapter.set_pgresult(result)
        rows = adapter.load_rows(0, result.ntuples, tuple)
        adapter.set_pgresult(None)
        return Fetched(rows, len(rows))

    def send(self, statement: str) -> None:
        """It does not wait for the reply. A broken connection shows at its next use."""
        with suppress(psycopg.OperationalError):
            self.pgconn.send_query(statement.encode())
            self._awaits_reply = True

    def is_busy_after(self, seconds: float) -> bool:
        """Reads the reply to `send`, and tells whether the server kept silent for that long."""
        if not self._awaits_reply:
            return False
        pgconn = self.pgconn
        with suppress(psycopg.OperationalError):
            while self._awaits_reply and pgconn.status == ConnStatus.OK:
                if pgconn.is_busy():
                    if not self._readable.select(seconds):
                        return True
                    pgconn.consume_input()
                elif self._is_last(pgconn.get_result()):
                    if self._is_pipelined:
                        pgconn.exit_pipeline_mode()
                    self._is_pipelined = self._awaits_reply = False
        return False

    def discard_reply(self) -> None:
        if self._awaits_reply and self.is_busy_after(self.retrier.remaining):
            raise self.give_up()

    def _prepare(self, sql: bytes, types: tuple[int, ...] | None) -> bytes:
        if len(self._names) >= _MOST_PREPARED:
            self.execute(b"DEALLOCATE " + self._names.pop(next(iter(self._names))))
        name = b"jobkit_%d" % next(_numbers)
        self._exchange(lambda: self.pgconn.send_prepare(name, sql, types))
        self._names[sql, types] = name
        return name

    def _exchange(self, send: Callable[[], None]) -> PGresult:
        """It reads past the result, since the commit comes after that and may fail."""
        pgconn, result = self.pgconn, None
        try:
            send()
            while pgconn.flush():
                self._wait_for(self._selector(selectors.EVENT_READ | selectors.EVENT_WRITE))
            while True:
                while pgconn.is_busy():
                    self._wait_for(self._readable)
                if self._is_last(latest := pgconn.get_result()):
                    break
                if latest and not (result and result.status == _FAILED):
                    result = latest
        except BaseException as error:
            pgconn.finish()  # what is left of the exchange is not known
            # A server that ends the session says why first.
            if not (isinstance(error, psycopg.OperationalError) and result and result.status == _FAILED):
                raise
        if result is None or result.status == _FAILED:
            raise _error_of(result)
        return result

    def _is_last(self, result: PGresult | None) -> bool:
        """Whether a reply ends here. In a pipeline, `None` only separates its results."""
        if result is None:
            return not self._is_pipelined or self.pgconn.status == ConnStatus.BAD
        return result.status == _SYNC

    def _wait_for(self, selector: selectors.BaseSelector) -> None:
        if not selector.select(self.retrier.remaining):
            raise self.give_up()
        self.pgconn.consume_input()

    def _selector(self, events: int) -> selectors.BaseSelector:
        selector = _Selector()
        selector.register(self.pgconn.socket, events)
        return selector

    @cached_property
    def _readable(self) -> selectors.BaseSelector:
        return self._selector(selectors.EVENT_READ)

    @cached_property
    def _adapter(self) -> psycopg.abc.Transformer:
        return Transformer(self)

    @cached_property
    def _names(self) -> dict[tuple[bytes, tuple[int, ...] | None], bytes]:
        """Of the prepared statements, oldest first, by their text and their parameters' types."""
        return {}


@lru_cache(256)
def _numbered(statement: str) -> tuple[bytes, Sequence[str], Sequence[PyFormat]]:
    """The statement with a `$1` for each `:name`, and its parameters' names and formats."""
    compiled = text(statement).compile(dialect=PGDialect_psycopg(paramstyle="numeric_dollar"))
    names = compiled.positiontup or ()
    return str(compiled).encode(), names, [PyFormat.AUTO] * len(names)


def _error_of(result: PGresult | None) -> psycopg.Error:
    if result is None:
        return psycopg.OperationalError("the server closed the connection")
    state = (result.error_field(DiagnosticField.SQLSTATE) or b"").decode()
    try:
        kind = psycopg.errors.lookup(state)
    except KeyError:
        kind = psycopg.OperationalError if state[:2] in _OPERATIONAL_CLASSES else psycopg.DatabaseError
    return kind(result.get_error_message(), info=result)
