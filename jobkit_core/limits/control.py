"""Shows limits and lines, and changes a limit while the app runs."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

from pydantic_core import from_json, to_json

from jobkit_core.api.info import LimitInfo
from jobkit_core.api.options import Limit, key_text
from jobkit_core.limits.limiter import Limiter
from jobkit_core.limits.permits import window_of
from jobkit_core.limits.usage import KIND, OVERRIDE, Usage, override_key, overrides_in
from jobkit_core.model.errors import InvalidJob, JobKitError
from jobkit_core.model.job import FAILED, PROCESSING, Job
from jobkit_core.model.text import MAX_LABEL_LENGTH, label, shortened
from jobkit_core.model.times import SECOND, to_datetime
from jobkit_core.model.transitions import HOLDS_A_LINE
from jobkit_core.registry import Registry
from jobkit_core.stores import PAGE, Entry, Query, Store, in_pages, wait_keys


class Sample(NamedTuple):
    """If it is partial, there may be more keys or lines."""

    limits: list[LimitInfo]
    is_partial: bool


class LimitControl:
    def __init__(self, store: Store, registry: Registry, limiter: Limiter) -> None:
        self._store = store
        self._registry = registry
        self._limiter = limiter

    def limits(self, tenant: str | None) -> list[LimitInfo]:
        return self.sample(tenant).limits

    def blocking(self) -> list[LimitInfo]:
        """The keys and lines in which jobs wait, the longest backlog first. It reads no other key."""
        entries = self._read(self._blockers(wait_keys.BLOCKED_BY_LIMITS, None, None))
        lines = self._blockers(wait_keys.BLOCKED_IN_LINES, None, None)
        found = _by_name([*self._permit_limits(entries, None, None), *self._lines(lines, None, None)])
        return sorted((each for each in found if each.waiting), key=lambda each: -each.waiting)

    def sample(
        self, tenant: str | None, most: int | None = None, cap: int | None = None, blocker: str | None = None
    ) -> Sample:
        """Reads about `most` keys of limits and as many lines, and counts each one's waiting jobs up to `cap`.

        Of more keys, it takes the one that is a job's `blocker`, and then those in which jobs wait.
        """
        stored = chain.from_iterable(self._store.entry_pages(KIND, before=OVERRIDE))
        quoted = "" if tenant is None else to_json(tenant).decode()  # spares a tenant the decoding of all others' keys
        entries = list(islice((entry for entry in stored if quoted in (entry.value or "")), most))
        lines = self._blockers(wait_keys.BLOCKED_IN_LINES, tenant, most)
        held = [job.order_key or "" for job in self.holding_lines(tenant, most)]
        if has_more_entries := len(entries) == most:
            wanted = self._read([*filter(None, [blocker]), *self._blockers(wait_keys.BLOCKED_BY_LIMITS, tenant, most)])
            entries = list({each.key: each for each in (*wanted, *entries[len(wanted) :])}.values())
        found = [*self._permit_limits(entries, tenant, cap), *self._lines({*lines, *held}, tenant, cap)]
        return Sample(_by_name(found), has_more_entries or most in (len(lines), len(held)))

    def set_limit(self, tenant: str | None, name: object, n: object, key: object) -> None:
        if tenant is not None:
            raise JobKitError("A tenant's manager cannot set limits. Use kit.jobs.set_limit(name, n, key=tenant).")
        has_keys = self._has_keys(name := label(name, "A limit's name").strip())
        if n is not None and (isinstance(n, bool) or not isinstance(n, int) or n < 0):
            raise InvalidJob(f"n must be a whole number of at least 0, or None for the code's value, not {n!r}.")
        if key is not None and not has_keys:
            raise InvalidJob(f"The limit {name!r} has no key, so leave out key={key!r}.")
        text = None if key is None else shortened(key_text(lambda _: key, None, None) or "", MAX_LABEL_LENGTH)
        stored_key = override_key(name, text)
        value = None if n is None else to_json((n, name, text)).decode()
        while True:
            [old] = self._store.read(KIND, [stored_key]) or [Entry(KIND, stored_key, None)]
            if old.value == value or not self._store.swap([replace(old, value=value)]):
                break
        for entries in self._store.entry_pages(KIND, before=OVERRIDE):
            usages = (Usage.of(entry, 0) for entry in entries)
            self._limiter.review(each.entry for each in usages if each.name == name and each.blocked_since)

    def set_to_zero(self, tenant: str | None) -> list[tuple[str, str | None]]:
        """The name and key of each limit that holds all its jobs. A tenant is told of those that are kept by tenant."""
        entries = chain.from_iterable(self._store.entry_pages(KIND, after=OVERRIDE))
        zeros = [(name, key) for n, name, key in (from_json(entry.value or "") for entry in entries) if n == 0]
        by_tenant = {name for name, limit in self._declared() if limit.key == "tenant"}
        return [(name, key) for name, key in zeros if tenant is None or (name in by_tenant and key in (None, tenant))]

    def first_in_line(self, job: Job) -> Job | None:
        """The job that has the turn in this job's line."""
        fronts = self._store.line_ends([job.order_key], 1) if job.order_key else {}
        return next(iter(self._store.get([front[0].job_id for front in fronts.values()])), None)

    def holding_lines(self, tenant: str | None, most: int | None = None) -> list[Job]:
        """The failed jobs that hold a line."""
        causes = [cause for cause in self._store.causes(tenant) if cause.startswith(HOLDS_A_LINE)]
        queries = (Query(states=(FAILED,), cause=cause, tenant=tenant) for cause in causes)
        pages = chain.from_iterable(self._store.pages(query, min(most or PAGE, PAGE)) for query in queries)
        return list(islice(chain.from_iterable(pages), most))

    def _declared(self) -> list[tuple[str, Limit]]:
        options = (job_type.options for job_type in self._registry.job_types)
        return [(limit.name or each.name, limit) for each in options for limit in each.limits]

    def _has_keys(self, name: str) -> bool:
        """A tool that has only the store knows the limits that are in use or were set."""
        if self._registry.job_types != [self._registry.batch]:
            return self._named(name).key is not None
        for entry in chain.from_iterable(self._store.entry_pages(KIND, before=OVERRIDE)):
            if (usage := Usage.of(entry, 0)).is_named and usage.name == name:
                return usage.key_text is not None
        set_by_hand = chain.from_iterable(self._store.entry_pages(KIND, after=OVERRIDE))
        if any(from_json(entry.value or "")[1] == name for entry in set_by_hand):
            return True
        raise InvalidJob(f"No limit named {name!r} is in use or set. For an idle one, use the app, as with --app.")

    def _named(self, name: str) -> Limit:
        named = [limit for _, limit in self._declared() if limit.name]
        matches = {type(limit): limit for limit in named if limit.name == name}
        if len(matches) > 1:
            raise InvalidJob(f"Both a Concurrency and a Rate are named {name!r}. Give each a name of its own.")
        if not matches:
            known = ", ".join(sorted({repr(limit.name) for limit in named})) or "none"
            raise InvalidJob(
                f"No Concurrency or Rate is named {name!r}. Give the limit name={name!r} in its job's limits. "
                f"This kit's named limits are: {known}."
            )
        return matches.popitem()[1]

    def _blockers(self, keys: wait_keys.Range, tenant: str | None, most: int | None) -> list[str]:
        """The first limits or lines of a range in which jobs wait."""
        found: dict[str, None] = {}
        for heads in self._store.head_pages(keys, min(most or PAGE, PAGE)):
            found.update((head.blocked_on or "", None) for head in heads if tenant in (None, head.tenant))
            if most and len(found) >= most:
                break
        return list(found)[:most]

    def _read(self, keys: Iterable[str]) -> list[Entry]:
        return [entry for some in in_pages(dict.fromkeys(keys)) for entry in self._store.read(KIND, some)]

    def _permit_limits(self, entries: Iterable[Entry], tenant: str | None, cap: int | None) -> Iterator[LimitInfo]:
        store, now = self._store, self._store.now()
        set_by_hand = list(chain.from_iterable(store.entry_pages(KIND, after=OVERRIDE)))
        usages = [Usage.of(entry, now) for entry in entries]
        # A limit that is not in use has no entry, and is listed if it has a name or was set.
        seen, declared = {(each.name, each.window, each.key_text) for each in usages}, self._declared()
        keys_set = [from_json(entry.value or "")[1:] for entry in set_by_hand]
        for name, limit in declared:
            for key in (tenant, *(key for of, key in keys_set if of == name)) if limit.name else ():
                if (identity := (name, window_of(limit), key)) not in seen:
                    seen.add(identity)
                    usages.append(Usage(Entry(KIND, "", None), now, limit.n, window_of(limit), {}, name, key, True))
        if tenant is not None:  # any other kind of key may be shared with other tenants
            own = {(name, window_of(limit), tenant) for name, limit in declared if limit.key == "tenant"}
            usages = [each for each in usages if (each.name, each.window, each.key_text) in own]
        waiting = self._waiting([each.entry.key for each in usages if each.blocked_since], cap)
        overrides = overrides_in(set_by_hand)
        for usage in usages:
            usage.follow_overrides(overrides)
            yield LimitInfo(
                name=usage.name,
                key=usage.key_text,
                n=usage.n,
                in_use=usage.in_use,
                waiting=waiting[usage.entry.key],
                kind="rate" if usage.window else "concurrency",
                per=usage.window / SECOND or None,
                declared_n=usage.declared_n,
                is_named=usage.is_named,
                held_until=to_datetime(usage.held_until) if usage.held_until > now else None,
            )

    def _lines(self, keys: Iterable[str], tenant: str | None, cap: int | None) -> Iterator[LimitInfo]:
        for some in in_pages(keys):
            waiting = self._waiting(some, cap, tenant)
            fronts = self._store.line_ends(some, 1)
            for job in chain.from_iterable(self._store.pages_by_id(front[0].job_id for front in fronts.values())):
                if line := job.read_notes().get("line"):
                    held_by = job.id if job.state == FAILED and tenant in (None, job.tenant) else None
                    in_use = int(job.state == PROCESSING)
                    yield LimitInfo(line[1], line[2], 1, in_use, waiting[line[0]], "order", held_by=held_by)

    def _waiting(self, blockers: list[str], cap: int | None, tenant: str | None = None) -> Counter[str]:
        waiting: Counter[str] = Counter()
        for some in in_pages(blockers):
            ranges = {key: wait_keys.blocked_on(key) for key in some}
            while ranges:
                heads = self._store.heads(list(ranges.values()), PAGE)
                own = [head for head in heads if tenant in (None, head.tenant)]
                for page in in_pages(own):
                    depths = self._store.depths([head.key for head in page], cap)
                    for head in page:
                        waiting[head.blocked_on or ""] += depths.get(head.key, 0)
                found, last = Counter(head.blocked_on for head in heads), {head.blocked_on: head for head in heads}
                ranges = {key: (wait_keys.after(last[key].key), ranges[key][1]) for key in ranges if found[key] == PAGE}
        return waiting


def _by_name(limits: list[LimitInfo]) -> list[LimitInfo]:
    return sorted(limits, key=lambda each: (each.name, each.key or "", each.kind))
