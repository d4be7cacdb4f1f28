"""The table of routes, from which both the router and the OpenAPI document are made."""

from starlette.convertors import StringConvertor, register_url_convertor
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from torchcrate.serving.errors import RequestError
from torchcrate.serving.server import request_id
from torchcrate.serving.server.http import health, openapi, page, pictures, v2
from torchcrate.serving.server.http.gateway import Gateway
from torchcrate.serving.server.http.intake import Endpoint
from torchcrate.serving.server.service import Service

_V1_MODEL = "/v1/models/{model}"
_EXPOSED_HEADERS = (
    request_id.HEADER,
    "X-Torchcrate-Weights",
    "Retry-After",
    "WWW-Authenticate",
    "Inference-Header-Content-Length",
)
_V2_MODELS = ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")


class _WithoutVerb(StringConvertor):
    """Keeps `NAME:predict` from matching the model's readiness route, which needs no token."""

    regex = "[^/:]+"


register_url_convertor("without_verb", _WithoutVerb())


async def _document(service: Service, request: Request) -> Response:
    """The OpenAPI document"""
    return JSONResponse(openapi.document(service, GUARDED_ROUTES, HEALTH_ROUTES))


HEALTH_ROUTES: openapi.Routes = [
    ("GET", "/health/live", health.live, openapi.PROBE),
    ("GET", "/health/ready", health.ready, openapi.PROBE),
    ("GET POST", "/ping", health.ping, openapi.PING),
    ("GET", _V1_MODEL, health.model_ready, openapi.PROBE),
    ("GET", "/v2/health/live", health.live, openapi.PROBE),
    ("GET", "/v2/health/ready", health.ready, openapi.PROBE),
    *(("GET", f"{model}/ready", health.model_ready, openapi.PROBE) for model in _V2_MODELS),
]
GUARDED_ROUTES: openapi.Routes = [
    ("POST PUT", "/predict", pictures.predict, openapi.PREDICT),
    ("POST", "/invocations", pictures.predict, openapi.PREDICT),
    ("POST PUT", "/predictions/{model}", pictures.torchserve, openapi.TORCHSERVE),
    ("POST PUT", "/predictions/{model}/{version}", pictures.torchserve, openapi.TORCHSERVE),
    ("POST", f"{_V1_MODEL}:predict", pictures.v1_predict, openapi.V1_PREDICT),
    ("GET", "/v1/models", pictures.v1_models, openapi.V1_MODELS),
    *(("POST", f"{model}/infer", v2.infer, openapi.INFER) for model in _V2_MODELS),
    *(("GET", f"{model}/config", v2.model_config, openapi.JSON) for model in _V2_MODELS),
    *(("GET", model, v2.model_metadata, openapi.JSON) for model in _V2_MODELS),
    ("GET", "/v2", v2.server_metadata, openapi.JSON),
    ("GET", "/metrics", health.metrics, openapi.METRICS),
    ("GET", "/openapi.json", _document, openapi.JSON),
    ("GET", "/", page.show, openapi.PAGE),
]


def make_app(service: Service) -> ASGIApp:
    def route(methods: str, path: str, endpoint: Endpoint, _: object) -> Route:
        async def call(request: Request) -> Response:
            request.scope["torchcrate.route"] = path
            if request.path_params:
                service.check_model(**request.path_params)
            return await endpoint(service, request)

        pattern = path.replace("}", ":without_verb}") if path == _V1_MODEL else path
        return Route(pattern, call, methods=methods.split())

    probes = [route(*row) for row in HEALTH_ROUTES]
    router = Router([*(route(*row) for row in GUARDED_ROUTES), *probes], default=_not_found)
    app = Gateway(router, service, lambda path: any(probe.path_regex.fullmatch(path) for probe in probes))
    if not (origins := service.config.cors_origins):
        return app
    # Outside the gateway: a preflight carries no token, and a page must be able to read errors too.
    return CORSMiddleware(
        app,
        origins,
        allow_methods=("GET", "POST", "PUT"),
        allow_headers=["*"],
        expose_headers=_EXPOSED_HEADERS,
    )


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    raise RequestError(404, "There is no such route. /openapi.json lists them; pictures go to POST /predict.")
