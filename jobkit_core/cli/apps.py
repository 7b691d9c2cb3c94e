"""Finds the kit that `--app` names."""

import ast
import importlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING

import click

from jobkit_core.logs import printable
from jobkit_core.model.errors import JobKitError

if TYPE_CHECKING:
    from jobkit_core.kit import JobKit

_USUAL_NAMES = ("app", "application", "kit", "create_app", "make_app")
_SPEC = re.compile(r"(?P<path>(?:[A-Za-z]:[\\/])?[^:]+?)\s*(?::\s*(?P<name>[\w.]*)\s*(?P<call>\(.*\))?)?", re.DOTALL)


def load_kit(spec: str) -> "JobKit":
    """Takes `module:attr`, `path/file.py:attr`, `module:factory("argument")`, or a module with a usual name in it."""
    if not (parts := _SPEC.fullmatch(spec.strip())):
        raise click.UsageError(f"--app must look like myapp:app or myapp:create_app(), not {spec!r}.")
    module = _import(parts["path"])
    name = parts["name"] or _usual_name_in(module)
    target: object = module
    for attribute in name.split("."):
        if not hasattr(target, attribute):
            raise click.UsageError(f"The module {module.__name__} has no attribute {name!r}. Use --app MODULE:ATTR.")
        target = getattr(target, attribute)
    if parts["call"] or inspect.isfunction(target):
        target = _call(target, name, parts["call"] or "()")
    if not (kit := kit_of(target)):
        raise click.UsageError(f"{spec} is neither a kit nor an app with one. Add JobKit(app) to the app.")
    if kit.waits_for_app:
        raise click.UsageError(
            f"The kit in {spec} has no app yet. Name the app or its factory, as in --app 'myapp:create_app()'."
        )
    return kit


def _usual_name_in(module: ModuleType) -> str:
    """Passes over a kit that waits for a factory's app, and a submodule or another app that has such a name."""

    def is_usable(target: object) -> bool:
        kit = kit_of(target)
        return not kit.waits_for_app if kit else inspect.isfunction(target)

    present = [name for name in _USUAL_NAMES if hasattr(module, name)]
    return next((name for name in present if is_usable(getattr(module, name))), present[0] if present else "app")


def kit_of(target: object) -> "JobKit | None":
    from jobkit_core.kit import JobKit

    # Flask keeps its extensions in a dict, and FastAPI has `state`.
    extensions = getattr(target, "extensions", None)
    of_flask = extensions.get("jobkit") if isinstance(extensions, dict) else None
    of_fastapi = getattr(getattr(target, "state", None), "jobkit", None)
    return next((each for each in (target, of_flask, of_fastapi) if isinstance(each, JobKit)), None)


def _import(path: str) -> ModuleType:
    folder, name = os.getcwd(), path
    if path.endswith(".py") or "/" in path or os.sep in path:
        folder, name = os.path.split(os.path.abspath(path).removesuffix(".py").removesuffix(f"{os.sep}__init__"))
        while os.path.exists(os.path.join(folder, "__init__.py")):
            folder, package = os.path.split(folder)
            name = f"{package}.{name}"
    sys.path[:0] = dict.fromkeys([folder, os.getcwd()])
    missing = click.UsageError(f"There is no module {path!r}. Check --app, and run this from the app's folder.")
    if not all(name.split(".")):
        raise missing
    with _showing_the_apps_errors(f"Importing {name}"):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if f"{name}.".startswith(f"{error.name}."):
                raise missing from None
            raise


def _call(factory: object, name: str, call: str) -> object:
    try:
        parsed = ast.parse(f"factory{call}", mode="eval").body
        if not (callable(factory) and isinstance(parsed, ast.Call)):
            raise ValueError
        arguments = [ast.literal_eval(each) for each in parsed.args]
        keywords = {str(each.arg): ast.literal_eval(each.value) for each in parsed.keywords}
    except (SyntaxError, ValueError):
        raise click.UsageError(f"{name}{call} must call a function, with literal arguments only.") from None
    with _showing_the_apps_errors(f"Calling {name}{call}"):
        return factory(*arguments, **keywords)


@contextmanager
def _showing_the_apps_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except (click.ClickException, JobKitError):
        raise
    except (Exception, SystemExit) as error:
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [
            each for each in report.stack if each.filename != __file__ and "importlib" not in each.filename
        ]
        raise click.ClickException(
            printable(f"{doing} failed.\n\n{''.join(report.format()).rstrip()}", lines=True)
        ) from None
