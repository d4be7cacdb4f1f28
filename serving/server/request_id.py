"""The ID that ties a request to its answer and to its line in the log, for any transport."""

import re
import uuid

HEADER = "x-request-id"  # in lower case, as gRPC's metadata must be
MAX_LENGTH = 128
_PLAIN = re.compile(rf"[ -~]{{1,{MAX_LENGTH}}}")


def taken_or_made(given: str | bytes | None) -> str:
    """The client's own ID if it is a short line of ASCII, which any header and log can carry."""
    text = given.strip() if isinstance(given, str) else ""
    return text if _PLAIN.fullmatch(text) else str(uuid.uuid4())
