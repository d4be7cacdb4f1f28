"""Building blocks for the JSON Schema of an answer."""

from typing import Any

Schema = dict[str, Any]

TEXT, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
PNG = {"type": "string", "contentEncoding": "base64", "contentMediaType": "image/png"}
CLASS = {"index": INTEGER, "label": TEXT}


def array(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def record(optional: Schema | None = None, /, **required: Schema) -> Schema:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}
