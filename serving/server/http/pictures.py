"""The routes that take pictures: `/predict` and its forms for SageMaker, TorchServe and KServe's v1."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import orjson
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from torchcrate.serving.errors import RequestError
from torchcrate.serving.predictor import Result
from torchcrate.serving.server.http import json_pictures, uploads
from torchcrate.serving.server.http.intake import Body, with_body
from torchcrate.serving.server.http.options import prefers_png
from torchcrate.serving.server.http.paced import paced_response
from torchcrate.serving.server.http.uploads import Upload, Uploads
from torchcrate.serving.server.memory_budget import Claim
from torchcrate.serving.server.options import options_in
from torchcrate.serving.server.service import Service
from torchcrate.serving.server.thread_pool import PoolJob
from torchcrate.serving.tasks.base import Options

_INLINE_BYTES = 256 * 1024
# A part is gathered, and then copied.
_FORM_COPIES = 2


@with_body
async def predict(service: Service, request: Request, body: Body) -> Response:
    """Predict for one picture or several: the body itself, the files of a form, or base64 in JSON"""
    return await _answer(service, request, body, lambda prediction: prediction)


@with_body
async def torchserve(service: Service, request: Request, body: Body) -> Response:
    """Predict, and answer in TorchServe's form"""
    return await _answer(service, request, body, service.predictor.for_torchserve)


async def v1_models(service: Service, request: Request) -> Response:
    """The names of the models, in KServe's v1 protocol"""
    return JSONResponse({"models": [service.name]})


@with_body
async def v1_predict(service: Service, request: Request, body: Body) -> Response:
    """Predict for the instances of KServe's v1 protocol"""
    given = await _parsed(service, body.take(), json_pictures.instances, json_pictures.memory)
    options, names = _options(request, given), [picture.name for picture in given.pictures]
    if problems := [f"{picture.name}: {picture.problem}" for picture in given.pictures if picture.problem]:
        raise RequestError(400, problems[0])
    results = await _each(
        service, body.claim, given.pictures, lambda _, answer: orjson.dumps(answer), options
    )
    # The protocol has no place for one instance's error, and a client would take it for a prediction.
    for name, result in zip(names, results, strict=True):
        if isinstance(result, RequestError):
            raise RequestError(result.status, f"{name}: {result}")
    answers = [result for result in results if isinstance(result, bytes)]
    return paced_response(request, _joined(b'{"predictions":[', answers))


async def _answer(service: Service, request: Request, body: Body, shape: Callable[[Result], Any]) -> Response:
    given = await _uploads(service, request.headers.get("content-type", ""), body.take())
    options, predictor = _options(request, given), service.predictor
    headers = {"Vary": "Accept"} if predictor.may_answer_png else {}
    wants_png = predictor.may_answer_png and prefers_png(request.headers.get("accept", ""))

    def encode(prediction: Result) -> bytes:
        if wants_png and (png := predictor.png(prediction)):
            headers["Content-Type"] = "image/png"
            return png
        return orjson.dumps(shape(prediction))

    if not given.is_list:
        content = await _predict(service, body.claim, given.pictures.pop(), encode, options)
        return paced_response(request, [content], 200, headers)

    def named(name: str, prediction: Result) -> bytes:
        return orjson.dumps(shape({"name": name, **predictor.as_object(prediction)}))

    names = [picture.name for picture in given.pictures]
    results = await _each(service, body.claim, given.pictures, named, options)
    failures = [result for result in results if isinstance(result, RequestError)]
    status, opening = 200, b'{"results":['
    if len(failures) == len(results):
        status, opening = failures[0].status, b'{"error":%b,"results":[' % orjson.dumps(str(failures[0]))
    entries = [
        one
        if isinstance(one, bytes)
        else orjson.dumps({"name": name, "error": str(one), "status": one.status})
        for name, one in zip(names, results, strict=True)
    ]
    return paced_response(request, _joined(opening, entries), status)


async def _predict(
    service: Service, claim: Claim, picture: Upload, encode: Callable[[Result], bytes], options: Options
) -> bytes:
    if picture.problem:
        raise RequestError(400, picture.problem)
    return await service.predict(claim, picture.data, encode, options)


async def _each(
    service: Service,
    claim: Claim,
    pictures: list[Upload],
    encode: Callable[[str, Result], bytes],
    options: Options,
) -> list[bytes | RequestError]:
    """Each picture's answer or failure. Empties `pictures`, so that each is freed once it is answered."""

    async def result(picture: Upload) -> bytes | RequestError:
        try:
            return await _predict(service, claim, picture, partial(encode, picture.name), options)
        except RequestError as error:
            return error.without_frames()

    with service.queue_places(len(pictures), held=1):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(result(picture)) for picture in pictures]
            pictures.clear()
    return [task.result() for task in tasks]


def _joined(opening: bytes, entries: list[bytes]) -> list[bytes]:
    separated = [part for entry in entries for part in (b",", entry)]
    return [opening, *separated[1:], b"]}"]


async def _uploads(service: Service, content_type: str, body: bytes) -> Uploads:
    """They take the body's place in the request's claim."""

    def form(body: bytes, limit: int) -> Uploads:
        pictures = uploads.form_pictures(body, content_type, limit)
        return Uploads(pictures, len(pictures) > 1)

    if json_pictures.is_json(body):
        return await _parsed(service, body, json_pictures.images, json_pictures.memory)
    if uploads.is_form(body, content_type):
        return await _parsed(service, body, form, lambda body: _FORM_COPIES * len(body))
    return Uploads([Upload(body, problem=json_pictures.why_misplaced(body))])


async def _parsed(
    service: Service, body: bytes, parse: Callable[[bytes, int], Uploads], memory: Callable[[bytes], int]
) -> Uploads:
    def on_pool(job: PoolJob) -> Uploads:
        job.reserve(memory(body))
        return parse(body, service.config.max_queue)

    if len(body) <= _INLINE_BYTES:
        return parse(body, service.config.max_queue)
    return await service.pool.run(on_pool)


def _options(request: Request, given: Uploads) -> Options:
    in_query = {key: value for key, value in request.query_params.items() if value.strip()}
    return options_in({**given.options, **in_query})
