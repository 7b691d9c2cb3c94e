import pytest

from jobkit_core import InvalidJob, JobNotFound
from tests.support.kits import PATIENCE, Task, eventually, fail, states
from tests.support.stores import on_memory


def fail_if_bad(job, ctx):
    return fail(job, ctx) if job.name == "bad" and ctx.attempt == 1 else job.name


@pytest.fixture
def kit(make_kit):
    return make_kit(fail_if_bad, defaults={"retries": 0})


@pytest.mark.parametrize("parent_ends_first", [False, True])
@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("good", ["succeeded", "cancelled", "succeeded"]),
        ("bad", ["failed", "succeeded", "succeeded"]),
        ("cancel", ["cancelled", "cancelled", "succeeded"]),
    ],
)
def test_no_child_is_stranded_however_its_parent_ends(kit, parent_ends_first, ending, expected):
    parent = kit.jobs.enqueue(Task(ending))

    def end_parent():
        if ending == "cancel":
            kit.jobs.cancel(parent)
        kit.drain(raise_errors=False)

    if parent_ends_first:
        end_parent()
    children = [kit.jobs.enqueue(Task(), after=parent, on=on) for on in ("succeeded", " Failed", "finished")]
    end_parent()
    assert states(kit.jobs, *children) == expected


def test_a_child_waits_for_all_its_parents_and_reads_their_results(make_kit):
    kit = make_kit(lambda job, ctx: job.name + "".join(ctx.jobs.get(each).result for each in ctx.parent_ids))
    parents = [kit.jobs.enqueue(Task("b"), delay=60), kit.jobs.enqueue(Task("a"))]
    child = kit.jobs.enqueue(Task("c"), after=parents)
    assert (kit.drain(), kit.jobs.get(child).state, kit.jobs.get(child).parent_ids) == (1, "awaiting", parents)
    assert (kit.drain(scheduled=True), kit.jobs.get(child).result) == (2, "cba")
    assert [each.id for each in kit.jobs.find(parent=parents[0])] == [child]


def test_retrying_a_failed_parent_rearms_its_descendants_even_after_retention_has_run(make_kit):
    kit = make_kit(fail_if_bad, defaults={"retries": 0}, keep_succeeded=0)
    good, bad = kit.jobs.enqueue(Task()), kit.jobs.enqueue(Task("bad"))
    child = kit.jobs.enqueue(Task(), after=[good, bad])
    grandchild = kit.jobs.enqueue(Task(), after=child)
    with kit.worker():
        assert kit.jobs.wait(grandchild, PATIENCE).state == "failed"
        kit.jobs.enqueue(Task("expires"))
        eventually(lambda: kit.jobs.count(text="expires") == 0)
    assert (kit.jobs.get(child).error.type, bad in kit.jobs.get(child).error.message) == ("ParentFailed", True)
    assert (kit.jobs.retry(child), kit.jobs.retry(bad)) == (False, True)
    assert states(kit.jobs, child, grandchild) == ["awaiting", "awaiting"]
    assert (kit.drain(), kit.jobs.get(grandchild).state, kit.jobs.get(grandchild).error) == (3, "succeeded", None)


def test_a_cancelled_child_that_is_retried_still_waits(kit):
    child = kit.jobs.enqueue(Task(), after=kit.jobs.enqueue(Task(), delay=60))
    assert (kit.jobs.cancel(child), kit.jobs.retry(child), kit.drain()) == (True, True, 0)
    assert kit.drain(scheduled=True) == 2


@on_memory
def test_a_childs_own_delay_still_holds(kit):
    child = kit.jobs.enqueue(Task(), after=kit.jobs.enqueue(Task()), delay=60)
    assert (kit.drain(), kit.jobs.get(child).state) == (1, "scheduled")


def test_deleting_a_parent_cancels_only_the_children_that_still_needed_it(kit):
    done, waiting, other = (kit.jobs.enqueue(Task(), delay=delay) for delay in (0, 60, 60))
    satisfied, orphan = kit.jobs.enqueue(Task(), after=[done, other]), kit.jobs.enqueue(Task(), after=waiting)
    kit.drain()
    assert (kit.jobs.delete(done), kit.jobs.delete(waiting)) == (True, True)
    kit.drain(scheduled=True)
    assert states(kit.jobs, satisfied, orphan) == ["succeeded", "cancelled"]


@pytest.mark.parametrize("parent", ["0" * 32, "nonsense"])
def test_an_unknown_parent_is_refused(kit, parent):
    with pytest.raises(JobNotFound, match=parent) as caught:
        kit.jobs.enqueue(Task(), after=[kit.jobs.enqueue(Task()), parent])
    assert (isinstance(caught.value, InvalidJob), kit.jobs.count()) == (True, 1)


def test_a_long_chain_runs_in_order_and_fails_as_a_whole(make_kit):
    ran = []
    kit = make_kit(lambda job, ctx: ran.append(ctx.id) or fail_if_bad(job, ctx), defaults={"retries": 0})
    chain = [kit.jobs.enqueue(Task("bad"))]
    for _ in range(60):
        chain.append(kit.jobs.enqueue(Task(), after=chain[-1]))
    with kit.worker():
        assert kit.jobs.wait(chain[-1], PATIENCE).state == "failed"
        kit.jobs.retry(chain[0])
        eventually(lambda: kit.jobs.count(state="succeeded") == len(chain))
    assert ran == [chain[0], *chain]


def test_maintenance_settles_what_a_crash_left(kit, monkeypatch):
    child = kit.jobs.enqueue(Task(), after=kit.jobs.enqueue(Task()))
    monkeypatch.setattr(kit.runtime.workflows, "settle", lambda jobs: None)
    with kit.worker():
        assert kit.jobs.wait(child, PATIENCE).state == "succeeded"
