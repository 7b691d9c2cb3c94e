"""What a job's stored log lines and errors hold, and what they must not."""

import logging
import pickle
import runpy
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobkit_core import JobKit
from tests.support.kits import Task, handler_for
from tests.support.stores import on_memory

log = logging.getLogger("billing")


@pytest.fixture(autouse=True)
def every_level(caplog):
    caplog.set_level(logging.DEBUG)


@pytest.fixture
def api():
    class Refuses(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(403)

    with HTTPServer(("127.0.0.1", 0), Refuses) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def outcome_of(kit):
    job_id = kit.jobs.enqueue(Task())
    kit.drain(raise_errors=False)
    return kit.jobs.get(job_id)


def after_logging_and_raising(text):
    def run(job, ctx):
        log.info("%s", text)
        raise RuntimeError(text)

    return outcome_of(JobKit(url="memory://", handlers=[handler_for(Task, run)], defaults={"retries": 0}))


@on_memory
def test_a_logger_that_does_not_propagate_has_the_fields_and_extra_wins(make_kit, caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", False)
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    info = outcome_of(make_kit(lambda job, ctx: log.info("paid", extra={"job_name": "mine"})))
    [record] = [each for each in caplog.records if each.name == "billing"]
    assert logging.Formatter("%(job_id)s %(job_name)s", defaults={"job_id": "-"}).format(record) == f"{info.id} mine"
    assert "job_id" in vars(record)
    assert b"jobkit" not in pickle.dumps(record).replace(record.pathname.encode(), b"").replace(b"jobkit-", b"")
    assert info.history[-1].logs == ["INFO billing: paid"]


@on_memory
@pytest.mark.parametrize("chains", [True, False])
def test_the_apps_own_record_factory_works_beside_jobkits(make_kit, caplog, request, chains):
    kit = make_kit(lambda job, ctx: log.info("paid"))
    kit.drain()
    previous = logging.getLogRecordFactory()
    request.addfinalizer(lambda: logging.setLogRecordFactory(previous))

    def factory(*arguments, **keywords):
        record = (previous if chains else logging.LogRecord)(*arguments, **keywords)
        record.shop = "north"
        return record

    logging.setLogRecordFactory(factory)
    info = outcome_of(kit)
    assert [(each.shop, each.job_id) for each in caplog.records if each.name == "billing"] == [("north", info.id)]
    assert info.history[-1].logs == ["INFO billing: paid"]


def test_an_http_clients_request_leaves_no_key_in_the_store(make_kit, api, caplog):
    params = {"key": "hunter2"}

    def run(job, ctx):
        log.debug("about to ask")
        log.info("asking")
        try:
            httpx2.get(f"{api}/rates", params=params, trust_env=False).raise_for_status()
        except httpx2.HTTPError as error:
            raise RuntimeError("No rates.") from error

    kit = make_kit(run, defaults={"retries": 0})
    info = outcome_of(kit)
    assert any(each.levelname == "INFO" and "hunter2" in each.getMessage() for each in caplog.records)
    assert info.history[-1].logs == ["INFO billing: asking"]
    assert f"'{api}/rates?key=**********'" in info.error.traceback
    assert kit.jobs.count(text="hunter2") == 0


@on_memory
@pytest.mark.parametrize(
    ("file", "logger", "levels"),
    [
        ("site-packages/vendor/client.py", "vendor", ["WARNING"]),
        ("dist-packages/vendor.py", "", ["WARNING"]),
        ("site-packages/shop/mail.py", "mail", ["INFO", "WARNING"]),
        ("site-packages/log_wrapper/core.py", "shop.mail", ["INFO", "WARNING"]),
        ("project/common/mail.py", "mail", ["INFO", "WARNING"]),
    ],
)
def test_info_lines_are_kept_only_from_the_apps_own_code(make_kit, tmp_path, file, logger, levels):
    path = tmp_path / file
    path.parent.mkdir(parents=True)
    path.write_text(f"import logging\nfor level in 10, 20, 30: logging.getLogger({logger!r}).log(level, 'line')")
    handler = handler_for(Task, lambda job, ctx: bool(runpy.run_path(str(path))))
    handler.__module__ = "shop.handlers"
    assert [line.split()[0] for line in outcome_of(make_kit(handlers=[handler])).history[-1].logs] == levels


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://app:{hunter2}@db:5432/shop?sslmode={require}",
        "redis://:{hunter2}@cache/0",
        "amqp://app:{p@ss}@broker/a@b",
        "mysql://app:{/a?b#c}@db/shop",
        "mysql://app:{123!abc}@db/shop",
        "smtp://me@example.org:{hunter2}@mail",
        "mongodb://app:{hunter2}@a:27017,b:27017/?replicaSet={rs}",
        "mongodb://a:27017,b:27017/?appName={a@b}",
        "https://example.org:8443?to={a@example.org}",
        "https://example.org:8443/@ada?a={1}&b=&c[]={x=y}#top",
        "http://[::1]:80/a@b?next={https://example.org/?c}",
        "https://example.org/back#access_token={hunter2}&state={1}",
        "Max retries exceeded with url: /v1?key={hunter2} (Caused by Timeout)",
        "Bad URL '/find?q={two} words&key={hunter2}'.",
        "(see https://example.org?name={o'hara}), then retry",
        "['http://a:80','a@b','http://b?k={v}','redis://:{p}@c','c@d']",
        '["http://a","b:c@d","http://a:80","a@b","http://b?k={v}"]',
        "UPDATE t SET a=?,b=? WHERE c&d==1. Really? x=1",
        "ssh://git@example.org:22/repo@main mailto:a@example.org",
    ],
)
def test_only_passwords_and_query_values_are_masked(template):
    parts = template.replace("}", "{").split("{")
    expected = "**********".join(parts[::2])
    info = after_logging_and_raising("".join(parts))
    assert info.error.message == expected
    assert info.error.traceback.endswith(f"RuntimeError: {expected}\n")
    assert info.history[-1].logs == [f"INFO billing: {expected}"]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.sampled_from([250, 2048, 8192]), st.integers(-60, 20), st.sampled_from(["db://a:{}@b", "/a?key={}"]))
def test_a_cut_through_a_url_bares_none_of_its_secret(kept, offset, url):
    padding, url = " " * (kept + offset), url.format("§" * 40)
    assert "§" not in repr(after_logging_and_raising(f"{padding}{url}{' ' * 20_000}{url}{padding}"))


@pytest.mark.parametrize("piece", ["://a:", "a:", "@", "?", "?a", "?a=.", "'a", ".", "1", "1,"])
def test_masking_takes_linear_time(piece):
    """In quadratic time, each of these would outlast the test's timeout."""
    for start in ("db://", "db://a:", "/a?b="):
        assert after_logging_and_raising(start + piece * 300_000).error.type == "RuntimeError"
