"""The store on Redis. Each batch is one call of a Lua script, so it is atomic and takes one round trip."""

import heapq
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path
from threading import Event
from typing import Any

import redis
from pydantic_core import to_json

from jobkit_core.model.errors import InvalidJob
from jobkit_core.model.job import Job
from jobkit_core.model.times import SECOND
from jobkit_core.settings import Settings
from jobkit_core.stores import wait_keys
from jobkit_core.stores.contract import (
    PAGE,
    PAGE_BYTES,
    PAUSED_QUEUE,
    Claim,
    Entry,
    InLine,
    JournalItem,
    Outlook,
    Page,
    page_of,
)
from jobkit_core.stores.durable import DurableStore
from jobkit_core.stores.formats import prepare
from jobkit_core.stores.query import Order, Query
from jobkit_core.stores.redis import indexes, records
from jobkit_core.stores.redis.connection import ENTRIES, JOURNAL, READS, WAITING, WRITES, RedisConnection, Script
from jobkit_core.stores.redis.entries import entries_in, to_swap
from jobkit_core.stores.redis.inbox import Inbox
from jobkit_core.stores.redis.indexes import TIME_DIGITS, Search, Source
from jobkit_core.stores.redis.layout import RedisLayout
from jobkit_core.stores.redis.server import check_server, diagnose
from jobkit_core.stores.urls import without_secrets
from jobkit_core.stores.wait_keys import Head, Range

_due_order = attrgetter("run_at", "id")
_RESUBSCRIBE_AFTER = 60.0  # a subscriber sends nothing, so it would never notice that a NAT has dropped it
_LARGEST_ARGUMENT = 512 * 2**20  # the server's proto-max-bulk-len


