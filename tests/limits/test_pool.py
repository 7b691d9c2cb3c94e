from types import SimpleNamespace

from jobkit_core.concurrency.threads import run_now
from jobkit_core.limits.permits import Permit
from jobkit_core.limits.pool import PermitPool


def need(token="claim"):
    return Permit("limit", 1, 0, SimpleNamespace(name="Task", owner="worker", token=token), used=True)


def after_a_quick_job():
    places, quick = PermitPool(lambda: 1), need()
    places.renew_and_take([quick], 1)
    places.release(quick)
    return places


def test_a_place_passes_only_to_jobs_that_were_claimed_when_it_was_lent():
    places = after_a_quick_job()
    assert (places.take(need("later claim")), places.take(need()), places.take(need())) == (False, True, False)


def test_only_the_first_job_behind_a_slow_one_keeps_its_slot():
    places, slow = after_a_quick_job(), need()
    places.take(slow)
    assert places.room_in_line(need()) > 0
    assert (run_now(places.wait(need(), False)), places.room_in_line(need())) == (False, 0)
    places.release(slow)
    assert places.room_in_line(need()) > 0
