"""Checks the server's token, for any transport."""

import base64
import hmac


def is_authorised(authorization: str, token: str | None) -> bool:
    if token is None:
        return True
    scheme, _, credentials = authorization.partition(" ")
    given = credentials.strip().encode(errors="replace")
    if scheme.lower() == "basic":
        try:
            given = base64.b64decode(given).partition(b":")[2]
        except ValueError:
            return False
    return scheme.lower() in ("bearer", "basic") and hmac.compare_digest(given, token.encode())
