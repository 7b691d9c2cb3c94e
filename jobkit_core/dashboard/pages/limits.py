"""What jobs compete for: limits with their keys, lines that a failed job holds, and each tenant's backlog."""

from functools import partial
from http import HTTPStatus
from typing import NamedTuple

from jobkit_core.dashboard.context import PageContext
from jobkit_core.dashboard.forms import LimitChange, checked
from jobkit_core.dashboard.messages import HttpError, Response
from jobkit_core.model.ids import parse_id
from jobkit_core.model.times import to_datetime

_ROWS = 50
_HELD_LINES_SHOWN = 20
_SHALLOW = 100


class _Effort(NamedTuple):
    """How much a page reads: for how long, how many keys of limits, and how many waiting jobs in all."""

    seconds: float
    keys: int
    jobs: int


_QUICK, _THOROUGH = _Effort(0.05, 200, 100_000), _Effort(5, 10_000, 10_000_000)


def _effort(ctx: PageContext) -> _Effort:
    return _THOROUGH if ctx.request.query.first("thorough") else _QUICK


def limits(ctx: PageContext) -> Response:
    """With `job`, it shows only the key that blocks that job, for as long as one does."""
    name, effort, cap = ctx.request.query.first("name"), _effort(ctx), _SHALLOW
    blocked = next((job for job in ctx.admin.get([parse_id(ctx.request.query.first("job"))]) if job.blocked_on), None)
    blocker = blocked.blocked_on if blocked else None
    read = partial(ctx.admin.limits.sample, ctx.admin.tenant, effort.keys, blocker=blocker)
    every, has_more_keys = read(cap)
    if deep := sum(each.waiting >= cap for each in every):
        every, has_more_keys = read(cap := effort.jobs // deep)
    listed = [each for each in every if name in ("", each.name)]
    if blocked and (limit := blocked.read_notes().get("limit")):
        listed, has_more_keys = [each for each in listed if each.key == limit[1]], False
    rows, paging = ctx.paged(sorted(listed, key=lambda each: (each.name, each.key is not None, -each.waiting)), _ROWS)
    held = {each.held_by: each for each in sorted(listed, key=lambda each: -each.waiting) if each.held_by}
    failed = [job for page in ctx.admin.pages_by_id(list(held)[:_HELD_LINES_SHOWN]) for job in page]
    return ctx.render(
        "limits.html",
        rows=rows,
        name=name,
        keyed={limit.name for each in ctx.admin.registry.job_types for limit in each.options.limits if limit.key},
        lines=[(held[job.id], job) for job in ctx.infos(failed)],
        most_waiting=cap,
        is_partial=has_more_keys or any(each.waiting >= cap for each in listed),
        is_thorough=effort is _THOROUGH,
        **paging,
    )


def set_limit(ctx: PageContext) -> Response:
    if ctx.admin.tenant is not None:
        raise HttpError(HTTPStatus.FORBIDDEN, "Tenants share their limits, so one tenant cannot change them.")
    form = checked(LimitChange, ctx.form)
    name, key, n = form.name.data or "", form.key.data or None, None if form.reset.data else form.n.data
    ctx.jobs.set_limit(name, n, key=key)
    ctx.audit("set_limit", {"name": name, "key": key, "n": n})
    subject = name if key is None else f"{name} for {key}"
    return ctx.redirect(ctx.back(ctx.url("/limits")), f"Reset {subject}." if n is None else f"Set {subject} to {n:,}.")


def tenants(ctx: PageContext) -> Response:
    effort = _effort(ctx)
    backlogs = ctx.admin.backlogs(effort.seconds, effort.jobs)
    rows, paging = ctx.paged(backlogs.tenants, _ROWS)
    return ctx.render(
        "tenants.html",
        rows=[(each, to_datetime(each.oldest_at)) for each in rows],
        largest=max((each.ready + each.blocked for each in backlogs.tenants), default=0),
        timed_out=backlogs.timed_out,
        is_partial=backlogs.timed_out or any(each.is_capped for each in backlogs.tenants),
        is_thorough=effort is _THOROUGH,
        **paging,
    )
