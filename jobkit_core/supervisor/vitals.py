"""A worker process's pulse and deadlines, in memory that its supervisor can read while it is stalled."""

import multiprocessing
import struct
import time

_PULSE = struct.Struct("d")
_DEADLINE = struct.Struct("d32s")  # and the job's id
_SLOTS = 10_000  # the highest concurrency

PULSE_INTERVAL = 0.1


class Vitals:
    """Instants are on the monotonic clock, which all the processes of a machine share."""

    def __init__(self) -> None:
        self._memory = multiprocessing.get_context("spawn").RawArray("B", _PULSE.size + _SLOTS * _DEADLINE.size)
        self._offsets: dict[object, int] = {}
        self._free: list[int] = []

    def beat(self) -> None:
        _PULSE.pack_into(self._memory, 0, time.monotonic())

    def post(self, holder: object, job_id: str, deadline: float) -> None:
        offset = self._free.pop() if self._free else _PULSE.size + len(self._offsets) * _DEADLINE.size
        self._offsets[holder] = offset
        _DEADLINE.pack_into(self._memory, offset, deadline, job_id.encode())

    def withdraw(self, holder: object) -> None:
        if offset := self._offsets.pop(holder, None):
            _DEADLINE.pack_into(self._memory, offset, 0, b"")
            self._free.append(offset)

    @property
    def last_beat(self) -> float:
        return float(_PULSE.unpack_from(self._memory)[0])

    def deadlines(self) -> dict[str, float]:
        slots = _DEADLINE.iter_unpack(bytes(self._memory)[_PULSE.size :])
        return {job_id.decode(): deadline for deadline, job_id in slots if deadline}
