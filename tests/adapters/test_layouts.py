"""The layouts that the docs show, used together."""

import re
from pathlib import Path
from typing import Annotated

import pytest
from fastapi import Depends, FastAPI, Form, Request

from jobkit_fastapi import JobKit
from tests.dashboard.browsing import Browser
from tests.dashboard.hosts import client_of
from tests.support.kits import Task
from tests.support.processes import ROOT
from tests.test_docs import BLOCK, blocks

FACTORY = """
import {framework}
from jobkit_{framework} import JobKit

kit = JobKit()

def create_app():
    app = {app}
    kit.init_app(app, url="memory://")
    return app
"""
FLASK = FACTORY.format(framework="flask", app="flask.Flask(__name__)")
FASTAPI = FACTORY.format(framework="fastapi", app="fastapi.FastAPI()")


@pytest.mark.parametrize("source", [FLASK, FASTAPI, f"{FLASK}\nimport json as app"], ids=["flask", "fastapi", "module"])
def test_a_module_alone_names_the_factory_beside_its_kit(spawn, source):
    Path("myapp.py").write_text(source)
    spawn("-m", "jobkit_core", "-A", "myapp", "status").finish()


def test_naming_a_kit_that_waits_for_its_app_points_to_the_factory(spawn):
    Path("myapp.py").write_text(FLASK)
    assert "create_app()" in spawn("-m", "jobkit_core", "-A", "myapp:kit", "status").finish(2)


def test_another_command_named_run_is_not_taken_for_flasks_server(spawn):
    command = """
import click, signal, threading

@click.command()
def run():
    create_app()
    print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL, threading.active_count())

run()
"""
    assert spawn("-c", FLASK + command).finish() == "True 1\n"


@pytest.mark.parametrize(
    ("page", "factory", "fixture"),
    [
        ("flask", "create_app", "flask_app"),
        ("flask", "create_site", "flask_app"),
        ("fastapi", "create_app", "fastapi_client"),
    ],
)
def test_the_documented_fixture_puts_the_documented_factory_on_a_memory_store(spawn, page, factory, fixture):
    page = ROOT / "docs" / f"{page}.md"
    up_to_the_factory = re.search(rf".*def {factory}\(.*?\n    return app\n", blocks(page), re.DOTALL)[0]
    Path("myapp.py").write_text(f"{up_to_the_factory}\ncreate_app = {factory}\n")
    samples = (code for _, code in BLOCK.findall((ROOT / "docs" / "testing.md").read_text()))
    fixtures = next(code for code in samples if f"def {fixture}" in code)
    test = f"""
def test_store({fixture}):
    from myapp import kit
    assert kit.runtime.settings.url == "memory://"
"""
    Path("test_mine.py").write_text(fixtures + test)
    assert "1 passed" in spawn("-m", "pytest", "-q", "test_mine.py").finish()


async def reads_the_form(request: Request):
    await request.form()


async def reads_the_body(request: Request):
    await request.body()


def takes_a_field(token: Annotated[str, Form()] = ""): ...


@pytest.mark.parametrize("dependency", [reads_the_form, reads_the_body, takes_a_field])
def test_dashboard_actions_work_behind_a_dependency_that_reads_the_request(closing, dependency):
    app = FastAPI(dependencies=[Depends(dependency)])
    kit = closing(JobKit(app, url="memory://", records=[Task], run_workers=False))
    app.include_router(kit.dashboard(authorize=lambda: True), prefix="/ops")
    job_id = kit.jobs.enqueue(Task())
    Browser(client_of(app), "/ops").get(f"/jobs/{job_id}").press("Cancel")
    assert kit.jobs.get(job_id).state == "cancelled"
