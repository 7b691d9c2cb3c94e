import pytest

WITH_AN_APP = "import flask, jobkit_flask; jobkit_flask.JobKit(flask.Flask('app'), url='memory://')"


@pytest.mark.parametrize(
    ("use", "package", "extra"),
    [
        ("import jobkit_flask", "flask", "flask"),
        (WITH_AN_APP, "svcs", "flask"),
        ("import jobkit_fastapi", "fastapi", "fastapi"),
    ],
    ids=["flask", "svcs", "fastapi"],
)
def test_a_missing_extra_is_named(spawn, use, package, extra):
    program = f"import sys; sys.modules[{package!r}] = None; {use}"
    assert f"jobkit-core[{extra}]" in spawn("-c", program).finish(1).splitlines()[-1]


def test_importing_the_flask_adapter_loads_nothing_that_only_a_running_kit_needs(spawn):
    loaded = spawn("-c", "import sys, jobkit_flask; print(*sys.modules)").finish().split()
    assert "jobkit_flask.extension" in loaded
    slow = {"svcs", "fastapi", "sqlalchemy", "wtforms", "rich", "psutil", "watchfiles", "jobkit_core.worker"}
    assert not slow.intersection(loaded)