class RedisStore(DurableStore):
    _diagnose = staticmethod(diagnose)

    def __init__(self, settings: Settings, folder: Path) -> None:
        super().__init__(settings, without_secrets(settings.url))
        self._connection = RedisConnection(settings, self._retrier)
        self._channel = self._connection.channel if settings.notify else ""
        self._inbox = Inbox(self._connection)

    def insert(self, jobs: Sequence[Job]) -> str | None:
        text = records.to_insert(jobs)
        if self._inbox.takes(jobs, text):
            self._call(partial(self._inbox.append, text, len(jobs)))
            return None
        if len(text) > _LARGEST_ARGUMENT:
            raise InvalidJob("Redis takes at most 512 MB of jobs at once. Enqueue them in several calls.")
        keys = filter(None, (jobs[0].idempotency_key, jobs[0].unique_key))
        holder = self._run(WRITES, "insert", text, self._channel, *keys)
        self._inbox.is_open = True
        return str(holder.decode()) if holder else None

    def heads(self, ranges: Sequence[Range], limit: int) -> list[Head]:
        members, paused = self._run(WAITING, "heads", to_json(ranges), limit, PAUSED_QUEUE)
        parts = (member.decode().partition("\0") for member in members)
        heads = [Head(key, int(rest[:TIME_DIGITS]), False) for key, _, rest in parts]
        if queues := set(map(bytes.decode, paused)):
            return [head._replace(paused=True) if head.queue in queues else head for head in heads]
        return heads

    def peek(self, keys: Collection[str], each: int) -> dict[str, list[str]]:
        return {key: list(map(indexes.waiting_id, members)) for key, members in self._ends("waiting", keys, each)}

    def depths(self, keys: Collection[str], cap: int | None = None) -> dict[str, int]:
        depths = zip(keys, self._run(WAITING, "depths", _runs(keys)), strict=True)
        return {key: depth if cap is None else min(depth, cap) for key, depth in depths if depth}

    def claim(self, claim: Claim) -> list[Job]:
        return records.claimed_jobs(claim, *self._run(WAITING, "claim", to_json(claim.keys), *records.to_claim(claim)))

    def claim_alone(self, claim: Claim) -> list[Job] | None:
        place = (*wait_keys.ALL_READY, wait_keys.ready_in(claim.queue)[0], PAUSED_QUEUE, claim.queue)
        reply = self._run(WAITING, "claim_alone", *place, *records.to_claim(claim))
        return None if reply is None else records.claimed_jobs(claim, *reply)

    def line_ends(self, order_keys: Collection[str], count: int, *, last: bool = False) -> dict[str, list[InLine]]:
        ends = self._ends("line", order_keys, count, "descending" if last else "ascending")
        return {key: list(map(indexes.in_line, members)) for key, members in ends}

    def update(self, jobs: Sequence[Job]) -> set[str]:
        return self._lost(WRITES, "update", self._channel, "", *records.to_update(jobs))

    def replace_arguments(self, job: Job) -> bool:
        return not self._run(WRITES, "update", self._channel, records.body_of(job), *records.to_update([job]))

    def delete(self, jobs: Sequence[Job]) -> set[str]:
        return self._lost(WRITES, "delete", records.to_delete(jobs))

    def get(self, ids: Collection[str]) -> list[Job]:
        return records.jobs_in(*self._run(READS, "get", to_json(set(ids)))) if ids else []

    def sizes(self, ids: Collection[str]) -> dict[str, int]:
        sizes = self._run(READS, "sizes", to_json(list(ids)))
        return {job_id: size for job_id, size in zip(ids, sizes, strict=True) if size}

    def find(self, query: Query, limit: int) -> list[Job]:
        return list(islice(self._matching(query, limit), limit))

    def page(self, query: Query, limit: int, expected: int = 0) -> Page:
        return page_of(self._matching(query, limit), limit)

    def count(self, query: Query, cap: int | None = None) -> int:
        if query.deadline_by is not None:
            return sum(1 for _ in islice(self._matching(replace(query, order=Order.DEADLINE), cap or PAGE), cap))
        search, is_exact = indexes.by_id(query)
        if not is_exact:
            return sum(1 for _ in islice(self._scan(query, search, cap or PAGE), cap))
        total = int(self._run(READS, "count", to_json(search)))
        return total if cap is None else min(total, cap)

    def causes(self, tenant: str | None = None) -> dict[str, int]:
        runs = self._run(READS, "count_runs", to_json(indexes.failures(tenant)))
        return {cause: count for labels, count in runs if (cause := labels.decode().split("\0")[1])}

    def append(self, items: Sequence[JournalItem]) -> set[tuple[str, str]]:
        rows = to_json([(item.job_id, item.key, item.token, item.value) for item in items])
        return {(items[number].job_id, items[number].key) for number in self._run(JOURNAL, "append", rows)}

    def journal(self, job_id: str, prefix: str = "", after: str = "", limit: int = PAGE) -> list[JournalItem]:
        start = f"[{job_id}{prefix}" if prefix > after else f"({job_id}{after}"
        fields, values = self._run(JOURNAL, "journal", start, job_id + prefix, limit, PAGE_BYTES)
        pairs = zip(fields, values, strict=False)
        return [JournalItem(job_id, field.decode().removeprefix(job_id), value.decode()) for field, value in pairs]

    def forget(self, job_id: str, keys: Collection[str]) -> None:
        self._run(JOURNAL, "forget", to_json([job_id + key for key in keys]))

    def read(self, kind: str, keys: Collection[str] | None = None) -> list[Entry]:
        return self._entries("read", kind, *(() if keys is None else (to_json(set(keys)),)))

    def read_range(self, kind: str, after: str, before: str | None, limit: int) -> list[Entry]:
        return self._entries("read_range", kind, f"({after}", "+" if before is None else f"({before}", limit)

    def read_due(self, kind: str, due_by: int, limit: int) -> list[Entry]:
        return self._entries("read_due", kind, due_by, limit)

    def swap(self, entries: Sequence[Entry]) -> set[str]:
        return self._lost(ENTRIES, "swap", to_swap(entries)) if entries else set()

    def outlook(self, kinds: Collection[str]) -> Outlook:
        ready, unsettled, due, deadline, *times = self._run(WAITING, "outlook", *wait_keys.ALL_READY, to_json([*kinds]))
        run_at, deadline = (int(member[:TIME_DIGITS]) if member else None for member in (due, deadline))
        entries = {kind: int(float(due_at)) for kind, due_at in zip(kinds, times, strict=True) if due_at}
        return Outlook(bool(ready), bool(unsettled), run_at, deadline, entries)

    def listen(self, wake: Callable[[], None], stop: Event) -> None:
        subscriber, until = self._call(self._connection.subscribe), time.monotonic() + _RESUBSCRIBE_AFTER
        try:
            wake()
            while not stop.is_set() and time.monotonic() < until:
                self._connection.confirm_primary(subscriber)
                if subscriber.can_read(0.25):
                    wake()
                    subscriber.read_response()
        except (redis.ConnectionError, redis.TimeoutError):
            return  # the caller listens again
        finally:
            subscriber.disconnect()

    def review(self) -> list[tuple[str, str]]:
        if self._call(self._connection.info).get("aof_enabled") != "1":
            problem = "Redis runs with appendonly (AOF) off, so a crash loses every job since its last snapshot."
            return [(problem, "Set appendonly to yes.")]
        with suppress(redis.RedisError):  # hosted servers often have no CONFIG
            if self._connection.execute("CONFIG", "GET", "appendfsync") == [b"appendfsync", b"no"]:
                problem = "Redis runs with appendfsync no, so a power cut can lose about 30 seconds of jobs."
                return [(problem, "Set appendfsync to everysec or always.")]
        return []

    def close(self) -> None:
        self._connection.close()

    def _open(self, settings: Settings) -> str:
        check_server(self._connection.primary_info())
        return prepare(RedisLayout(self._connection, settings.store_timeout), settings, self._retrier)

    def _read_clock(self) -> int:
        seconds, microseconds = self._call(lambda: self._connection.execute("TIME"))
        return int(seconds) * SECOND + int(microseconds)

    def _matching(self, query: Query, wanted: int) -> Iterator[Job]:
        """The matches in the query's order, read lazily."""
        if query.order in (Order.NEWEST, Order.OLDEST):
            return self._scan(query, indexes.by_id(query)[0], wanted)
        if search := self._longest_waiting(query, wanted) or indexes.by_instant(query):
            return self._scan(query, search, wanted)
        matches = self._scan(query, indexes.by_id(query)[0], PAGE)
        ids = [job_id for _, job_id in heapq.nsmallest(wanted, map(_due_order, matches))]
        return (job for page in self.pages_by_id(ids) for job in page if query.matches(job))

    def _longest_waiting(self, query: Query, wanted: int) -> Search | None:
        """A queue's oldest jobs are under the wait keys whose heads are oldest."""
        if not (query.is_longest_waiting and query.queue):
            return None
        pages = chain(self.head_pages(wait_keys.ready_in(query.queue)), self.head_pages(wait_keys.ALL_BLOCKED))
        heads = (head for page in pages for head in page if head.queue == query.queue)
        oldest = heapq.nsmallest(wanted, heads, key=attrgetter("run_at"))
        return Search([Source("waiting", f"{head.key}\0") for head in oldest], digits=TIME_DIGITS)

    def _scan(self, query: Query, search: Search, wanted: int) -> Iterator[Job]:
        """Reads the indexes a page at a time, so that a long search never holds up the server."""
        size, (text, fold) = min(wanted, PAGE), indexes.prefilter(query)
        while size:
            page, *last = self._run(READS, "range", to_json(search), size, PAGE_BYTES, text, fold)
            yield from filter(query.matches, records.jobs_in(*page))
            if not last:
                return
            search, size = search.past(last[0].decode()), min(size * 10, PAGE)

    def _ends(self, index: str, keys: Collection[str], count: int, order: str = "") -> list[tuple[str, list[bytes]]]:
        """The first members of each key's run, for the keys that have any."""
        found = self._run(WAITING, "ends", index, _runs(keys), count, order)
        return [(key, members) for key, members in zip(keys, found, strict=True) if members]

    def _run(self, script: Script, *arguments: object) -> Any:
        return self._call(lambda: self._connection.run(script, arguments))

    def _entries(self, operation: str, kind: str, *arguments: object) -> list[Entry]:
        return entries_in(kind, self._run(ENTRIES, operation, kind, *arguments))

    def _lost(self, script: Script, *arguments: object) -> set[str]:
        return set(map(bytes.decode, self._run(script, *arguments)))


def _runs(keys: Collection[str]) -> bytes:
    return to_json([f"{key}\0" for key in keys])
