import re
from operator import itemgetter
from urllib.request import ProxyHandler, build_opener

import pytest
from flask import Flask
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import jobkit_flask
from jobkit_core import Concurrency, ConfigurationError, InOrder, JobKit, Rate, StoreUnavailable
from jobkit_core.prometheus import collector, instrument
from jobkit_core.testing import Clock
from tests.support.apps.jobs import Quick
from tests.support.kits import Task, eventually, fail, handler_for
from tests.support.stores import on_memory, only_on


def parsed(text):
    """Samples by their name and label values."""
    samples = (sample for family in text_string_to_metric_families(text.decode()) for sample in family.samples)
    return {(each.name, *(each.labels[key] for key in sorted(each.labels))): each.value for each in samples}


def scraper(kit):
    registry = CollectorRegistry()
    instrument(kit, registry)
    return lambda: parsed(generate_latest(registry))


@on_memory
def test_depth_age_wait_and_run_time_are_right(make_kit):
    kit = make_kit(lambda job, ctx: clock.advance(4))
    clock, scrape = Clock(kit), scraper(kit)
    queue = 'odd "name"\n\\'
    kit.jobs.enqueue_many([Task()] * 2, queue=queue)
    kit.jobs.enqueue(Task(), delay=3600)
    clock.advance(20)
    waiting = scrape()
    assert (waiting["jobkit_queue_depth", queue], waiting["jobkit_queue_oldest_age_seconds", queue]) == (2, 20)
    assert waiting["jobkit_jobs", "scheduled"] == waiting["jobkit_store_up",] == 1
    kit.drain()
    done = scrape()
    assert (done["jobkit_queue_depth", queue], done["jobkit_queue_oldest_age_seconds", queue]) == (0, 0)
    assert (done["jobkit_wait_seconds_sum", queue], done["jobkit_run_seconds_sum", "Task"]) == (20 + 24, 4 + 4)
    assert [done["jobkit_run_seconds_bucket", bound, "Task"] for bound in ("2.5", "10.0", "+Inf")] == [0, 2, 2]


@on_memory
def test_blocked_jobs_held_lines_and_expiry(make_kit):
    kit = make_kit()
    clock, scrape = Clock(kit), scraper(kit)

    @kit.task(limits=Concurrency(2, key=lambda job: job.n, name="mail"))
    def send(n: int): ...

    @kit.task(limits=InOrder(name="ledger"), retries=0)
    def post():
        raise RuntimeError

    @kit.task(expires=30, retry_delays=[60])
    def late():
        raise RuntimeError

    kit.jobs.set_limit("mail", 0)
    kit.jobs.enqueue_many([*map(send.job, range(3)), post.job(), post.job(), late.job()])
    kit.jobs.cancel(late.delay())
    kit.drain(raise_errors=False)
    late.delay()
    clock.advance(31)
    metrics = scrape()
    blocked = {key[1:]: value for key, value in metrics.items() if key[0] == "jobkit_blocked_jobs"}
    assert blocked == {("concurrency", "mail"): 3, ("order", "ledger"): 1}
    assert (metrics["jobkit_queue_depth", "default"], metrics["jobkit_held_lines", "ledger"]) == (4, 1)
    assert metrics["jobkit_limit_size", "concurrency", "mail"] == 0
    assert (metrics["jobkit_expired_total", "late"], metrics["jobkit_outcomes_total", "late", "cancelled"]) == (2, 3)


@on_memory
def test_a_scrape_of_too_many_keys_reads_those_with_blocked_jobs_and_says_so(make_kit, monkeypatch):
    kit = make_kit()
    scrape = scraper(kit)

    @kit.task(limits=Rate(1, per=3600, key=lambda job: job.n, name="api"))
    def call(n: int): ...

    kit.jobs.enqueue_many(map(call.job, [*range(40), 7, 8]))
    kit.drain()
    names = [("jobkit_limits_partial",), ("jobkit_limit_in_use", "rate", "api"), ("jobkit_blocked_jobs", "rate", "api")]
    assert itemgetter(*names)(scrape()) == (0, 40, 2)
    monkeypatch.setattr(collector, "_MOST_KEYS", 2)
    assert itemgetter(*names)(scrape()) == (1, 2, 2)


