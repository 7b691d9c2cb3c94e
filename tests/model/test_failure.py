import re
import traceback

import pytest

from tests.support.kits import Task
from tests.support.stores import on_memory


def stop(job, ctx):
    raise KeyError("here")


async def stop_on_the_loop(job, ctx):
    raise KeyError("here")


@on_memory
@pytest.mark.parametrize("run", [stop, stop_on_the_loop])
@pytest.mark.parametrize("through_worker", [False, True])
def test_a_stored_traceback_begins_at_the_handler(make_kit, run, through_worker):
    kit = make_kit(run, defaults={"retries": 0})
    job_id = kit.jobs.enqueue(Task())
    kit.worker().run(burst=True) if through_worker else kit.drain(raise_errors=False)
    assert re.findall(r", in (\w+)", kit.jobs.get(job_id).error.traceback) == ["handle", run.__name__]


@on_memory
def test_an_error_that_python_cannot_format_is_stored_all_the_same(make_kit):
    class ApiError(Exception):
        def __getattr__(self, name):
            raise KeyError(name)

    def call(job, ctx):
        raise ApiError("refused")

    kit = make_kit(call, defaults={"retries": 0})
    job_id = kit.jobs.enqueue(Task())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("logging.Logger.callHandlers", lambda *_: None)  # pytest's own would format it too
        kit.drain(raise_errors=False)
    assert "ApiError: refused\n" in kit.jobs.get(job_id).error.traceback


@on_memory
def test_jobs_that_fail_on_one_line_each_store_what_python_would_print(make_kit):
    printed = {}

    def divide(first, second):
        return 1 / first + 1 / second

    def call(job, ctx):
        try:
            divide(*map(int, job.name))
        except ZeroDivisionError as error:
            printed[ctx.id] = "".join(traceback.format_exception(error))
            raise ExceptionGroup(job.name, [KeyError(job.name)]) from error

    kit = make_kit(call, defaults={"retries": 0})
    ids = kit.jobs.enqueue_many([Task("01"), Task("10"), Task("02")])
    kit.drain(raise_errors=False)
    stored = [kit.jobs.get(each).error.traceback for each in ids]
    assert [text.startswith(printed[each]) for text, each in zip(stored, ids, strict=True)] == [True] * 3
    assert printed[ids[0]] == printed[ids[2]] != printed[ids[1]]
    assert "| KeyError: '02'" in stored[2]
