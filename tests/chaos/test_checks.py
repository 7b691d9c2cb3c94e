"""The checks on made-up ledgers: each passes a good story, and fails one that differs in a single fact."""

from functools import partial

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


def hang(seconds, name="Hanging"):
    first, second = run(steady(19), 19 - seconds, name=name), run(steady(), 20, 21, name=name, attempt=2)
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
        ("hang_not_ended", hang, 19, 23),
        ("hang_not_ended", partial(hang, name="HangingWithGil"), 4, 19),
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


def workflow(state="succeeded", ran=(20,), gave=(20, 20), effects=(20,), children=1, received="01", sent="01"):
    """Its steps returned under claims 20 and 30."""
    ledger = ledger_of(run(steady(), 20, 21, name="Flow"), run(steady(), 30, 31, name="Flow"))
    flow = ledger.workflows["job"]
    flow.ran["first"], flow.gave["first"] = list(ran), list(zip((20, 30), map(str, gave), strict=True))
    flow.gave["effect"], flow.gave["children"] = [(20, "20")], [(20, "[1,1,1]")]
    flow.children.update({0: {"a"}, 1: {"b"}, 2: set("cd"[:children])})
    flow.gave.update({name: [(30, n)] for name, n in zip(("message-0", "message-1", "extra"), received, strict=False)})
    flow.sent = dict.fromkeys(sent, 1)
    stored = {"job": Stored(state, 30, state == "succeeded", [])}
    return set(broken_promises(ledger, stored, [("job", claim) for claim in effects])) - {"stranded"}


@pytest.mark.parametrize(
    ("check", "good", "bad"),
    [
        ("stored_step_ran_again", {"ran": (10, 20)}, {"ran": (20, 30)}),
        ("stored_step_ran_again", {"ran": (30,), "gave": (30, 30)}, {"ran": (30, 40), "gave": (30, 30)}),
        ("replay_differed", {}, {"gave": (20, 30)}),
        ("step_effect_not_exactly_once", {}, {"effects": (20, 20)}),
        ("step_effect_not_exactly_once", {}, {"effects": ()}),
        ("step_effect_not_exactly_once", {}, {"effects": (10,)}),
        ("children_not_exactly_once", {}, {"children": 2}),
        ("children_not_exactly_once", {}, {"children": 0}),
        ("message_lost_or_read_twice", {"received": "10"}, {"received": "011"}),
        ("message_lost_or_read_twice", {}, {"sent": "012"}),
        (
            "slept_past_a_message",
            {"state": "awaiting", "received": "0", "sent": "0"},
            {"state": "awaiting", "received": "0"},
        ),
    ],
)
def test_a_check_of_steps_tells_a_kept_promise_from_a_broken_one(check, good, bad):
    assert (workflow(**good), workflow(**bad)) == (set(), {check})


def test_the_check_of_order_tells_a_job_that_waited_from_one_that_did_not():
    def findings(started_at):
        ledger = ledger_of(run(steady(), 20, 22), lines={"line": ["job", "behind"]})
        ledger.runs["behind"] = [run(steady(), started_at, 30)]
        return list(broken_promises(ledger, {"job": Stored("succeeded", 20, 1, [])}, []))

    assert (findings(23), findings(21), findings(5)) == ([], ["out_of_order"], ["out_of_order"])
