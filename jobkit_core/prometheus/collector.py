"""Reads the store at each scrape."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from jobkit_core.api.info import LimitInfo, QueueInfo
from jobkit_core.logs import log
from jobkit_core.model.errors import JobKitError
from jobkit_core.model.job import AWAITING, FAILED, PROCESSING, SCHEDULED
from jobkit_core.model.times import to_datetime
from jobkit_core.prometheus.meter import BUCKETS, EVENTS, MAX_QUEUES, OTHER, Series, Totals, meter_for, read_totals
from jobkit_core.runtime import Runtime
from jobkit_core.stores import Query

UP = "jobkit_store_up"
_UP = UP, "Whether the store answered this scrape."
_MOST_KEYS = 20_000  # of limits, and as many lines. A scrape that times out loses every metric


class StoreCollector(Collector):
    def __init__(self, runtime: Callable[[], Runtime]) -> None:
        self._runtime = runtime

    def describe(self) -> list[Metric]:
        """Without this, registering would scrape, and so connect."""
        return [GaugeMetricFamily(*_UP)]

    def collect(self) -> list[Metric]:
        """An outage must not cost the app its own metrics, so it shows as a value."""
        try:
            runtime = self._runtime()
            meter_for(runtime.store).flush()
            totals, _ = read_totals(runtime.store)
            metrics = [*_of_totals(totals), *_of_queues(runtime, totals), *_of_jobs_and_workers(runtime)]
            metrics += _of_limits(runtime)
        except JobKitError as error:
            log.warning("The metrics could not be read: %s", error)
            return [GaugeMetricFamily(*_UP, value=0)]
        return [GaugeMetricFamily(*_UP, value=1), *metrics]


def _of_totals(totals: Totals) -> Iterator[Metric]:
    enqueued = CounterMetricFamily("jobkit_enqueued", "Jobs that were stored.", labels=["name"])
    outcomes = CounterMetricFamily("jobkit_outcomes", "Jobs that ended, and retries.", labels=["name", "outcome"])
    expired = CounterMetricFamily("jobkit_expired", "Jobs that were cancelled as they expired.", labels=["name"])
    for name, (stored, *ended) in totals.events.items():
        expired.add_metric([name], sum(totals.expired.get(name, ())))
        enqueued.add_metric([name], stored)
        for outcome, count in zip(EVENTS[1:], ended, strict=True):
            outcomes.add_metric([name, outcome], count)
    yield from (enqueued, outcomes, expired)
    yield _histogram("jobkit_wait_seconds", "From when a job was due until a worker took it.", "queue", totals.waits)
    yield _histogram("jobkit_run_seconds", "How long an attempt ran.", "name", totals.runs)


def _histogram(name: str, meaning: str, label: str, series: Series) -> Metric:
    histogram = HistogramMetricFamily(name, meaning, labels=[label])
    for value, (*counts, total) in series.items():
        buckets = zip((*map(str, BUCKETS), "+Inf"), accumulate(counts), strict=True)
        histogram.add_metric([value], list(buckets), total)
    return histogram


def _of_queues(runtime: Runtime, totals: Totals) -> Iterator[Metric]:
    # A queue that has run empty keeps its series, at zero.
    labelled: dict[str, list[QueueInfo]] = {name: [] for name in totals.waits}
    for queue in runtime.jobs.queues():
        has_room = queue.name in labelled or len(labelled) < MAX_QUEUES
        labelled.setdefault(queue.name if has_room else OTHER, []).append(queue)
    now = to_datetime(runtime.store.now())
    depth = GaugeMetricFamily("jobkit_queue_depth", "Jobs that are due, also the blocked ones.", labels=["queue"])
    age = GaugeMetricFamily("jobkit_queue_oldest_age_seconds", "How long the oldest has waited.", labels=["queue"])
    paused = GaugeMetricFamily("jobkit_queue_paused", "Whether the queue is paused.", labels=["queue"])
    for label, queues in labelled.items():
        depth.add_metric([label], sum(queue.depth for queue in queues))
        age.add_metric([label], (now - min([now, *(queue.oldest_at or now for queue in queues)])).total_seconds())
        paused.add_metric([label], int(any(queue.paused for queue in queues)))
    yield from (depth, age, paused)


def _of_limits(runtime: Runtime) -> Iterator[Metric]:
    """A limit's keys are added up, as there may be any number of them."""
    labelled: dict[tuple[str, str], list[LimitInfo]] = {}
    sample = runtime.admin.limits.sample(None, _MOST_KEYS)
    for each in sample.limits:
        labelled.setdefault((each.name, each.kind), []).append(each)
    family = partial(GaugeMetricFamily, labels=["limit", "kind"])
    blocked = family("jobkit_blocked_jobs", "Due jobs that wait for a limit, or for their turn in a line.")
    in_use = family("jobkit_limit_in_use", "Running jobs, or for a rate the starts in its window.")
    size = family("jobkit_limit_size", "What a limit allows, for each key that has no value of its own.")
    held = GaugeMetricFamily("jobkit_held_lines", "Lines that a failed job holds.", labels=["limit"])
    for (name, kind), keys in labelled.items():
        blocked.add_metric([name, kind], sum(each.waiting for each in keys))
        in_use.add_metric([name, kind], sum(each.in_use for each in keys))
        if kind == "order":
            held.add_metric([name], sum(each.held_by is not None for each in keys))
        else:
            size.add_metric([name, kind], next((each.n for each in keys if each.key is None), keys[0].declared_n))
    yield from (blocked, in_use, size, held)
    meaning = "Whether limits have too many keys to read, so that their sums may be too low."
    yield GaugeMetricFamily("jobkit_limits_partial", meaning, int(sample.is_partial))


def _of_jobs_and_workers(runtime: Runtime) -> Iterator[Metric]:
    jobs = GaugeMetricFamily("jobkit_jobs", "Stored jobs.", labels=["state"])
    for state in (SCHEDULED, AWAITING, PROCESSING, FAILED):
        jobs.add_metric([state], runtime.store.count(Query(states=(state,))))
    yield jobs
    live = runtime.workers.live()
    yield GaugeMetricFamily("jobkit_workers", "Workers whose lease holds.", len(live))
    slots = sum(member.profile.concurrency for member in live)
    yield GaugeMetricFamily("jobkit_worker_slots", "How many jobs they can run at once.", slots)
