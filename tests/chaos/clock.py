"""A clock of a server's own, by libfaketime. The machine's clock is never touched."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest


class Clock:
    def __init__(self, file):
        self._file = file
        self._offset = self._furthest = 0
        self._set(0)

    def step_back(self, seconds):
        self._set(self._offset - seconds)

    def step_past_furthest(self, seconds):
        """Whatever was due by any earlier reading is then due again."""
        self._set(self._furthest + seconds)

    def _set(self, offset):
        self._offset, self._furthest = offset, max(self._furthest, offset)
        draft = self._file.with_suffix(".new")
        draft.write_text(f"{offset:+}\n")
        draft.chmod(0o644)
        draft.replace(self._file)


@contextmanager
def own_clock(server):
    """Starts the server again on that clock, as does each later start. It follows a step within two seconds."""
    if not (library := next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)):
        pytest.skip("libfaketime is not installed: apt-get install libfaketime")
    with tempfile.TemporaryDirectory(prefix="jobkit-clock-") as folder:
        Path(folder).chmod(0o755)  # the server may run as another user
        clock = Clock(file := Path(folder, "offset"))
        variables = {
            # Redis's jemalloc reads the clock while it starts, and libfaketime allocates while it starts, which
            # deadlocks. The first library puts glibc's allocator in its place.
            "LD_PRELOAD": f"libc_malloc_debug.so.0 {library}",
            "FAKETIME_TIMESTAMP_FILE": str(file),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",
        }
        server.stop("fast")
        with mock.patch.object(server, "start", mock.patch.dict(os.environ, variables)(server.start)):
            server.start()
            yield clock
