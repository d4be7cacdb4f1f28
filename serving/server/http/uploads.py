"""The pictures in a request's body: the body itself, or the parts of a form."""

from dataclasses import dataclass, field

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from torchcrate.preprocessing import formats
from torchcrate.serving.errors import RequestError

_SPARE_FIELDS = 16


@dataclass(frozen=True)
class Upload:
    data: bytes
    name: str = ""  # the file's, or else the field's
    is_file: bool = True
    problem: str | None = None  # why it has no data


@dataclass(frozen=True)
class Uploads:
    pictures: list[Upload]
    is_list: bool = False  # whether the client expects a list of answers
    options: dict[str, str] = field(default_factory=dict)


def too_many(limit: int) -> RequestError:
    return RequestError(413, f"A request can hold {limit} pictures at most. Send them in several.")


def is_form(body: bytes, content_type: str) -> bool:
    """A picture is a picture, whatever its Content-Type claims."""
    return content_type.lower().startswith("multipart/") and not formats.is_listed(body)


def form_pictures(body: bytes, content_type: str, limit: int) -> list[Upload]:
    """Under any field name. Text fields beside them are left out."""
    parts: list[Upload] = []
    headers, content, ended = bytearray(), bytearray(), list[bool]()

    def end_part() -> None:
        if len(parts) >= limit + _SPARE_FIELDS:
            raise too_many(limit)
        parts.append(_upload(bytes(headers), bytes(content)))
        headers.clear()
        content.clear()

    try:
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise FormParserError("its Content-Type names no boundary")
        MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: headers.extend(data[start:end].lower() + b":"),
                "on_header_value": lambda data, start, end: headers.extend(data[start:end]),
                "on_header_end": lambda: headers.extend(b"\n"),
                "on_part_data": lambda data, start, end: content.extend(memoryview(data)[start:end]),
                "on_part_end": end_part,
                "on_end": lambda: ended.append(True),
            },
        ).write(body)
        if not ended:
            raise FormParserError("it ends before its closing boundary")
        if not parts:
            raise RequestError(400, "The form holds no picture. Add one as a file, under any field name.")
        return [part for part in parts if part.is_file or formats.is_listed(part.data)] or parts[:1]
    except ValueError as error:
        raise RequestError(400, f"The multipart form cannot be read: {error}.") from None
    finally:
        # The parser refers to itself, so it and these two outlive the call.
        parts.clear()
        content.clear()


def _upload(headers: bytes, data: bytes) -> Upload:
    values = dict(line.partition(b":")[::2] for line in headers.split(b"\n"))
    options = parse_options_header(values.get(b"content-disposition"))[1]
    name = options.get(b"filename") or options.get(b"name", b"")
    return Upload(data, name.decode(errors="replace"), b"filename" in options)
