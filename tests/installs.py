"""Installs the wheel as a user would. Run by hand, with `make installs`: it needs uv, an index and each Python."""

import re
import subprocess
import sys
import tomllib
from itertools import product
from pathlib import Path

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.timeout(1800)

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {name: needs for name, needs in PROJECT["optional-dependencies"].items() if name not in ("dev", "examples")}
STORES = ("postgres", "mysql", "redis", "mongo")
PYTHONS = ("3.11", "3.12", "3.13", "3.14", "3.14t", "3.11 lowest")
WITHOUT_A_WHEEL = {("3.14t", "postgres")}  # psycopg-binary has no free-threaded build
PROBE = Path(__file__).parent / "support" / "alone.py"
ON_THE_LOWEST = (
    "adapters/test_fastapi.py adapters/test_flask.py enqueue/test_outbox.py enqueue/test_sessions.py model "
    "serialization test_registry.py dashboard/test_mounting.py dashboard/test_security.py dashboard/test_creating.py "
    "stores/test_contract.py stores/test_postgres.py stores/test_redis.py test_otel.py test_prometheus.py "
    "test_settings.py testing execution/test_complete_in.py test_functions.py"
)


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-10_000:] + done.stderr[-10_000:]
    return done.stdout


def uv(*arguments):
    run(sys.executable, "-m", "uv", *arguments)


def install(python, *requirements):
    uv("venv", "--no-python-downloads", "--python", python, "env")
    uv("pip", "install", "--python", "env", *requirements)
    return Path("env/bin/python").absolute()


def lowest(requirements):
    bounds = [re.fullmatch(r"([^<>=,]+)>=([\d.]+)(,<[\d.]+)?", each) for each in requirements]
    assert all(bounds), "Each needs one lower bound."
    return [f"{each[1]}=={each[2]}" for each in bounds]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--out-dir", folder, ROOT)  # by way of the sdist
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize(
    ("python", "extra"), [each for each in product(PYTHONS, ["", *EXTRAS]) if each not in WITHOUT_A_WHEEL]
)
def test_an_extra_works_alone(wheel, python, extra, request):
    url = request.getfixturevalue(f"{extra}_url" if extra in STORES else "sqlite_url")
    pins = lowest(PROJECT["dependencies"] + EXTRAS.get(extra, [])) if "lowest" in python else []
    installed = install(python.split()[0], f"{wheel}[{extra}]", *pins)
    assert run(installed, "-I", PROBE, extra, url).strip() == "done"
    assert "Job" in run(installed.with_name("jobkit"), "--url", url, "jobs")


@pytest.mark.parametrize("python", ["3.14", "3.14t"])
def test_annotations_that_python_defers_work(wheel, python):
    installed = install(python, f"{wheel}[flask,fastapi]", "pytest", "pytest-timeout")
    run(installed, "-m", "pytest", "-q", "--noconftest", "tests/adapters/test_type_checking_imports.py", cwd=ROOT)


def test_the_tests_pass_on_the_lower_bounds(wheel):
    pins = lowest([each for needs in (PROJECT["dependencies"], *EXTRAS.values()) for each in needs])
    # That linter needs a newer rich, and an older Starlette tests through httpx.
    tools = [each for each in PROJECT["optional-dependencies"]["dev"][1:] if not each.startswith("import-linter")]
    python = install("3.11", f"{wheel}[examples]", *pins, *tools, "httpx")
    files = [f"tests/{each}" for each in ON_THE_LOWEST.split()]
    subprocess.run([python, "-m", "pytest", "-q", "-n", "2", "--tb=short", *files], cwd=ROOT, check=True)
