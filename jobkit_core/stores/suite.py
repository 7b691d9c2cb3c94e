"""The contract as tests. Subclass `StoreContract` in a pytest module that has a `store` fixture."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from jobkit_core.model.ids import digest, new_id
from jobkit_core.model.job import AWAITING, ENQUEUED, FAILED, PROCESSING, SCHEDULED, SUCCEEDED, Job
from jobkit_core.model.times import SECOND
from jobkit_core.stores.contract import PAUSED_QUEUE, Claim, Entry, Head, Store
from jobkit_core.stores.query import Order, Query

NOW = 1_800_000_000_123_456
_AWKWARD = 'it\'s "quoted" \\ 100% _ :name {x} \n \U0001f600 é'


def sample_job(**fields: Any) -> Job:
    unset: dict[str, Any] = dict.fromkeys(Job.__slots__)
    usual = {"id": new_id(), "version": 1, "state": ENQUEUED, "run_at": NOW, "attempts": 0, "unsettled": False}
    fixed = {"history": "", "name": "Job", "queue": "default", "priority": 0, "created_at": NOW, "args": "{}"}
    return Job(**{**unset, **usual, **fixed, **fields})


def _claim(limit: int = 100, queue: str = "default", token: str = "token", **options: Any) -> Claim:
    return Claim(queue, limit, "worker", token, NOW + 1, **options)


def _ids(jobs: Sequence[Job]) -> list[str]:
    return [job.id for job in jobs]


def _everything_set(number: int) -> Job:
    texts = ("owner", "result", "error", "history", "notes", "name", "queue", "tenant", "correlation_id")
    return sample_job(
        **dict.fromkeys((*texts, "headers", "args", "payload"), f"{number} {_AWKWARD}"),
        state=FAILED,
        token=f"token{number}",
        started_at=NOW + number,
        finished_at=NOW + 2 * number,
        attempts=number,
        priority=-number,
        unsettled=bool(number % 2),
        parked_on=digest(str(number)),
        batch_id=new_id(),
        parents=f"{new_id()} {new_id()}",
    )


class StoreContract:
    def test_its_clock_is_in_microseconds(self, store: Store) -> None:
        assert abs(store.now() - time.time() * SECOND) < 5 * SECOND
        assert abs(store.known_now() - store.now()) < SECOND

    def test_every_field_comes_back_whole(self, store: Store) -> None:
        alone, together = [_everything_set(1)], [_everything_set(2), sample_job(), _everything_set(3)]
        store.insert(alone)
        store.insert(together)
        stored = store.get([*_ids(alone + together), new_id()])
        assert sorted(stored, key=lambda job: job.id) == alone + together

    def test_a_large_insert_and_a_large_job_come_back_whole(self, store: Store) -> None:
        jobs = [sample_job(args=str(number)) for number in range(6000)] + [sample_job(args="é" * 2**20)]
        store.insert(jobs)
        assert [job for page in store.pages(Query(states=(ENQUEUED,))) for job in page] == jobs

    def test_an_insert_may_be_repeated(self, store: Store) -> None:
        jobs = [sample_job(unique_key=digest("key")), sample_job(parents=new_id())]
        store.insert(jobs)
        claimed = store.claim(_claim())
        assert store.insert(jobs) is None
        assert store.insert(jobs[1:]) is None
        assert store.find(Query(order=Order.OLDEST), 10) == claimed

    def test_a_held_key_stores_nothing_and_names_its_holder(self, store: Store) -> None:
        for field in ("unique_key", "idempotency_key"):
            holder = sample_job(**{field: digest(field)})
            store.insert([holder])
            rivals = [sample_job(**{field: digest(field)}), sample_job()]
            assert store.insert(rivals) == store.insert(rivals[:1]) == holder.id
            assert store.get(_ids(rivals)) == []
            assert store.find(Query(key=digest(field)), 10) == [holder]

    def test_a_key_is_free_once_cleared_or_deleted(self, store: Store) -> None:
        unique, idempotent = sample_job(unique_key=digest("a")), sample_job(idempotency_key=digest("b"))
        store.insert([unique])
        store.insert([idempotent])
        store.update([replace(unique, unique_key=None)])
        store.delete([idempotent])
        assert store.insert([sample_job(unique_key=digest("a"), idempotency_key=digest("b"))]) is None
        assert store.count(Query()) == 2

    def test_one_of_many_racing_inserts_gets_the_key(self, store: Store) -> None:
        jobs = [sample_job(idempotency_key=digest("key")) for _ in range(16)]
        with ThreadPoolExecutor(8) as pool:
            winners = set(pool.map(lambda job: store.insert([job]) or job.id, jobs))
        assert list(winners) == _ids(store.find(Query(), 100))

    def test_a_claim_goes_by_priority_then_time_then_id(self, store: Store) -> None:
        late, first, second = sample_job(run_at=NOW + 5), sample_job(), sample_job()
        low, high = sample_job(priority=-100, run_at=1), sample_job(priority=100, run_at=NOW + 9)
        store.insert([late, first, second, low, high, sample_job(state=SCHEDULED), sample_job(queue="Default")])
        assert _ids(store.claim(_claim(3))) == _ids([high, first, second])
        assert _ids(store.claim(_claim(token="other"))) == _ids([late, low])
        assert store.claim(_claim(token="third")) == []

    def test_a_claim_stamps_its_jobs(self, store: Store) -> None:
        job = sample_job(unique_key=digest("key"))
        store.insert([job])
        expected = replace(job, state=PROCESSING, owner="worker", token="token", started_at=NOW + 1, version=2)
        assert store.claim(_claim()) == store.get([job.id]) == [expected]

    def test_claims_that_share_a_token_return_only_their_own_jobs(self, store: Store) -> None:
        one, other = sample_job(queue="one"), sample_job(queue="other")
        store.insert([one, other])
        assert _ids(store.claim(_claim(queue="one"))) == [one.id]
        assert _ids(store.claim(_claim(queue="other"))) == [other.id]

    def test_a_claim_leaves_low_priorities_and_skipped_names(self, store: Store) -> None:
        wanted = sample_job(priority=5)
        store.insert([sample_job(priority=4), sample_job(priority=9, name=_AWKWARD), wanted])
        assert _ids(store.claim(_claim(min_priority=5, skip_names=[_AWKWARD]))) == [wanted.id]
        assert len(store.claim(_claim(token="other"))) == 2

    def test_racing_claims_never_share_a_job(self, store: Store) -> None:
        jobs = [sample_job() for _ in range(400)]
        store.insert(jobs)

        def claim_all(worker: int) -> list[str]:
            taken: list[str] = []
            while store.heads():
                taken += _ids(store.claim(_claim(7, token=new_id())))
            return taken

        with ThreadPoolExecutor(4) as pool:
            assert sorted(job_id for taken in pool.map(claim_all, range(4)) for job_id in taken) == _ids(jobs)

    def test_heads_name_each_queue_that_is_filled_and_not_paused(self, store: Store) -> None:
        store.insert([sample_job(queue="a"), sample_job(queue="a", priority=3, run_at=NOW + 7), sample_job(queue="b")])
        store.insert([sample_job(queue=_AWKWARD), sample_job(queue="waiting", state=SCHEDULED)])
        store.swap([Entry(PAUSED_QUEUE, "b", "true")])
        assert sorted(store.heads()) == [Head("a", 3, NOW + 7), Head(_AWKWARD, 0, NOW)]

    def test_a_lone_queue_is_claimed_only_while_it_is_alone_and_not_paused(self, store: Store) -> None:
        jobs = [sample_job(queue="a"), sample_job(queue="b")]
        store.insert(jobs)
        assert store.claim_lone_queue(_claim(queue="a")) == store.claim_lone_queue(_claim(queue="b")) == []
        store.delete(jobs[:1])
        store.swap([Entry(PAUSED_QUEUE, "b", "true")])
        assert store.claim_lone_queue(_claim(queue="b")) == []
        store.delete_entries(store.read(PAUSED_QUEUE))
        claimed = store.claim_lone_queue(_claim(queue="b"))
        assert claimed == store.find(Query(states=(PROCESSING,)), 5)
        assert _ids(claimed) == ([] if type(store).claim_lone_queue is Store.claim_lone_queue else [jobs[1].id])

    def test_an_update_writes_each_row_whose_version_matches(self, store: Store) -> None:
        fresh, other, stale, gone = (sample_job() for _ in range(4))
        store.insert([fresh, other, stale])
        assert store.update([replace(stale, attempts=1)]) == set()
        changed = replace(fresh, state=FAILED, run_at=1, started_at=2, finished_at=3, attempts=4, unsettled=True)
        changed.owner = changed.result = changed.error = changed.notes = changed.history = _AWKWARD
        changed.token = changed.parked_on = changed.unique_key = digest("x")
        assert store.update([changed, other, replace(stale, attempts=9), gone]) == {stale.id, gone.id}
        assert store.update([stale]) == {stale.id}
        expected = [replace(changed, version=2), replace(other, version=2), replace(stale, attempts=1, version=2)]
        assert store.find(Query(order=Order.OLDEST), 10) == expected

    def test_a_deleted_job_loses_alone(self, store: Store) -> None:
        kept, gone = sample_job(), sample_job()
        store.insert([kept])
        assert store.update([replace(kept, attempts=1), gone]) == {gone.id}
        assert store.get([kept.id, gone.id]) == [replace(kept, attempts=1, version=2)]

    def test_an_update_moves_a_job_in_and_out_of_its_queue(self, store: Store) -> None:
        job = sample_job()
        store.insert([job])
        store.update([replace(job, state=SCHEDULED)])
        assert store.heads() == [] == store.claim(_claim())
        store.update([replace(job, version=2)])
        assert _ids(store.claim(_claim())) == [job.id]

    def test_one_of_many_racing_updates_wins(self, store: Store) -> None:
        jobs = [sample_job() for _ in range(20)]
        store.insert(jobs)

        def write(number: int) -> list[tuple[str, int]]:
            lost = store.update([replace(job, attempts=number) for job in jobs[:: 1 if number % 2 else -1]])
            return [(job.id, number) for job in jobs if job.id not in lost]

        with ThreadPoolExecutor(6) as pool:
            wins = sorted(win for some in pool.map(write, range(1, 7)) for win in some)
        assert wins == [(job.id, job.attempts) for job in store.find(Query(order=Order.OLDEST), 100)]

    def test_a_delete_takes_each_row_whose_version_matches(self, store: Store) -> None:
        parent = new_id()
        doomed, changed = sample_job(parents=parent), sample_job(parents=parent, state=AWAITING)
        store.insert([doomed, changed])
        store.update([changed])
        assert store.delete([doomed, changed]) == {changed.id}
        assert store.delete([doomed]) == {doomed.id}
        assert _ids(store.find(Query(parent_id=parent), 10)) == [changed.id]
        assert store.heads() == []

    def test_find_and_count_agree_with_the_query(self, store: Store) -> None:
        batch, parent = new_id(), new_id()
        jobs = [
            sample_job(name="A", queue="q", tenant="t", correlation_id="c", args='{"to":"Ada_100%"}'),
            sample_job(name="a", queue="Q", tenant="T ", state=SCHEDULED, run_at=NOW + 2, parked_on=digest("p")),
            sample_job(state=SCHEDULED, run_at=NOW + 1, error='{"type":"OSError","message":"say \\"Boom\\" É"}'),
            sample_job(state=PROCESSING, owner="w1", started_at=NOW, batch_id=batch),
            sample_job(state=PROCESSING, owner="w2", started_at=NOW + 5, parents=f"{new_id()} {parent}"),
            sample_job(state=AWAITING, unsettled=True, parents=parent, tenant="t"),
            sample_job(state=SUCCEEDED, finished_at=NOW, batch_id=batch, args='{"to":"AdaX1000"}'),
            sample_job(state=SUCCEEDED, finished_at=NOW + 5),
        ]
        store.insert(jobs)
        cases = [
            (Query(), range(8)),
            (Query(states=(ENQUEUED, SUCCEEDED)), [0, 6, 7]),
            (Query(name="A"), [0]),
            (Query(queue="Q"), [1]),
            (Query(tenant="t"), [0, 5]),
            (Query(tenant="T"), []),
            (Query(tenant="t", states=(AWAITING,)), [5]),
            (Query(correlation_id="c"), [0]),
            (Query(batch_id=batch), [3, 6]),
            (Query(batch_id=batch, states=(SUCCEEDED, FAILED)), [6]),
            (Query(parent_id=parent), [4, 5]),
            (Query(parent_id=parent, states=(AWAITING,)), [5]),
            (Query(parent_id=parent, after=jobs[4].id), [5]),
            (Query(states=(PROCESSING,), owner="w1"), [3]),
            (Query(states=(PROCESSING,), not_owners=("w1", "w3")), [4]),
            (Query(states=(PROCESSING,), started_before=NOW + 5), [3]),
            (Query(parked_on=digest("p")), [1]),
            (Query(unsettled=True), [5]),
            (Query(states=(SCHEDULED,), retried=True), [2]),
            (Query(states=(SCHEDULED,), due_by=NOW + 1), [2]),
            (Query(states=(SUCCEEDED,), finished_before=NOW + 5), [6]),
            (Query(after=jobs[1].id, before=jobs[4].id), [2, 3]),
            (Query(before=jobs[0].id[:13]), []),
            (Query(text="ada_100%"), [0]),
            (Query(text='"boom" É'), [2]),
            (Query(text="é"), []),
            (Query(error_type="OSError"), [2]),
            (Query(error_type="oserror"), []),
            (Query(error_type="OS"), []),
            (Query(states=(ENQUEUED,), queue="q"), [0]),
        ]
        for query, positions in cases:
            expected = [jobs[position] for position in positions]
            assert [job for job in jobs if query.matches(job)] == expected, query
            assert store.find(replace(query, order=Order.OLDEST), 100) == expected, query
            assert store.find(query, 2) == expected[::-1][:2], query
            assert store.count(query) == len(expected), query
            assert store.count(query, cap=1) == len(expected[:1]), query
        assert store.find(Query(states=(SCHEDULED,), order=Order.DUE), 5) == [jobs[2], jobs[1]]

    def test_the_jobs_that_waited_longest_come_first_whatever_their_priority(self, store: Store) -> None:
        jobs = [sample_job(run_at=NOW + number, priority=priority) for number, priority in enumerate((-5, 9, 0, 9))]
        store.insert([*jobs, sample_job(queue="other", run_at=1)])
        assert store.find(Query(states=(ENQUEUED,), queue="default", order=Order.DUE), 3) == jobs[:3]

    def test_an_insert_stores_what_is_missing_of_its_jobs(self, store: Store) -> None:
        jobs = [sample_job() for _ in range(4)]
        store.insert(jobs[1:3])
        store.insert(jobs[1::-1])
        store.insert(jobs)
        assert store.find(Query(order=Order.OLDEST), 10) == jobs

    def test_a_claim_stamps_a_job_that_has_run_before(self, store: Store) -> None:
        job = replace(_everything_set(1), state=ENQUEUED, queue="default", run_at=253_402_300_799_999_999)
        store.insert([job])
        expected = replace(job, state=PROCESSING, owner=_AWKWARD, token="token", started_at=NOW + 1, version=2)
        assert store.claim(_claim()._replace(owner=_AWKWARD)) == store.get([job.id]) == [expected]

    def test_many_large_results_are_written_at_once(self, store: Store) -> None:
        jobs = [sample_job() for _ in range(12)]
        store.insert(jobs)
        assert store.update([replace(job, result=job.id + '"' * 2**19) for job in jobs]) == set()
        assert {job.result for job in store.get(_ids(jobs))} == {job.id + '"' * 2**19 for job in jobs}

    def test_entries_are_swapped_by_version(self, store: Store) -> None:
        assert store.swap([Entry("kind", "a", "1", 5), Entry("kind", _AWKWARD, _AWKWARD)]) == set()
        assert store.swap([Entry("other", "a", "9")]) == set()
        assert store.swap([Entry("kind", "a", "again"), Entry("kind", "A", "2")]) == {"a"}
        (first,) = store.read("kind", ["a", "missing"])
        assert (first.value, first.due_at) == ("1", 5)
        assert store.swap([replace(first, value="3", due_at=None)]) == set()
        assert store.swap([replace(first, value="stale")]) == store.swap([replace(first, value=None)]) == {"a"}
        assert store.read("kind", ["a"]) == [replace(first, value="3", due_at=None, version=first.version + 1)]
        assert store.swap([replace(entry, value=None) for entry in store.read("kind", ["a", "A"])]) == set()
        assert [(entry.key, entry.value) for entry in store.read("kind")] == [(_AWKWARD, _AWKWARD)]
        assert store.swap([]) == set()

    def test_a_swap_of_many_entries_tells_which_lost(self, store: Store) -> None:
        store.swap([Entry("kind", key, "1") for key in "abcd"])
        a, b, c, d = sorted(store.read("kind"), key=lambda entry: entry.key)
        store.swap([replace(b, value="2"), replace(d, value=None)])
        writes = [replace(a, value="3"), replace(b, value="3"), replace(c, value=None), replace(d, value="3")]
        assert store.swap([*writes, Entry("kind", "e", "3")]) == {"b", "d"}
        assert {entry.key: entry.value for entry in store.read("kind")} == {"a": "3", "b": "2", "e": "3"}

    def test_an_entry_that_was_made_again_refuses_a_writer_from_before(self, store: Store) -> None:
        store.swap([Entry("kind", "a", "1")])
        (before,) = store.read("kind")
        store.swap([replace(before, value=None)])
        store.swap([Entry("kind", "a", "2")])
        assert store.swap([replace(before, value="stale")]) == {"a"}

    def test_due_entries_come_in_order(self, store: Store) -> None:
        times = {"never": None, "late": NOW + 1, "b": NOW, "a": NOW, "early": NOW - 1}
        store.swap([Entry("kind", key, "1", due_at) for key, due_at in times.items()])
        assert [entry.key for entry in store.read_due("kind", NOW, 10)] == ["early", "a", "b"]
        assert [entry.key for entry in store.read_due("kind", NOW + 1, 2)] == ["early", "a"]

    def test_racing_swaps_lose_no_write(self, store: Store) -> None:
        def add_one(_: int) -> None:
            while True:
                entry = next(iter(store.read("kind")), Entry("kind", "counter", "0"))
                if not store.swap([replace(entry, value=str(int(entry.value or 0) + 1))]):
                    return

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(add_one, range(40)))
        assert [entry.value for entry in store.read("kind")] == ["40"]

    def test_it_can_be_used_again_after_a_close(self, store: Store) -> None:
        store.insert([sample_job()])
        store.close()
        assert store.count(Query()) == 1
