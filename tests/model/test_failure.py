import re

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
