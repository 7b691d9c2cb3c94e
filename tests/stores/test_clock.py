"""`ServerClock` follows a server's clock between readings, and through steps and outages."""

from types import SimpleNamespace

import pytest

from jobkit_core import StoreUnavailable
from jobkit_core.model.times import SECOND
from jobkit_core.stores import durable


class Server:
    """Its clock is `offset` ahead of the local one, which moves only when a test moves it."""

    def __init__(self):
        self.local, self.offset, self.reads, self.is_up = SECOND, 1000 * SECOND, 0, True

    @property
    def time(self):
        return self.local + self.offset

    def read(self):
        self.reads += 1
        if not self.is_up:
            raise StoreUnavailable("It is down.")
        return self.time


@pytest.fixture
def server(monkeypatch):
    server = Server()
    monkeypatch.setattr(durable, "time", SimpleNamespace(monotonic_ns=lambda: server.local * 1000))
    return server


def test_it_does_not_ask_the_server_for_each_reading(server):
    ours = durable.ServerClock(server.read)
    ours.now()
    server.local += 10 * SECOND
    assert (ours.now(), server.reads) == (server.time, 1)


@pytest.mark.parametrize("step", [-3600 * SECOND, 45 * SECOND])
@pytest.mark.parametrize("has_read_before", [False, True])
def test_the_first_reading_after_an_outage_follows_a_step(server, has_read_before, step):
    ours = durable.ServerClock(server.read)
    if has_read_before:
        ours.now()
    server.local += 20 * SECOND
    server.is_up = False
    with pytest.raises(StoreUnavailable):
        ours.now()
    server.offset += step
    server.is_up = True
    assert ours.now() == server.time


def test_other_callers_do_not_wait_for_a_reading_that_is_under_way(server):
    meanwhile = []

    def read():
        if server.reads:
            meanwhile.append(ours.now())
        return server.read()

    ours = durable.ServerClock(read)
    ours.now()
    server.local += 20 * SECOND
    ours.now()
    assert (meanwhile, server.reads) == ([server.time], 2)
