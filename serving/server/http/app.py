"""The table of routes, from which both the router and the OpenAPI document are made."""

import re
from importlib import resources

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from torchcrate.serving.errors import RequestError
from torchcrate.serving.server.http import health, openapi, pictures, v2
from torchcrate.serving.server.http.gateway import Gateway
from torchcrate.serving.server.http.intake import Endpoint
from torchcrate.serving.server.http.responses import json_response
from torchcrate.serving.server.service import Service

_V2_MODELS = ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
_OFFLINE = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src blob: data:; connect-src 'self'"
)


async def _page(service: Service, request: Request) -> Response:
    """A page for trying the model in a browser"""
    html = resources.files(__package__).joinpath("page.html").read_bytes()
    return HTMLResponse(html, headers={"Content-Security-Policy": _OFFLINE})


async def _document(service: Service, request: Request) -> Response:
    """The OpenAPI document"""
    return json_response(openapi.document(service, GUARDED_ROUTES, HEALTH_ROUTES))


HEALTH_ROUTES: openapi.Routes = [
    ("GET", "/health/live", health.live, openapi.PROBE),
    ("GET", "/health/ready", health.ready, openapi.PROBE),
    ("GET POST", "/ping", health.ping, openapi.PING),
    ("GET", "/v2/health/live", health.live, openapi.PROBE),
    ("GET", "/v2/health/ready", health.ready, openapi.PROBE),
    *(("GET", f"{model}/ready", health.model_ready, openapi.PROBE) for model in _V2_MODELS),
]
GUARDED_ROUTES: openapi.Routes = [
    ("POST PUT", "/predict", pictures.predict, openapi.PREDICT),
    ("POST", "/invocations", pictures.predict, openapi.PREDICT),
    ("POST PUT", "/predictions/{model}", pictures.torchserve, openapi.TORCHSERVE),
    ("POST PUT", "/predictions/{model}/{version}", pictures.torchserve, openapi.TORCHSERVE),
    *(("POST", f"{model}/infer", v2.infer, openapi.INFER) for model in _V2_MODELS),
    *(("GET", f"{model}/config", v2.model_config, openapi.JSON) for model in _V2_MODELS),
    *(("GET", model, v2.model_metadata, openapi.JSON) for model in _V2_MODELS),
    ("GET", "/v2", v2.server_metadata, openapi.JSON),
    ("GET", "/metrics", health.metrics, openapi.METRICS),
    ("GET", "/openapi.json", _document, openapi.JSON),
    ("GET", "/", _page, openapi.PAGE),
]


def make_app(service: Service) -> ASGIApp:
    def route(methods: str, path: str, endpoint: Endpoint, _: object) -> Route:
        async def call(request: Request) -> Response:
            request.scope["torchcrate.route"] = path
            if request.path_params:
                _check_model(service, **request.path_params)
            return await endpoint(service, request)

        return Route(path, call, methods=methods.split())

    probes = [route(*row) for row in HEALTH_ROUTES]
    router = Router([*(route(*row) for row in GUARDED_ROUTES), *probes], default=_not_found)
    return Gateway(router, service, lambda path: any(probe.path_regex.fullmatch(path) for probe in probes))


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    raise HTTPException(
        404, "There is no such route. /openapi.json lists them; pictures go to POST /predict."
    )


def _check_model(service: Service, model: str, version: str = "1") -> None:
    """Kubernetes turns `vit_b_16` into `vit-b-16`, so the separators and the case do not count."""
    given, *own = (re.sub("[-_.]+", "-", name.lower()) for name in (model, service.name, service.info.name))
    if given not in own or version not in ("1", "1.0"):
        raise RequestError(404, f"This server has one model: {service.name!r}, version 1.")