def test_outcomes_count_once_and_only_for_their_own_kit(make_kit):
    kit = make_kit(fail, defaults={"retries": 2})
    scrape, _ = scraper(kit), scraper(kit)
    JobKit(url="memory://", records=[Task]).jobs.enqueue(Task())
    kit.jobs.cancel(kit.jobs.enqueue_many([Task()] * 2)[0])
    kit.drain(scheduled=True, raise_errors=False)
    metrics = scrape()
    outcomes = {key[2]: value for key, value in metrics.items() if key[0] == "jobkit_outcomes_total"}
    assert outcomes == {"succeeded": 0, "retried": 2, "failed": 1, "cancelled": 1}
    assert (metrics["jobkit_enqueued_total", "Task"], metrics["jobkit_run_seconds_count", "Task"]) == (2, 3)


def test_a_kit_with_several_apps_counts_for_each_in_its_own_store(closing):
    kit, registry = closing(jobkit_flask.JobKit(url="memory://", handlers=[handler_for(Task)])), CollectorRegistry()

    def create_app():
        app = Flask(__name__)
        app.testing = True
        kit.init_app(app)
        instrument(kit, registry)
        app.get("/metrics")(lambda: generate_latest(registry))
        return app

    apps = [create_app(), create_app()]
    for jobs, app in enumerate(apps, 1):
        kit.for_app(app).jobs.enqueue_many([Task()] * jobs)
        kit.for_app(app).worker().run(burst=True)
    succeeded = "jobkit_outcomes_total", "Task", "succeeded"
    assert [parsed(app.test_client().get("/metrics").data)[succeeded] for app in apps] == [1, 2]
    assert [scraper(kit.for_app(app))()[succeeded] for app in apps] == [1, 2]
    with pytest.raises(ConfigurationError, match="Give each its own"):
        instrument(JobKit(url="memory://"), registry)


@on_memory
def test_labels_stay_bounded_however_many_queues_there_are(make_kit):
    kit = make_kit()
    scrape = scraper(kit)
    for round_ in "ab":
        for number in range(80):
            kit.jobs.enqueue(Task(), queue=f"{round_}{number}")
        depths = [value for key, value in scrape().items() if key[0] == "jobkit_queue_depth"]
        assert (len(depths), sum(depths)) == (51, 80)
        kit.drain()
    waits = [value for key, value in scrape().items() if key[0] == "jobkit_wait_seconds_count"]
    assert (len(waits), sum(waits)) == (51, 160)


@on_memory
@pytest.mark.parametrize("landed", [False, True])
def test_an_outage_shows_as_a_value_and_neither_loses_nor_doubles_a_count(make_kit, monkeypatch, landed):
    kit = make_kit()
    scrape, store = scraper(kit), kit.runtime.store
    swap, read = store.swap, store.read

    def refuse(*_):
        raise StoreUnavailable("Away.")

    def lose_the_reply(entries):
        patch.setattr(store, "read", refuse)
        refuse(landed and swap(entries))

    with monkeypatch.context() as patch:
        patch.setattr(store, "swap", lose_the_reply)
        kit.jobs.enqueue(Task())
        assert scrape() == {("jobkit_store_up",): 0}
    assert (store.read, scrape()["jobkit_enqueued_total", "Task"]) == (read, 1)


@only_on("sqlite", "postgres")
def test_totals_cover_every_process_also_those_that_have_ended(start_worker, client, spawn, url):
    client.enqueue_many([Quick()] * 300)
    start_worker("--processes", "2", "--max-jobs", "100", app="measured:kit")
    exporter = spawn("-m", "jobkit_core", "metrics", "--port", 0, url=url)
    address = eventually(lambda: re.search(r"http://\S+", exporter.output))[0]

    def scrape():
        with build_opener(ProxyHandler({})).open(f"{address}metrics") as response:
            return parsed(response.read())

    eventually(lambda: client.count(state="succeeded") == 300)
    eventually(lambda: scrape().get(("jobkit_outcomes_total", "Quick", "succeeded")) == 300)
    assert scrape()["jobkit_run_seconds_count", "Quick"] == scrape()["jobkit_wait_seconds_count", "default"] == 300
