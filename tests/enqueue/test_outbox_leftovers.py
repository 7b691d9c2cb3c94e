"""A relay died between its insert and its delete, so a job is both in the store and in the outbox."""

import pytest

from jobkit_core import StoreUnavailable
from tests.support.kits import Task, eventually
from tests.support.stores import only_on

pytestmark = only_on("redis")


@pytest.fixture
def half_relayed(make_kit, engine, monkeypatch):
    """The ids of two jobs that share an entry."""

    def fail(entries):
        raise StoreUnavailable("The relay ends here.")

    kit = make_kit()
    monkeypatch.setattr(kit.runtime.outbox.store, "swap", fail)
    with engine.begin() as connection:
        ids = kit.jobs.enqueue_many([Task("first"), Task("second")], session=connection)
    eventually(lambda: kit.jobs.count() == 2)
    return ids


def test_a_job_that_is_deleted_does_not_come_back(make_kit, half_relayed):
    ran = []
    kit = make_kit(lambda job, ctx: ran.append(job.name))
    assert kit.jobs.delete(half_relayed[1])
    kit.drain()
    assert (ran, kit.jobs.count()) == (["first"], 1)


def test_a_job_that_expires_does_not_come_back(make_kit, half_relayed, monkeypatch):
    with monkeypatch.context() as without_outbox:
        without_outbox.delenv("JOBKIT_OUTBOX_URL")
        assert make_kit().drain() == 2
    ran = []
    kit = make_kit(lambda job, ctx: ran.append(job.name), keep_succeeded=0)
    with kit.worker():
        eventually(lambda: kit.jobs.count() == 0)
    assert (kit.drain(), ran) == (0, [])
