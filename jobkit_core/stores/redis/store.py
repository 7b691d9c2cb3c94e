"""Redis, on redis-py."""

import heapq
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import attrgetter
from pathlib import Path
from threading import Event
from typing import Any

import redis
from pydantic_core import from_json, to_json

from jobkit_core.model.errors import InvalidJob
from jobkit_core.model.job import MAX_PRIORITY, SCHEDULED, Job
from jobkit_core.model.times import SECOND
from jobkit_core.settings import Settings
from jobkit_core.stores.contract import PAGE, PAGE_BYTES, PAUSED_QUEUE, Claim, Entry, Head, Page, page_of, pages_by_id
from jobkit_core.stores.durable import DurableStore
from jobkit_core.stores.formats import prepare
from jobkit_core.stores.query import Order, Query
from jobkit_core.stores.redis import records
from jobkit_core.stores.redis.commands import ENTRIES, JOBS, Commands, Script
from jobkit_core.stores.redis.connection import RedisConnection, check_server, diagnose
from jobkit_core.stores.redis.indexes import key_indexes, lookup_for
from jobkit_core.stores.redis.layout import RedisLayout
from jobkit_core.stores.redis.pools import confirm_primary
from jobkit_core.stores.retries import Fault
from jobkit_core.stores.urls import without_secrets

_due_order = attrgetter("run_at", "id")
_FULL_INBOX, _LARGEST_IN_INBOX = 250, 8192  # so that emptying it holds the server up for a few milliseconds at most
_RESUBSCRIBE_AFTER = 60.0  # a subscriber sends nothing, so it would never notice that a NAT has dropped it
_LARGEST_ARGUMENT = 512 * 2**20  # the server's proto-max-bulk-len


