"""The checks on made-up ledgers: each passes a good story, and fails one that differs in a single fact."""

import pytest

from tests.chaos.checks import Stored, broken_promises
from tests.chaos.ledger import Descendant, Ledger, Life, Run


def steady(until=100, **facts):
    return Life(ended_at=until, beats=[(at / 2, at / 2) for at in range(int(2 * until))], **facts)


def ledger_of(*runs, **facts):
    ledger = Ledger()
    ledger.runs["job"], ledger.lives = list(runs), [run.life for run in runs]
    vars(ledger).update(facts)
    return ledger


def run(life, start, end=float("inf"), *, name="Work", attempt=1):
    return Run(life, int(start), name, attempt, 0, start, end, returned=end < float("inf"))


def stop(ended_at):
    return ledger_of(run(steady(15, calm_since=1, stopped_at=10), 5, ended_at), run(steady(), 20, 21)), []


def kill(ended_at):
    return ledger_of(run(steady(10, calm_since=1, killed_at=10), 5, ended_at), run(steady(), 20, 21)), []


def rescue(lease_kept_until):
    worker = steady(lease_kept_until)
    worker.ended_at = 100
    return ledger_of(run(worker, 5, 6), run(steady(), 20, 21)), []


def error(name):
    return ledger_of(run(steady(), 20, 21)), [name]


def descendant(until):
    child = Descendant(Life(ended_at=until), worker := steady(10), "job")
    return ledger_of(run(worker, 5), run(steady(), 20, 21), descendants=[child]), []


def stall(starts):
    return ledger_of(*(run(steady(), at, at + 4, name="Stalling") for at in starts)), []


def hang(killed_at):
    first, second = run(steady(killed_at), 1, name="Hanging"), run(steady(), 20, 21, name="Hanging", attempt=2)
    return ledger_of(first, second), ["JobTimeout"]


def neighbour(start):
    ledger = ledger_of(run(life := steady(), 20, 22, name="Isolated"))
    ledger.runs["other"] = [run(life, start, start + 0.5)]
    return ledger, []


def memory(megabytes):
    return ledger_of(run(steady(peak_memory=megabytes << 20), 20, 21)), []


def vanished(accepted_at):
    accepted = {"other": (accepted_at, accepted_at)}
    return ledger_of(run(steady(), 20, 21), accepted=accepted, failovers=[(5, 7)]), []


@pytest.mark.parametrize(
    ("check", "story", "good", "bad"),
    [
        ("repeated_after_a_clean_stop", stop, 14, 9),
        ("repeated_long_after_it_ended", kill, 9.9, 6),
        ("taken_from_a_live_worker", rescue, 5, 100),
        ("retry_used_without_cause", error, "MeantToFail", "CalledProcessError"),
        ("descendant_survived", descendant, 10.1, 30),
        ("stalled_call_repeated", stall, [20], [10, 20]),
        ("hang_not_ended", hang, 4, 19),
        ("not_isolated", neighbour, 23, 21),
        ("too_much_memory", memory, 100, 300),
        ("lost", vanished, 6, 8),
    ],
)
def test_a_check_tells_a_kept_promise_from_a_broken_one(check, story, good, bad):
    def findings(fact):
        ledger, errors = story(fact)
        return list(broken_promises(ledger, {"job": Stored("succeeded", 20, 1, errors)}, []))

    assert findings(good) == []
    assert findings(bad) == [check]
