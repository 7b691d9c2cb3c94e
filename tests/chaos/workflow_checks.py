"""The checks of steps and of order. They are called as those in `checks.py` are."""

from collections import defaultdict
from itertools import pairwise

from tests.chaos.workflows import CHILDREN, FLOWS, MESSAGES
from tests.chaos.workload import LEASE


def met_a_failover(ledger, job_id):
    """Any write in one may be lost, so a job that was alive then shows nothing."""
    times = [*ledger.accepted.get(job_id, ()), *(run.started_at for run in ledger.runs.get(job_id, ()))]
    return any(min(times) - LEASE < until and max(times) + LEASE > since for since, until in ledger.failovers if times)


def _flows(ledger):
    for job_id, runs in ledger.runs.items():
        if runs[0].name in FLOWS and not met_a_failover(ledger, job_id):
            yield job_id, ledger.workflows[job_id]


def stored_step_ran_again(ledger, stored, effects):
    """A step is stored by the time that it gives its result, which is the claim that it ran under.

    An attempt that was cut off may read the journal late, and replay the result of a later claim.
    """
    for job_id, flow in _flows(ledger):
        for name, given in flow.gave.items():
            if any(ran > claim >= int(result) for ran in flow.ran[name] for claim, result in given):
                yield f"{name} of {job_id} ran under claims {flow.ran[name]}, and gave {given}"


def replay_differed(ledger, stored, effects):
    for job_id, flow in _flows(ledger):
        for name, given in flow.gave.items():
            if len({value for _, value in given}) > 1:
                yield f"{name} of {job_id} gave {given}"


def step_effect_not_exactly_once(ledger, stored, effects):
    claims = defaultdict(list)
    for job_id, claim in effects:
        claims[job_id].append(str(claim))
    for job_id, flow in _flows(ledger):
        if len(claims[job_id]) > 1 or any(claims[job_id] != [value] for _, value in flow.gave["effect"]):
            yield f"{job_id}: the step gave {flow.gave['effect']}, with effects of claims {claims[job_id]}"


def children_not_exactly_once(ledger, stored, effects):
    for job_id, flow in _flows(ledger):
        have_succeeded = any(value != "ChildFailed" for _, value in flow.gave["children"])
        counts = [len(flow.children[index]) for index in range(CHILDREN)]
        if max(counts) > 1 or (have_succeeded and not min(counts)):
            yield f"{job_id} has {counts} jobs for its children"


def _received(flow):
    names = [*(f"message-{index}" for index in range(MESSAGES)), "extra"]
    return [flow.gave[name][0][1] for name in names if flow.gave[name] and flow.gave[name][0][1] != "ReceiveTimeout"]


def message_lost_or_read_twice(ledger, stored, effects):
    for job_id, flow in _flows(ledger):
        received, has_succeeded = _received(flow), job_id in stored and stored[job_id].state == "succeeded"
        if len(set(received)) < len(received) or (has_succeeded and flow.sent.keys() - set(received)):
            yield f"{job_id} was sent {sorted(flow.sent)}, and received {received}"


def slept_past_a_message(ledger, stored, effects):
    for job_id, flow in _flows(ledger):
        waits_for_one = flow.gave["children"] and job_id in stored and stored[job_id].state == "awaiting"
        if waits_for_one and (unread := flow.sent.keys() - set(_received(flow))):
            yield f"{job_id} still waits, though it was sent {sorted(unread)}"


def out_of_order(ledger, stored, effects):
    """No attempt may start until the job ahead of it has ended the attempt that succeeded."""
    for line in ledger.lines.values():
        for ahead, behind in () if any(met_a_failover(ledger, each) for each in line) else pairwise(line):
            if (job := stored.get(ahead)) and job.state == "succeeded":
                ends = [run.ended_at for run in ledger.runs.get(ahead, ()) if run.claim == job.result]
                if any(run.started_at < end for run in ledger.runs.get(behind, ()) for end in ends):
                    yield f"{behind} started before {ahead} had ended"


WORKFLOW_CHECKS = [
    stored_step_ran_again,
    replay_differed,
    step_effect_not_exactly_once,
    children_not_exactly_once,
    message_lost_or_read_twice,
    slept_past_a_message,
    out_of_order,
]