class RedisStore(DurableStore):
    def __init__(self, settings: Settings, folder: Path) -> None:
        self._connection = RedisConnection(settings.url, settings.namespace, settings.store_timeout)
        super().__init__(settings, without_secrets(settings.url))
        self._channel = self._connection.channel if settings.notify else ""
        self._has_inserted = False  # the first insert runs the script, so that a missing privilege shows
        self._commands = Commands(
            self._connection.client.connection_pool, self._connection.prefix, self._channel, self._retrier
        )

    def insert(self, jobs: Sequence[Job]) -> str | None:
        text = records.to_insert(jobs)
        first = jobs[0]
        is_simple = len(jobs) == 1 and len(text) < _LARGEST_IN_INBOX and not first.has_key
        if is_simple and self._has_inserted:
            if self._call(partial(self._commands.append_to_inbox, text)) >= _FULL_INBOX:
                self._run(JOBS, "empty_inbox")
            return None
        if len(text) > _LARGEST_ARGUMENT:
            raise InvalidJob("Redis takes at most 512 MB of jobs at once. Enqueue them in several calls.")
        holder = self._run(JOBS, "insert", text, self._channel, *key_indexes(first))
        self._has_inserted = True
        return str(holder.decode()) if holder else None

    def heads(self) -> list[Head]:
        heads = self._run(JOBS, "heads", PAUSED_QUEUE)
        return [Head(queue.decode(), MAX_PRIORITY - int(place[:3]), int(place[3:21])) for queue, place in heads]

    def claim(self, claim: Claim) -> list[Job]:
        return self._jobs("claim", *records.to_claim(claim))

    def claim_lone_queue(self, claim: Claim) -> list[Job]:
        return self._jobs("claim_lone_queue", PAUSED_QUEUE, *records.to_claim(claim))

    def update(self, jobs: Sequence[Job]) -> set[str]:
        return self._lost(JOBS, "update", records.to_update(jobs), self._channel)

    def delete(self, jobs: Sequence[Job]) -> set[str]:
        return self._lost(JOBS, "delete", records.to_delete(jobs))

    def get(self, ids: Collection[str]) -> list[Job]:
        return self._jobs("get", to_json(set(ids))) if ids else []

    def sizes(self, ids: Collection[str]) -> dict[str, int]:
        sizes = self._run(JOBS, "sizes", to_json(list(ids)))
        return {job_id: size for job_id, size in zip(ids, sizes, strict=True) if size}

    def find(self, query: Query, limit: int) -> list[Job]:
        return list(islice(self._matching(query, limit), limit))

    def page(self, query: Query, limit: int, expected: int = 0) -> Page:
        return page_of(self._matching(query, limit), limit)

    def count(self, query: Query, cap: int | None = None) -> int:
        indexes, exact = lookup_for(query)
        if not exact:
            return sum(1 for _ in islice(self._by_id(query, cap or PAGE), cap))
        total = int(self._run(JOBS, "count", to_json(indexes), *_id_bounds(query)))
        return total if cap is None else min(total, cap)

    def read(self, kind: str, keys: Collection[str] | None = None) -> list[Entry]:
        return self._entries("read", kind, *(() if keys is None else (to_json(set(keys)),)))

    def read_due(self, kind: str, due_by: int, limit: int) -> list[Entry]:
        return self._entries("read_due", kind, due_by, limit)

    def swap(self, entries: Sequence[Entry]) -> set[str]:
        def row(entry: Entry) -> tuple[str | None, ...]:
            stored = to_json((entry.next_version(), entry.key, entry.value, entry.due_at)).decode()
            due_at = None if entry.due_at is None else str(entry.due_at)
            return entry.kind, entry.key, str(entry.version), due_at, None if entry.value is None else stored

        return self._lost(ENTRIES, "swap", to_json([row(entry) for entry in entries])) if entries else set()

    def listen(self, wake: Callable[[], None], stop: Event) -> None:
        with self._connection.client.pubsub() as subscription, suppress(redis.ConnectionError, redis.TimeoutError):

            def subscribe() -> None:
                subscription.subscribe(self._connection.channel)
                subscription.get_message(timeout=self._retrier.remaining)

            self._call(subscribe)
            wake()
            connection = subscription.connection  # `get_message` would add a tenth of a millisecond to each wake-up
            until = time.monotonic() + _RESUBSCRIBE_AFTER
            while not stop.is_set() and time.monotonic() < until:
                confirm_primary(self._connection.client.connection_pool, connection)
                if connection.can_read(0.25):
                    wake()
                    connection.read_response()

    def review(self) -> list[tuple[str, str]]:
        with self._connection.briefly() as client:
            return self._risks(client)

    def _risks(self, client: Any) -> list[tuple[str, str]]:
        if self._call(lambda: client.info("persistence")).get("aof_enabled"):
            with suppress(redis.RedisError):  # hosted servers often have no CONFIG
                if client.config_get("appendfsync") == {"appendfsync": "no"}:
                    problem = "Redis runs with appendfsync no, so a power cut can lose about 30 seconds of jobs."
                    return [(problem, "Set appendfsync to everysec or always.")]
            return []
        problem = "Redis runs with appendonly (AOF) off, so a crash loses every job since its last snapshot."
        return [(problem, "Set appendonly to yes.")]

    def close(self) -> None:
        self._commands.close()
        self._connection.close()

    def _diagnose(self, error: Exception) -> tuple[Fault, str] | None:
        return diagnose(error)

    def _open(self, settings: Settings) -> str:
        with self._connection.briefly() as client:
            check_server(client.info())
            return prepare(RedisLayout(self._connection, settings.store_timeout), settings, self._retrier)

    def _read_clock(self) -> int:
        seconds, microseconds = self._call(self._commands.time)
        return seconds * SECOND + microseconds

    def _matching(self, query: Query, wanted: int) -> Iterator[Job]:
        if query.order is not Order.DUE:
            return self._by_id(query, wanted)
        if query.states == (SCHEDULED,) and not query.tenant:
            return self._scheduled(query, wanted)
        if query.is_longest_waiting:
            ids = [job_id.decode() for job_id in self._run(JOBS, "longest_waiting", query.queue, wanted)]
        else:
            ids = [job_id for _, job_id in heapq.nsmallest(wanted, map(_due_order, self._by_id(query, PAGE)))]
        return (job for page in pages_by_id(self, ids) for job in page if query.matches(job))

    def _by_id(self, query: Query, wanted: int) -> Iterator[Job]:
        low, high = _id_bounds(query)
        way = (high, low, "descending") if query.order is Order.NEWEST else (low, high, "ascending")
        return self._walk(query, lookup_for(query).indexes, *way, wanted)

    def _scheduled(self, query: Query, wanted: int) -> Iterator[Job]:
        stop = "+" if query.due_by is None else f"({query.due_by + 1:018d}"
        return self._walk(query, ["due"], "-", stop, "ascending", wanted)

    def _walk(
        self, query: Query, indexes: list[str], start: str, stop: str, direction: str, wanted: int
    ) -> Iterator[Job]:
        """A page at a time, so that a long search never holds up the server."""
        size, clue = min(wanted, PAGE), records.clue_for(query)
        while size:
            page, *last = self._run(JOBS, "range", to_json(indexes), start, stop, size, direction, PAGE_BYTES, *clue)
            yield from filter(query.matches, records.jobs_in(page))
            if not last:
                return
            start, size = f"({last[0].decode()}", min(size * 10, PAGE)

    def _run(self, script: Script, *arguments: object) -> Any:
        return self._call(lambda: self._commands.run(script, arguments))

    def _jobs(self, *arguments: object) -> list[Job]:
        return records.jobs_in(self._run(JOBS, *arguments))

    def _entries(self, operation: str, kind: str, *arguments: object) -> list[Entry]:
        rows = from_json(self._run(ENTRIES, operation, kind, *arguments))
        return [Entry(kind, key, value, due_at, version) for version, key, value, due_at in rows]

    def _lost(self, script: Script, *arguments: object) -> set[str]:
        return set(map(bytes.decode, self._run(script, *arguments)))


def _id_bounds(query: Query) -> tuple[str, str]:
    return "-" if query.after is None else f"({query.after}", "+" if query.before is None else f"({query.before}"
