"""No stored result or argument makes its job, or a list that holds it, unreadable."""

from dataclasses import dataclass

import pytest
from pydantic import BaseModel, computed_field

from jobkit_core import JobKit
from tests.serialization.test_records import nested
from tests.support.kits import Task


class Deep(BaseModel):
    @computed_field
    @property
    def levels(self) -> list:
        return nested(220)


@pytest.mark.parametrize(
    ("result", "read"),
    [({"count": 3, "big": -(10**5000)}, {"count": 3, "big": "-1" + "0" * 5000}), (Deep(), {"levels": nested(220)})],
    ids=["digits", "depth"],
)
def test_a_result_that_is_hard_to_read_breaks_no_list(make_kit, result, read):
    kit = make_kit(lambda job, ctx: result)
    job_id = kit.jobs.enqueue(Task())
    kit.drain()
    assert kit.jobs.get(job_id).result == read
    assert [job.id for job in kit.jobs.find()] == [job_id]
    assert kit.jobs.delete(job_id)


def test_arguments_that_only_a_serializer_can_read_break_no_list(closing):
    @dataclass
    class Factor:
        number: int

    class Hexadecimal:
        def dumps(self, record):
            return hex(record.number)

        def loads(self, cls, text):
            return cls(int(text, 16))

    jobs = closing(JobKit(url="memory://", records=[Factor], serializer=Hexadecimal())).jobs
    jobs.enqueue(Factor(10**5000))
    assert [job.args for job in jobs.find()] == [{"number": "1" + "0" * 5000}]
