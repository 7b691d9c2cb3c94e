"""Runs a job in an embedded worker, and prints what of its host is no longer as it was before JobKit's import."""

import gc
import inspect
import json
import logging
import signal
import sys
from dataclasses import dataclass
from types import FunctionType

import fastapi.testclient
import flask
import svcs
from starlette.convertors import CONVERTOR_TYPES

HOST_PACKAGES = {"logging", "threading", "flask", "werkzeug", "svcs", "starlette", "fastapi"}
framework = sys.argv[1]
app = flask.Flask("shop") if framework == "flask" else fastapi.FastAPI()


def snapshot():
    modules = {name: module for name, module in sys.modules.copy().items() if name.partition(".")[0] in HOST_PACKAGES}
    owners = {"app": app, **modules}
    for name, module in modules.items():
        owners |= {f"{name}.{cls.__name__}": cls for cls in vars(module).values() if issubclass(type(cls), type)}
    found = {
        f"{name}.{key}": value
        for name, owner in owners.items()
        for key, value in inspect.getmembers_static(owner)
        if issubclass(type(value), type | FunctionType)
    }
    return found | {
        "convertors": set(CONVERTOR_TYPES),
        "collector": gc.get_threshold(),
        "switch interval": sys.getswitchinterval(),
        "signal handlers": [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT)],
        "root handlers": list(logging.root.handlers),
    }


def changes():
    now = snapshot()
    return sorted(name for name, value in before.items() if now.get(name) != value)


before = snapshot()


@dataclass
class Look:
    pass


def main():
    import jobkit_fastapi
    import jobkit_flask
    from jobkit_core import Handler

    class LookHandler(Handler[Look]):
        def __init__(self, jobs: svcs.Container if framework == "flask" else jobkit_fastapi.Jobs): ...

        def handle(self, job, ctx):
            return changes()

    adapter = jobkit_flask if framework == "flask" else jobkit_fastapi
    kit = adapter.JobKit(app, url="memory://", handlers=[LookHandler])
    mount = app.register_blueprint if framework == "flask" else app.include_router
    mount(kit.dashboard(authorize=lambda: True))
    with app.test_client() if framework == "flask" else fastapi.testclient.TestClient(app) as client:
        client.get("/")
        during_a_job = kit.jobs.wait(kit.jobs.enqueue(Look()), 120).result
    app.get = logging.Logger.makeRecord = lambda: None
    print(json.dumps({"during a job": during_a_job, "after two patches": changes()}))


main()
