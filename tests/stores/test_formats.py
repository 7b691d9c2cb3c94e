"""There is one format so far, so these tests make up a second, which renames every job."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobkit_core import ConfigurationError, StoreUnavailable
from jobkit_core.stores import formats
from tests.support.kits import PATIENCE, Task
from tests.support.second_format import rename_jobs
from tests.support.stores import DURABLE_STORES, on_durable_stores, only_on

with_mongo = only_on(*dict.fromkeys([*DURABLE_STORES, "mongo"]))


@pytest.fixture
def make_kit(make_kit):
    return lambda **options: make_kit(**{"store_timeout": 100, **options})


@pytest.fixture
def upgrade(make_kit, monkeypatch):
    """Leaves two jobs in format 1. Calling it makes this a release of format 2, and `None` goes back."""
    make_kit().jobs.enqueue_many([Task("a"), Task("b")])

    def upgrade(step=rename_jobs):
        monkeypatch.setattr(formats, "FORMAT", 2 if step else 1)
        monkeypatch.setattr(formats, "STEPS", {2: step})

    return upgrade


def names(kit):
    return sorted(job.name for job in kit.jobs.find())


@on_durable_stores
def test_racing_starts_migrate_once_and_the_old_release_is_then_refused(make_kit, upgrade):
    steps = []
    upgrade(lambda layout: steps.append(rename_jobs(layout)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(names, [make_kit() for _ in range(4)])) == [["Renamed"] * 2] * 4
    assert len(steps) == 1
    upgrade(None)
    with pytest.raises(ConfigurationError, match=r"format 2.*Nothing was changed.*Upgrade"):
        make_kit(on_old_format="drop").jobs.enqueue(Task())
    upgrade()
    assert names(make_kit()) == ["Renamed"] * 2


@with_mongo
def test_a_migration_that_is_killed_halfway_resumes_and_keeps_the_first_backup(make_kit, upgrade, spawn, url):
    program = """
import os, signal
from jobkit_core.stores import formats
from tests.support.apps.plain import kit
from tests.support.second_format import rename_jobs

formats.FORMAT, formats.LOCK_LEASE = 2, 0.5
formats.STEPS[2] = lambda layout: rename_jobs(layout, most=1) or os.kill(os.getpid(), signal.SIGKILL)
kit.jobs.count()
"""
    spawn("-c", program, url=url, backup=True, store_timeout=100).finish(-9)
    upgrade()
    assert names(make_kit(backup=True)) == ["Renamed"] * 2
    upgrade(None)
    restored = make_kit(namespace="jobkit_format1", create_schema=False)
    assert restored.jobs.enqueue(Task(), unique_key="k") == restored.jobs.enqueue(Task(), unique_key="k")
    assert (names(restored), restored.drain()) == (["Task"] * 3, 3)


@on_durable_stores
@pytest.mark.parametrize("setting", [{"on_old_format": "Error"}, {"create_schema": False}])
def test_a_start_may_leave_it_to_the_migrate_command(make_kit, upgrade, setting):
    upgrade()
    kit = make_kit(**setting)
    with pytest.raises(ConfigurationError, match=r"format 1.*jobkit migrate"):
        kit.jobs.count()
    assert kit.runtime.store.migrate() == "Migrated the schema from format 1 to format 2."
    assert names(kit) == ["Renamed"] * 2


@with_mongo
def test_drop_starts_afresh_and_spares_the_backup_and_other_namespaces(make_kit, upgrade):
    make_kit(namespace="jobkit_2").jobs.enqueue(Task())
    upgrade()
    kit = make_kit(on_old_format="drop", backup="yes")
    kit.jobs.enqueue(Task())
    assert (kit.jobs.count(), kit.drain()) == (1, 1)
    upgrade(None)
    assert [make_kit(namespace=each).jobs.count() for each in ("jobkit_format1", "jobkit_2")] == [2, 1]


@on_durable_stores
def test_a_backup_that_fails_stops_the_migration_before_any_change(make_kit, upgrade):
    def backup(old_format):
        raise OSError(f"No room for format {old_format}")

    upgrade()
    with pytest.raises(ConfigurationError, match=r"backup failed.*No room for format 1"):
        make_kit(backup=backup).jobs.count()
    upgrade(None)
    assert names(make_kit()) == ["Task"] * 2


@on_durable_stores
def test_a_long_migration_keeps_its_lock_and_outlasts_store_timeout(make_kit, upgrade, monkeypatch):
    began, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(formats, "LOCK_LEASE", 1)
    upgrade(lambda layout: began.set() or (may_end.wait(PATIENCE) and rename_jobs(layout)))
    with ThreadPoolExecutor(1) as pool:
        migrating = pool.submit(names, make_kit(store_timeout=2))
        assert began.wait(PATIENCE)
        with pytest.raises(StoreUnavailable):
            make_kit(store_timeout=2.2).jobs.count()
        may_end.set()
        assert migrating.result() == ["Renamed"] * 2


@only_on("postgres", "mysql")
def test_the_longest_namespace_can_be_backed_up(make_kit, upgrade):
    make_kit(namespace="n" * 40).jobs.enqueue(Task())
    upgrade()
    done = make_kit(namespace="n" * 40, backup=True).runtime.store.migrate()
    upgrade(None)
    assert names(make_kit(namespace=done.split()[-1].rstrip("."))) == ["Task"]
