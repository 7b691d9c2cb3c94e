"""Real web servers, with an app of `tests.support.apps` in each."""

import socket
import sys
from pathlib import Path

import httpx2 as httpx
import pytest

from tests.support.kits import PATIENCE, eventually
from tests.support.network import free_port

_FLASK_MODULE = "tests.support.apps.with_flask"
FLASK_APP = f"{_FLASK_MODULE}:create_app()"
FASTAPI_APP = "tests.support.apps.with_fastapi:app"
_GUNICORN = "-m gunicorn --no-control-socket --bind 127.0.0.1:{port}"
_GRANIAN = "-m granian --host 127.0.0.1 --port {port}"
_HYPERCORN = "-m hypercorn --bind 127.0.0.1:{port}"
_UWSGI = f"--http-socket 127.0.0.1:{{port}} --master --die-on-term --need-app --home {sys.prefix} --module {FLASK_APP}"
SERVERS = {
    "gunicorn": f"{_GUNICORN} {FLASK_APP}",
    "gunicorn --preload": f"{_GUNICORN} --preload {FLASK_APP}",
    "gunicorn gthread": f"{_GUNICORN} --threads 2 {FLASK_APP}",
    "gunicorn gevent": f"{_GUNICORN} -k gevent {FLASK_APP}",
    "gunicorn asgi": f"{_GUNICORN} -k asgi {FASTAPI_APP}",
    "uvicorn": f"-m uvicorn --port {{port}} {FASTAPI_APP}",
    "uwsgi": _UWSGI,
    "uwsgi --lazy-apps": f"{_UWSGI} --lazy-apps --threads 2",
    "granian asgi": f"{_GRANIAN} --interface asgi {FASTAPI_APP}",
    "granian wsgi": f"{_GRANIAN} --interface wsgi --factory {FLASK_APP.removesuffix('()')}",
    "hypercorn asgi": f"{_HYPERCORN} {FASTAPI_APP}",
    "hypercorn wsgi": f"{_HYPERCORN} {FLASK_APP}",
    "flask run": f"-m flask --app {FLASK_APP} run --port {{port}}",
    "app.run": f"-m {_FLASK_MODULE} {{port}}",
}
_NEED_A_REQUEST = ("uwsgi --lazy-apps", "granian wsgi", "hypercorn wsgi")  # they tell a WSGI app nothing of their start
_EXEC = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def request(server, path="/", method="GET"):
    eventually(lambda: is_listening(server.port))
    return httpx.request(method, f"http://127.0.0.1:{server.port}{path}", timeout=PATIENCE, trust_env=False)


@pytest.fixture
def serve(spawn, url):
    def start(server, *arguments, flask_module=_FLASK_MODULE, **options):
        port = free_port()
        command = SERVERS[server].format(port=port).replace(_FLASK_MODULE, flask_module).split()
        program = ("-c", _EXEC, Path(sys.executable).with_name("uwsgi")) if server.startswith("uwsgi") else ()
        process = spawn(*program, *command, *arguments, url=url, **options)
        process.port = port
        if server in _NEED_A_REQUEST:
            request(process)
        return process

    return start
