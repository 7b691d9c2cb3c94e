"""An embedded JobKit replaces no function of its host, and changes no setting of the interpreter."""

import json

import pytest


@pytest.mark.parametrize("framework", ["flask", "fastapi"])
def test_only_the_log_record_factory_changes(spawn, framework):
    changes = json.loads(spawn("-m", "tests.support.apps.guest", framework).finish().splitlines()[-1])
    assert changes["during a job"] == ["logging._logRecordFactory"]
    assert {"app.get", "logging.Logger.makeRecord"} <= set(changes["after two patches"])
