"""The routes that probes and Prometheus read. None of them waits for the model."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from torchcrate.serving.server.service import Service


async def live(service: Service, request: Request) -> Response:
    """Whether the server is alive"""
    is_live = not service.fault
    return JSONResponse({"live": is_live, "status": service.status}, 200 if is_live else 503)


async def ready(service: Service, request: Request) -> Response:
    """Whether the server takes requests"""
    is_ready = service.status == "ready"
    # The v2 specification calls the field `live`, and KServe's client reads `ready`.
    content = {"ready": is_ready, "live": is_ready, "status": service.status, "device": service.device}
    return JSONResponse(content, 200 if is_ready else 503)


async def model_ready(service: Service, request: Request) -> Response:
    """Whether the model takes requests"""
    is_ready = service.status == "ready"
    return JSONResponse({"name": service.name, "ready": is_ready}, 200 if is_ready else 503)


async def ping(service: Service, request: Request) -> Response:
    """Readiness in TorchServe's form, of which SageMaker reads only the status"""
    if service.status == "ready":
        return JSONResponse({"status": "Healthy"})
    return JSONResponse({"status": "Unhealthy"}, 500)


async def metrics(service: Service, request: Request) -> Response:
    """Prometheus metrics"""
    content, content_type = await service.scrape(request.headers.get("accept", ""))
    return Response(content, headers={"Content-Type": content_type})
