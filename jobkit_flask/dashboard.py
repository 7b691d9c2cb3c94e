"""Mounts the dashboard as a blueprint."""

from collections.abc import Callable
from functools import partial

import flask
from flask import Blueprint, current_app, request

from jobkit_core.dashboard.messages import MAX_BODY, Fields, Request, Response
from jobkit_core.dashboard.rendering import CONTENT_TYPES
from jobkit_core.dashboard.site import ROUTES, Route, Site


def blueprint_for(site: Site, authorize: Callable[[], object]) -> Blueprint:
    blueprint = Blueprint("jobkit", __name__)

    def page(route: Route, /, **_: object) -> flask.Response:
        verdict = authorize()
        return _response(site.respond(route, _request(), verdict))

    def asset(name: str, /, **_: object) -> flask.Response:
        return _response(site.asset(name))

    add = partial(blueprint.add_url_rule, strict_slashes=False, provide_automatic_options=False)
    for route in ROUTES:
        rule = route.pattern.replace("{", "<").replace("}", ">") or "/"
        add(rule, route.name, partial(page, route), methods=[route.method])
    for name in CONTENT_TYPES:
        add(f"/assets/{name}", name.replace(".", "_"), partial(asset, name))

    @blueprint.url_value_preprocessor
    def leave_csrf_to_the_dashboard(*_: object) -> None:
        """This runs before Flask-WTF's check, whether that was set up before the blueprint or after."""
        if exempt := getattr(current_app.extensions.get("csrf"), "exempt", None):
            exempt(blueprint)

    return blueprint


def _request() -> Request:
    fits = (request.content_length or 0) <= MAX_BODY
    return Request(
        path=request.root_path + request.path,
        query=Fields.parse(request.query_string),
        form=Fields(request.form.lists()) if fits else None,  # the host may have read the body already
        headers={name.lower(): value for name, value in request.headers},
        is_secure=request.is_secure,
    )


def _response(response: Response) -> flask.Response:
    return flask.Response(response.body, response.status, response.headers)
