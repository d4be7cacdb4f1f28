"""The table of routes."""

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
from torchcrate.serving.server.service import Service

_Routes = list[tuple[str, str, Endpoint]]
_V2_MODELS = ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
_OFFLINE = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src blob: data:; connect-src 'self'"
)


async def _page(service: Service, request: Request) -> Response:
    html = resources.files(__package__).joinpath("page.html").read_bytes()
    return HTMLResponse(html, headers={"Content-Security-Policy": _OFFLINE})


HEALTH_ROUTES: _Routes = [
    ("GET", "/health/live", health.live),
    ("GET", "/health/ready", health.ready),
    ("GET POST", "/ping", health.ping),
    ("GET", "/v2/health/live", health.live),
    ("GET", "/v2/health/ready", health.ready),
    *(("GET", f"{model}/ready", health.model_ready) for model in _V2_MODELS),
]
GUARDED_ROUTES: _Routes = [
    ("POST PUT", "/predict", pictures.predict),
    ("POST", "/invocations", pictures.predict),
    ("POST PUT", "/predictions/{model}", pictures.torchserve),
    ("POST PUT", "/predictions/{model}/{version}", pictures.torchserve),
    *(("POST", f"{model}/infer", v2.infer) for model in _V2_MODELS),
    *(("GET", f"{model}/config", v2.model_config) for model in _V2_MODELS),
    *(("GET", model, v2.model_metadata) for model in _V2_MODELS),
    ("GET", "/v2", v2.server_metadata),
    ("GET", "/metrics", health.metrics),
    ("GET", "/openapi.json", openapi.document),
    ("GET", "/", _page),
]


def make_app(service: Service) -> ASGIApp:
    def route(methods: str, path: str, endpoint: Endpoint) -> Route:
        async def call(request: Request) -> Response:
            request.scope["torchcrate.route"] = path
            if request.path_params:
                _check_model(service, **request.path_params)
            return await endpoint(service, request)

        return Route(path, call, methods=methods.split())

    probes = [route(*row) for row in HEALTH_ROUTES]
    router = Router([*(route(*row) for row in GUARDED_ROUTES), *probes], default=_not_found)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = router  # with this key set, Starlette raises a 405 instead of answering in plain text
        await router(scope, receive, send)

    return Gateway(app, service, lambda path: any(probe.path_regex.fullmatch(path) for probe in probes))


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    raise HTTPException(
        404, "There is no such route. /openapi.json lists them; pictures go to POST /predict."
    )


def _check_model(service: Service, model: str, version: str = "1") -> None:
    """Kubernetes turns `vit_b_16` into `vit-b-16`, so the separators and the case do not count."""
    given, own = (re.sub("[-_.]+", "-", name.lower()) for name in (model, service.name))
    if given not in (own, re.sub("[-_.]+", "-", service.info.name.lower())) or version not in ("1", "1.0"):
        raise RequestError(404, f"This server has one model: {service.name!r}, version 1.")
