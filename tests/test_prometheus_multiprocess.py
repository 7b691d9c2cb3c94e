"""An app that scrapes through the client library's multiprocess mode gets JobKit's metrics too."""

import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.multiprocess import MultiProcessCollector

from tests.support.apps.jobs import Quick
from tests.support.kits import PATIENCE, eventually
from tests.support.stores import only_on

SCRAPE_WITH_BOTH = """
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from jobkit_core.prometheus import instrument
from tests.support.apps.measured import kit

registry = CollectorRegistry()
instrument(kit, registry)
MultiProcessCollector(registry)
print(generate_latest(registry).decode())
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "metrics").mkdir()
    return str(tmp_path / "metrics")


@only_on("sqlite")
def test_the_totals_of_two_processes_are_in_the_folder_once(start_worker, spawn, client, url, folder):
    variables = {"PROMETHEUS_MULTIPROC_DIR": folder}

    def times_scraped():
        return spawn("-c", SCRAPE_WITH_BOTH, url=url, env=variables).finish().count("\njobkit_store_up 1.0\n")

    ids = client.enqueue_many([Quick()] * 6)
    assert times_scraped() == 1
    start_worker("--processes", 2, app="measured:kit", env=variables)
    client.wait(ids[-1], PATIENCE)
    registry = CollectorRegistry()
    MultiProcessCollector(registry, folder)
    value = registry.get_sample_value
    eventually(lambda: value("jobkit_outcomes_total", {"name": "Quick", "outcome": "succeeded"}) == 6)
    eventually(lambda: value("jobkit_run_seconds_bucket", {"name": "Quick", "le": "+Inf"}) == 6)
    eventually(lambda: value("jobkit_workers") == 2)
    assert times_scraped() == 1
