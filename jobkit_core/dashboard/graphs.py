"""The figures behind the overview's graph."""

from collections import Counter
from datetime import datetime
from typing import NamedTuple

from jobkit_core.admin.statistics import COARSE, FINE, HOUR, Series, over_time
from jobkit_core.model.times import to_datetime
from jobkit_core.stores.contract import Store


class Range(NamedTuple):
    label: str
    bar: str
    series: Series
    step: int
    steps: int


RANGES = {
    "live": Range("last 5 minutes", "5 seconds", FINE, FINE.slot, 60),
    "day": Range("last 24 hours", "15 minutes", COARSE, COARSE.slot, 96),
    "week": Range("last 7 days", "2 hours", COARSE, 2 * HOUR, 84),
}


class Graph(NamedTuple):
    range: Range
    bars: list[tuple[datetime, Counter[str]]]
    totals: Counter[str]
    top: int


def graph(store: Store, tenant: str | None, span: Range) -> Graph:
    counts = over_time(store, tenant, span.series, span.step, span.steps)
    bars = [(to_datetime(start), endings) for start, endings in counts.items()]
    return Graph(span, bars, sum(counts.values(), Counter()), _round_top(max(each.total() for each in counts.values())))


def _round_top(highest: int) -> int:
    """A round number whose half is whole too."""
    power = 10 ** (len(str(highest)) - 1)
    return int(next(top for factor in (1, 2, 3, 4, 6, 8, 10) if (top := factor * power) >= highest and top % 2 == 0))
