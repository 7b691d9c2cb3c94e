import pytest

from tests.chaos.drills import DRILLS
from tests.chaos.faults import CLOCK_STEPS
from tests.chaos.run import fault_run
from tests.chaos.servers import empty_store

pytestmark = pytest.mark.timeout(400)


@pytest.mark.parametrize(
    ("store", "leave_out", "faults"), [("sqlite", (), 7), ("postgres", (), 14), ("redis", CLOCK_STEPS, 12)]
)
def test_every_promise_holds_through_each_kind_of_fault(store, leave_out, faults, tmp_path):
    with empty_store(store) as (url, server):
        options = {"seed": 1, "jobs": 1000, "faults": faults, "pause": 0.8}
        verdict = fault_run(url, server, tmp_path, leave_out=(*DRILLS, *leave_out), **options)
    assert verdict.broken == {}
    assert len(verdict.faults) >= faults - 1  # kill -9 comes twice
    assert verdict.workflows


def test_every_promise_holds_through_the_drills_under_one_open_transaction(tmp_path):
    # On a busy machine a supervisor may take longer than this run's lease to renew it, so the stalls are left out.
    only = [name for name in DRILLS if not name.startswith("stall")]
    with empty_store("postgres") as (url, server):
        verdict = fault_run(
            url, server, tmp_path, seed=1, jobs=100, faults=len(only), producers=1, only=only, open_transaction=True
        )
    assert verdict.broken == {}
    assert list(verdict.faults) == only


def test_every_promise_holds_through_a_sentinel_failover(tmp_path):
    with empty_store("sentinel") as (url, server):
        verdict = fault_run(
            url, server, tmp_path, seed=1, jobs=200, faults=1, pause=5, only=["fail_over"], supervised=0
        )
    assert verdict.broken == {}


@pytest.mark.parametrize(
    ("safeguard", "fault", "finding"),
    [
        ("fencing", "sigstop", "fenced_write_landed"),
        ("rescue", "kill_9", "stranded"),
        ("settling", "sigterm", "stranded"),
    ],
)
def test_the_checks_catch_a_missing_safeguard(safeguard, fault, finding, tmp_path):
    def is_caught(seed):
        options = {"seed": seed, "jobs": 100, "faults": 2, "pause": 4 if fault == "sigstop" else 1, "patience": 5}
        with empty_store("postgres") as (url, server):
            verdict = fault_run(url, server, tmp_path, only=[fault], supervised=0, without=safeguard, **options)
        return finding in verdict.broken

    # A fault may hit a worker that holds nothing, so there are more tries.
    assert any(map(is_caught, range(12)))


@pytest.mark.parametrize(
    ("without", "findings"),
    [
        ("order,replay", {"out_of_order", "stored_step_ran_again"}),
        (
            "joint_commit,child_ids,read_marks",
            {
                "step_effect_not_exactly_once",
                "replay_differed",
                "children_not_exactly_once",
                "message_lost_or_read_twice",
            },
        ),
    ],
    ids=["order and replay", "exactly once"],
)
def test_the_checks_catch_broken_order_and_broken_steps(without, findings, tmp_path):
    options = {"seed": 1, "jobs": 100, "faults": 1, "patience": 2, "producers": 1, "supervised": 0}
    with empty_store("sqlite") as (url, server):
        verdict = fault_run(url, server, tmp_path, only=["sigterm"], without=without, **options)
    assert findings <= verdict.broken.keys()
