"""A producer process. Its arguments are a seed, plain jobs per round, and the names of the optional kinds of job."""

import os
import random
import sys
import time
from collections import deque
from contextlib import suppress
from contextvars import ContextVar

from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from jobkit_core import JobNotFound, StoreUnavailable
from tests.chaos.app import new_kit
from tests.chaos.real_work import Converting, Forking, Isolated
from tests.chaos.safeguards import remove
from tests.chaos.workflows import MESSAGES, WITHOUT, AsyncFlow, Flow, Ordered, send
from tests.chaos.workload import SLOWDOWN, AsyncWork, Effect, Limited, Paced, Work, app_engine, note

ROUND = 0.5 * SLOWDOWN**2  # more than the rest, as most of a round's jobs take round trips of their own
began = ContextVar("began")  # no later than the call that is under way
unsent = deque()  # messages, as a job's id and a number


def accepted(*ids):
    for start in range(0, len(ids), 100):  # a line must fit one atomic write to a pipe
        note("accepted", began.get(), *ids[start : start + 100])


def plain(jobs, pick, count):
    accepted(*jobs.enqueue_many([Work()] * (count - count // 5) + [AsyncWork()] * (count // 5)))


def slow_failing_and_delayed(jobs, pick, count):
    accepted(*jobs.enqueue_many(pick.choice([Work, AsyncWork])(seconds=pick.uniform(0.3, 1.2)) for _ in range(3)))
    accepted(*jobs.enqueue_many([Work(failures=1), AsyncWork(failures=2), Work(failures=99)]))
    accepted(jobs.enqueue(Work(), delay=pick.uniform(0, 3)))


def limited(jobs, pick, count):
    accepted(*jobs.enqueue_many([Limited(seconds=0.1)] * 4 + [Paced()] * pick.choice([0, 0, 0, 0, 0, 25])))


def keyed(jobs, pick, count):
    key = int(time.monotonic() / (2 * ROUND))  # the other producer picks the same
    accepted(job_id := jobs.enqueue(Work(), idempotency_key=key))
    note("keyed", key, job_id)
    accepted(jobs.enqueue(Work(seconds=0.01), unique_key="burst"))


def workflow(jobs, pick, count):
    accepted(parent := jobs.enqueue(Work(failures=pick.choice([0, 1, 99]))))
    with jobs.batch(after=parent) as batch:
        members = [batch.enqueue(Work(seconds=pick.choice([0, 0.05]), failures=pick.randint(0, 1))) for _ in range(8)]
        then = batch.then(Work())
    accepted(batch.id, then, *members)
    note("follows", then, *members)
    for member in members:
        note("follows", member, parent)


def in_a_transaction(jobs, pick, count):
    with Session(app_engine()) as session:
        ids = jobs.enqueue_many([Effect(seconds=pick.uniform(0, 0.5), failures=n) for n in (0, 1)], session=session)
        if pick.random() < 0.2:
            note("withdrawn", *ids)
        else:
            session.commit()
            accepted(*ids)


def with_steps(jobs, pick, count, transacts=False):
    """Its messages come before it waits, while it does, or in the moment between."""
    kind = pick.choice([Flow, AsyncFlow])
    accepted(
        job_id := jobs.enqueue(kind(seconds=pick.choice([0, 0.1]), failures=pick.randint(0, 1), transacts=transacts))
    )
    unsent.extend((job_id, number) for number in range(MESSAGES))
    for _ in range(len(unsent) - pick.randint(0, 3 * MESSAGES)):
        with suppress(JobNotFound):  # a failover lost the job, which is for `lost` to judge
            send_twice(jobs, *unsent[0], in_session=transacts and pick.random() < 0.5)
        unsent.popleft()


def send_twice(jobs, job_id, number, in_session):
    if in_session:
        with Session(app_engine()) as session, session.begin():
            is_sent = send(jobs, job_id, number, session)
    else:
        is_sent = send(jobs, job_id, number)
    if is_sent:
        note("sent", job_id, number)
    send(jobs, job_id, number)


def with_steps_and_transactions(jobs, pick, count):
    with_steps(jobs, pick, count, transacts=True)


def in_order(jobs, pick, count):
    """The first is slow or fails once, so that without `InOrder` the others would pass it."""
    line = f"{os.getpid()}-{int(time.monotonic() / (3 * ROUND))}"
    first = pick.choice([Ordered(seconds=0.1, line=line), Ordered(failures=1, line=line)])
    for records in ([first], [Ordered(line=line)] * 2):
        accepted(*(ids := jobs.enqueue_many(records, priority=pick.randint(0, 1))))
        note("in-line", line, *ids)


def forking(jobs, pick, count):
    if pick.random() < 0.25:
        accepted(jobs.enqueue(Forking(seconds=0.1)))


def for_supervised_workers(jobs, pick, count):
    accepted(jobs.enqueue(Converting(seconds=pick.uniform(0.5, 1.2))))
    if pick.random() < 0.1:
        accepted(jobs.enqueue(Isolated(seconds=0.2, failures=pick.randint(0, 1))))


def main(seed, count, *optional):
    note("born")
    remove(WITHOUT)
    jobs, pick = new_kit().jobs, random.Random(seed)
    kinds = [plain, slow_failing_and_delayed, limited, keyed, workflow, in_order, forking]
    kinds.append(with_steps_and_transactions if "in_a_transaction" in optional else with_steps)
    kinds += [kind for kind in (in_a_transaction, for_supervised_workers) if kind.__name__ in optional]
    while True:
        next_round = time.monotonic() + ROUND
        for kind in kinds:
            began.set(time.monotonic())
            with suppress(StoreUnavailable, SQLAlchemyError):
                kind(jobs, pick, int(count))
        time.sleep(max(0, next_round - time.monotonic()))


if __name__ == "__main__":
    main(*sys.argv[1:])
