"""The routes that take pictures: `/predict`, SageMaker's `/invocations` and TorchServe's `/predictions`."""

import asyncio
import re
from collections.abc import Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from torchcrate.serving.errors import RequestError
from torchcrate.serving.service import Service
from torchcrate.serving.web import uploads
from torchcrate.serving.web.intake import with_body
from torchcrate.serving.web.responses import json_response

_Prediction = dict[str, Any]
_INLINE_BYTES = 256 * 1024
_TORCHSERVE_MIN_SCORE = 0.5


@with_body
async def predict(service: Service, request: Request, body: bytes) -> Response:
    return await _answer(service, request, body, lambda prediction: prediction)


@with_body
async def torchserve(service: Service, request: Request, body: bytes) -> Response:
    return await _answer(service, request, body, _as_torchserve)


def _as_torchserve(prediction: _Prediction) -> Any:
    """The forms of its `image_classifier` and `object_detector` handlers."""
    if "predictions" in prediction:
        scores: dict[str, float] = {}
        for item in prediction["predictions"]:
            scores.setdefault(item["label"], item["score"])  # ImageNet has two classes called "crane"
        return scores
    if "detections" in prediction:
        found = (item for item in prediction["detections"] if item["score"] >= _TORCHSERVE_MIN_SCORE)
        return [{item["label"]: item["box"], "score": item["score"]} for item in found]
    return prediction


async def _answer(
    service: Service, request: Request, body: bytes, shape: Callable[[_Prediction], Any]
) -> Response:
    options = _options(request)
    pictures = await _pictures(service, request.headers.get("content-type", ""), body)
    if len(pictures) == 1:
        return json_response(shape(await service.predict(pictures[0].data, **options)))

    async def result(picture: uploads.Upload) -> _Prediction:
        try:
            return {"name": picture.name, **await service.predict(picture.data, **options)}
        except RequestError as error:
            return {"name": picture.name, "error": str(error), "status": error.status}

    with service.queue_places(len(pictures), held=1):
        results = await asyncio.gather(*map(result, pictures))
    shaped = [item if "error" in item else shape(item) for item in results]
    if all("error" in item for item in results):
        return json_response({"error": results[0]["error"], "results": shaped}, results[0]["status"])
    return json_response({"results": shaped})


async def _pictures(service: Service, content_type: str, body: bytes) -> list[uploads.Upload]:
    if not uploads.is_form(body, content_type):
        return [uploads.Upload(body)]

    def parse(_reserve: object = None) -> list[uploads.Upload]:
        return uploads.form_pictures(body, content_type, service.config.max_queue)

    return parse() if len(body) <= _INLINE_BYTES else await service.workers.run(parse)


def _options(request: Request) -> dict[str, float]:
    options: dict[str, float] = {}
    if top_k := request.query_params.get("top_k", "").strip():
        if not re.fullmatch("[0-9]{1,18}", top_k) or not int(top_k):
            raise RequestError(422, f"top_k is {top_k[:40]!r}. Give a whole number from 1 up.")
        options["top_k"] = int(top_k)
    if min_score := request.query_params.get("min_score", "").strip():
        if not re.fullmatch(r"0|1(\.0*)?|0?\.[0-9]+", min_score):
            raise RequestError(422, f"min_score is {min_score[:40]!r}. Give a number from 0 to 1.")
        options["min_score"] = float(min_score)
    return options
