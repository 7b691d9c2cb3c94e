"""Collects a batch's jobs, and stores them in one write. `workflows/batches.py` is how a batch ends."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, Self, Unpack

from jobkit_core.api.managers import Batch, CommonOptions, Condition, Dependency, MemberOptions
from jobkit_core.concurrency.threads import run_now
from jobkit_core.enqueue.drafts import Draft, DraftOptions
from jobkit_core.enqueue.enqueuer import KEYS, Enqueuer, check_count, refuse_options
from jobkit_core.model.errors import InvalidJob
from jobkit_core.model.text import label
from jobkit_core.registry import BatchRecord
from jobkit_core.serialization.size_limits import MAX_DEPTH


class OpenBatch(Batch):
    def __init__(
        self, enqueuer: Enqueuer, description: str | None, options: dict[str, Any], outer: "OpenBatch | None" = None
    ) -> None:
        if unknown := options.keys() - {"after", "on", "idempotency_key", "session"}:
            raise TypeError(f"batch() got an unexpected keyword argument {unknown.pop()!r}")
        self._enqueuer = enqueuer
        self._outer = outer
        self._depth: int = outer._depth + 1 if outer else 0
        if self._depth > MAX_DEPTH:
            raise InvalidJob(f"Batches may be nested at most {MAX_DEPTH} levels deep.")
        self._session = options.pop("session", None)
        record = BatchRecord(label(description, "description") if description else None)
        checked = outer._member_options(options) if outer else enqueuer.check(options)
        self._own = enqueuer.draft(record, checked, enqueuer.registry.batch)
        self._drafts = [self._own]
        self._open = self._ended = False

    @property
    def id(self) -> str:
        return self._own.id

    def enqueue(self, record: object, **options: Unpack[MemberOptions]) -> str:
        draft = self._enqueuer.draft(record, self._member_options(options))
        self._add([draft], members=1)
        return draft.id

    def batch(self, description: str | None = None, **options: Unpack[Dependency]) -> Batch:
        return OpenBatch(self._enqueuer, description, _without_keys(options), self)

    def then(self, record: object, *, on: Condition = "succeeded", **options: Unpack[CommonOptions]) -> str:
        checked = self._enqueuer.check({**_without_keys(options), "after": self._own.id, "on": on})
        draft = self._enqueuer.draft(record, checked)
        # An inner batch that has ended is still stored with the outer one.
        (self._outer if self._ended and self._outer else self)._add([draft], members=0)
        return draft.id

    def __enter__(self) -> Self:
        if self._open or self._ended:
            raise InvalidJob("A batch's with block can be entered only once.")
        self._open = True
        return self

    def __exit__(self, *exc_info: object) -> None:
        run_now(self._end(exc_info[0] is None, on_loop=False))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        await self._end(exc_info[0] is None, on_loop=True)

    async def _end(self, cleanly: bool, *, on_loop: bool) -> None:
        self._open, self._ended = False, True
        drafts, self._drafts = self._drafts, []
        if cleanly and self._outer:
            self._outer._add(drafts, members=1)
        elif cleanly:
            _refuse_cycles(drafts)
            self._own.id = await self._enqueuer.submit(drafts, self._session, on_loop) or self._own.id

    def _member_options(self, options: Mapping[str, Any]) -> DraftOptions:
        """A member also waits for whatever its batch waits for."""
        checked = self._enqueuer.check(_without_keys(options))
        checked.batch_id = self._own.id
        if inherited := self._own.options.conditions:
            checked.conditions = {**inherited, **checked.conditions} if checked.conditions else inherited
        return checked

    def _add(self, drafts: list[Draft], *, members: int) -> None:
        if not self._open:
            raise InvalidJob(
                "A batch takes jobs only inside its with block. To follow a stored one, "
                "use enqueue(record, after=batch.id)."
            )
        check_count(len(self._drafts) - 1 + len(drafts), "A batch")
        self._drafts += drafts
        self._own.size += members


def _refuse_cycles(drafts: list[Draft]) -> None:
    graph: TopologicalSorter[str] = TopologicalSorter()
    for draft in drafts:
        if draft.options.conditions or draft.size:  # only a job that waits can be part of a cycle
            graph.add(draft.id, *draft.options.conditions or ())
            if draft.options.batch_id:
                graph.add(draft.options.batch_id, draft.id)
    try:
        graph.prepare()
    except CycleError:
        raise InvalidJob("A member waits for its own batch, so neither can finish. Use then() to follow it.") from None


def _without_keys(options: Mapping[str, Any]) -> dict[str, Any]:
    advice = "Give idempotency_key and session to the outermost batch."
    refuse_options(options, (*KEYS, "session"), "A job inside a batch", advice)
    return {option: value for option, value in options.items() if option != "session"}
