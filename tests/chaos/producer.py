"""A producer process. Its arguments are a seed, plain jobs per round, and the names of the optional kinds of job."""

import random
import sys
import time
from contextlib import suppress
from contextvars import ContextVar

from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from jobkit_core import StoreUnavailable
from tests.chaos.app import new_kit
from tests.chaos.real_work import Converting, Forking, Isolated
from tests.chaos.workload import SLOWDOWN, AsyncWork, Effect, Limited, Paced, Work, app_engine, note

ROUND = 0.5 * SLOWDOWN**2  # more than the rest, as most of a round's jobs take round trips of their own
began = ContextVar("began")  # no later than the call that is under way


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


def forking(jobs, pick, count):
    if pick.random() < 0.25:
        accepted(jobs.enqueue(Forking(seconds=0.1)))


def for_supervised_workers(jobs, pick, count):
    accepted(jobs.enqueue(Converting(seconds=pick.uniform(0.5, 1.2))))
    if pick.random() < 0.1:
        accepted(jobs.enqueue(Isolated(seconds=0.2, failures=pick.randint(0, 1))))


def main(seed, count, *optional):
    note("born")
    jobs, pick = new_kit().jobs, random.Random(seed)
    kinds = [plain, slow_failing_and_delayed, limited, keyed, workflow, forking]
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
