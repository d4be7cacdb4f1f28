"""The pictures in a JSON body: `image` or `images`, or the `instances` of KServe's v1 protocol."""

import codecs
import json
import re
from typing import Any

from torchcrate.serving.errors import RequestError
from torchcrate.serving.server.http import base64_text
from torchcrate.serving.server.http.uploads import Upload, Uploads, too_many

# Where the examples of KServe, TorchServe and TensorFlow Serving put an instance's picture.
PICTURE_KEYS = ("b64", "image", "image_bytes", "data", "body")
OPTION_KEYS = ("top_k", "min_score")
_URL_KEYS = ("url", "urls", "uri", "image_url", "image_urls", "imageUrl")
_IMAGES = 'Send {"image": "<base64>"} or {"images": ["<base64>", ...]}, or the picture itself as the body.'
_UNWRAPPED = re.compile(rb"(b')?(data:image/|/9j/|iVBORw0|UklGR)")  # JPEG, PNG and WebP in base64
_URL_ENCODED = re.compile(rb"images?=")
_INSTANCES = 'Send {"instances": [{"b64": "<base64>"}, ...]}.'
# The body as text and its strings take 4 bytes per character if one is an emoji. Decoding copies them again.
_MEMORY_PER_BYTE = 10
# Each of `[{,:` can bring a Python object with it.
_MEMORY_PER_VALUE = 160


def is_json(body: bytes) -> bool:
    """By content, since clients send any Content-Type. No picture begins like this."""
    encoding = "utf-16" if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    return body[:1024].decode(encoding, "replace").lstrip(" \t\r\n").startswith(("{", "[", '"'))


def why_misplaced(body: bytes) -> str | None:
    """For a body that was meant as one of these and is no JSON."""
    if _UNWRAPPED.match(body):
        return f"This is base64 text with no JSON around it. {_IMAGES}"
    if _URL_ENCODED.match(body):
        return (
            f"This is a URL-encoded form, as Python's requests makes for data= in place of json=. {_IMAGES}"
        )
    return base64_text.NO_URLS if body.startswith((b"http://", b"https://")) else None


def memory(body: bytes) -> int:
    """The most that parsing and decoding can take."""
    return _MEMORY_PER_BYTE * len(body) + _MEMORY_PER_VALUE * sum(map(body.count, b"[{,:"))


def images(body: bytes, limit: int) -> Uploads:
    request = _object(body, _IMAGES)
    if "image" in request and "images" in request:
        raise _bad("The JSON has both `image` and `images`. Give one.")
    if "images" in request:
        return Uploads(_listed(request, "images", limit, _IMAGES), True, _options(request))
    if "image" in request:
        if isinstance(request["image"], list):
            raise _bad(f"`image` is a list, and takes one picture as base64. {_IMAGES}")
        return Uploads([_upload(request["image"], "image")], False, _options(request))
    if "instances" in request:
        raise _bad(f"`instances` go to /v1/models/NAME:predict. {_IMAGES}")
    raise _bad(base64_text.NO_URLS if _has_url(request) else f"The JSON has no `image`. {_IMAGES}")


def instances(body: bytes, limit: int) -> Uploads:
    if not is_json(body):
        raise _bad(f"The body is not JSON. {_INSTANCES} A picture's own bytes go to /predict.")
    request = _object(body, _INSTANCES)
    keys = [key for key in ("instances", "inputs") if key in request]
    if len(keys) != 1:
        raise _bad(f"The JSON needs either `instances` or `inputs`. {_INSTANCES}")
    return Uploads(_listed(request, keys[0], limit, _INSTANCES), True, _options(request))


def _object(body: bytes, remedy: str) -> dict[str, Any]:
    try:
        # Unlike orjson, this takes a BOM, and the bare line breaks that a shell's $(base64 FILE) leaves.
        request = json.loads(body, strict=False)
    except (ValueError, RecursionError) as error:
        quotes = " JSON needs double quotes." if b"'" in body[:8] else ""
        raise _bad(f"The JSON cannot be read: {error}.{quotes} {remedy}") from None
    if isinstance(request, str) and request.startswith("{"):
        raise _bad(f"The JSON was encoded twice, and is one string. {remedy}")
    if not isinstance(request, dict):
        raise _bad(f"The JSON is not an object. {remedy}")
    return request


def _listed(request: dict[str, Any], key: str, limit: int, remedy: str) -> list[Upload]:
    items = request[key]
    if not isinstance(items, list) or not items:
        raise _bad(f"`{key}` must be a list of one or more pictures. {remedy}")
    if len(items) > limit:
        raise too_many(limit)
    return [_upload(item, f"{key}[{index}]") for index, item in enumerate(items)]


def _upload(value: object, name: str) -> Upload:
    try:
        return Upload(base64_text.decoded(_text(value)), name)
    except ValueError as error:
        return Upload(b"", name, problem=str(error))


def _text(value: object) -> str:
    while isinstance(value, dict):
        keys = [key for key in PICTURE_KEYS if key in value]
        if not keys and _has_url(value):
            raise ValueError(base64_text.NO_URLS)
        if len(keys) != 1:
            raise ValueError(f"An object must hold its picture under one of {', '.join(PICTURE_KEYS)}.")
        value = value[keys[0]]
    if isinstance(value, list):
        raise ValueError(
            "This is a list. Send a picture's file as base64, or a tensor to /v2/models/NAME/infer."
        )
    if not isinstance(value, str):
        raise ValueError("A picture must be a string of base64.")
    return value


def _has_url(holder: dict[str, Any]) -> bool:
    return any(key in holder for key in _URL_KEYS)


def _options(request: dict[str, Any]) -> dict[str, str]:
    """As a query would give them. SageMaker and KServe's client pass on no query."""
    parameters = request.get("parameters")
    given = {**(parameters if isinstance(parameters, dict) else {}), **request}
    options = {key: given[key] for key in OPTION_KEYS if given.get(key) is not None}
    for key, value in options.items():
        if not isinstance(value, int | float | str):
            raise RequestError(422, f"{key} must be a number.")
    return {key: str(value) for key, value in options.items()}


def _bad(message: str) -> RequestError:
    return RequestError(400, message)
