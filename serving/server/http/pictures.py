"""The routes that take pictures: `/predict`, SageMaker's `/invocations` and TorchServe's `/predictions`."""

import asyncio
import math
import re
from collections.abc import Callable
from typing import Any

import orjson
from starlette.requests import Request
from starlette.responses import Response

from torchcrate.serving.errors import RequestError
from torchcrate.serving.server.http import uploads
from torchcrate.serving.server.http.intake import Body, with_body
from torchcrate.serving.server.http.responses import PacedResponse
from torchcrate.serving.server.service import Service
from torchcrate.serving.server.thread_pool import Worker
from torchcrate.serving.tasks.base import Answer, Options

_INLINE_BYTES = 256 * 1024
# A part is gathered, and then copied.
_FORM_COPIES = 2
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


@with_body
async def predict(service: Service, request: Request, body: Body) -> Response:
    """Predict for one picture, or for several in a form"""
    return await _answer(service, request, body, lambda prediction: prediction)


@with_body
async def torchserve(service: Service, request: Request, body: Body) -> Response:
    """Predict, and answer in TorchServe's form"""
    return await _answer(service, request, body, service.predictor.task.for_torchserve)


async def _answer(service: Service, request: Request, body: Body, shape: Callable[[Answer], Any]) -> Response:
    options, claim = _options(request), body.claim
    pictures = await _pictures(service, request.headers.get("content-type", ""), body.take())
    if len(pictures) == 1:
        picture = pictures.pop().data
        content = await service.predict(claim, picture, lambda answer: orjson.dumps(shape(answer)), options)
        return PacedResponse([content])
    failures: dict[int, Answer] = {}

    async def result(index: int, picture: uploads.Upload) -> bytes:
        def encode(prediction: Answer) -> bytes:
            return orjson.dumps(shape({"name": picture.name, **prediction}))

        try:
            return await service.predict(claim, picture.data, encode, options)
        except RequestError as error:
            reason = str(error.without_frames())
            failures[index] = {"name": picture.name, "error": reason, "status": error.status}
            return orjson.dumps(failures[index])

    with service.queue_places(len(pictures), held=1):
        async with asyncio.TaskGroup() as group:
            results = [group.create_task(result(*item)) for item in enumerate(pictures)]
            pictures.clear()  # each is freed as its answer takes its place
    status, opening = 200, b'{"results":['
    if len(failures) == len(results):
        status, opening = (
            failures[0]["status"],
            b'{"error":%b,"results":[' % orjson.dumps(failures[0]["error"]),
        )
    separated = [part for task in results for part in (b",", task.result())]
    return PacedResponse([opening, *separated[1:], b"]}"], status)


async def _pictures(service: Service, content_type: str, body: bytes) -> list[uploads.Upload]:
    """They take the body's place in the request's claim."""
    if not uploads.is_form(body, content_type):
        return [uploads.Upload(body)]

    def parse(worker: Worker | None = None) -> list[uploads.Upload]:
        if worker:
            worker.reserve(_FORM_COPIES * len(body))
        return uploads.form_pictures(body, content_type, service.config.max_queue)

    return parse() if len(body) <= _INLINE_BYTES else await service.pool.run(parse)


def _options(request: Request) -> Options:
    options: dict[str, Any] = {}
    if top_k := request.query_params.get("top_k", "").strip():
        if not ((count := _number(top_k)).is_integer() and count >= 1):
            raise RequestError(422, f"top_k is {top_k[:40]!r}. Give a whole number from 1 up.")
        options["top_k"] = int(count)
    if min_score := request.query_params.get("min_score", "").strip():
        if not 0 <= (score := _number(min_score)) <= 1:
            raise RequestError(422, f"min_score is {min_score[:40]!r}. Give a number from 0 to 1.")
        options["min_score"] = score
    return Options(**options)


def _number(text: str) -> float:
    """NaN for anything but a decimal number. In a query, the `+` of an unescaped `1e+00` reads as a space."""
    text = text.replace(" ", "+")
    return float(text) if _NUMBER.fullmatch(text) else math.nan
