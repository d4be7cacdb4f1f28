"""The routes that probes and Prometheus read. None of them waits for the model."""

from prometheus_client.exposition import choose_encoder
from starlette.requests import Request
from starlette.responses import Response

from torchcrate.serving.server.http.responses import json_response
from torchcrate.serving.server.service import Service


async def live(service: Service, request: Request) -> Response:
    """Whether the server is alive"""
    is_live = not service.batcher.fault
    return json_response({"live": is_live, "status": service.status}, 200 if is_live else 503)


async def ready(service: Service, request: Request) -> Response:
    """Whether the server takes requests"""
    is_ready = service.status == "ready"
    # The v2 specification calls the field `live`, and KServe's client reads `ready`.
    content = {"ready": is_ready, "live": is_ready, "status": service.status, "device": service.device}
    return json_response(content, 200 if is_ready else 503)


async def model_ready(service: Service, request: Request) -> Response:
    """Whether the model takes requests"""
    is_ready = service.status == "ready"
    return json_response({"name": service.name, "ready": is_ready}, 200 if is_ready else 503)


async def ping(service: Service, request: Request) -> Response:
    """Readiness in TorchServe's form, of which SageMaker reads only the status"""
    if service.status == "ready":
        return json_response({"status": "Healthy"})
    return json_response({"status": "Unhealthy"}, 500)


async def metrics(service: Service, request: Request) -> Response:
    """Prometheus metrics"""
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(service.metrics.registry), headers={"Content-Type": content_type})
