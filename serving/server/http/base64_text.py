"""A picture's bytes from base64, in the spellings that clients use."""

import binascii
import re

_STANDARD = bytes.maketrans(b"-_", b"+/")
_DATA_URL = re.compile(rb"data:[^,]{0,200};base64,", re.IGNORECASE)
_URL = re.compile(r"\s*[a-z][a-z0-9+.-]{0,20}:(//|https?://)", re.IGNORECASE)
_BYTES_REPR = re.compile(r"\s*(data:[^,]{0,200},)?b['\"]")
_STRAY = re.compile(rb"[^A-Za-z0-9+/]")
_LINE_WIDTHS = (60, 64, 72, 76)  # of Ruby, OpenSSL, uuencode and MIME

NO_URLS = "The server fetches no URLs. Download the picture yourself, and send its bytes as base64."


def decoded(text: str) -> bytes:
    """Raises ValueError, with the cause and the remedy."""
    if _URL.match(text):
        raise ValueError(NO_URLS)
    if _BYTES_REPR.match(text):
        raise ValueError(
            "The base64 is wrapped in b'...', which is what Python's str() makes of bytes. "
            "Send base64.b64encode(data).decode()."
        )
    if not text.isascii():
        raise _not_base64("a character that is not ASCII")
    data = text.encode().strip()
    if prefix := _DATA_URL.match(data):
        data = data[prefix.end() :].lstrip()
    if b" " in data and not _is_wrapped(data):
        # Skipping such a space would shift every later bit, and a JPEG might still decode.
        raise _not_base64("spaces, which URL decoding may have made of its + signs")
    data = data.translate(_STANDARD, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except binascii.Error:
        if stray := _STRAY.search(data):
            raise _not_base64(repr(stray[0].decode())) from None
        raise ValueError("The base64 is cut short. Send all of it.") from None


def _is_wrapped(data: bytes) -> bool:
    """Whether white space comes only between full lines, as when a shell has joined them."""
    patterns = (rb"(?:\S{%d}\s++)*+\S{0,%d}" % (width, width) for width in _LINE_WIDTHS)
    return any(re.fullmatch(pattern, data) for pattern in patterns)


def _not_base64(found: str) -> ValueError:
    return ValueError(
        f"The picture is not base64: it holds {found}. Encode the file's content, not its name, in one piece."
    )
