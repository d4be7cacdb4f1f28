"""The page for trying the model in a browser.

Its styles and scripts are sent inside the HTML. One response works under any path prefix, and can be the body
of a 401.
"""

import base64
import functools
import hashlib
from importlib import resources

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.types import Scope

from torchcrate.serving.server.service import Service

# Joined into one module, in this order.
_SCRIPTS = ("elements.js", "server.js", "pictures.js", "boxes.js", "answers.js", "main.js")


async def show(service: Service, request: Request) -> Response:
    """A page for trying the model in a browser"""
    return _response(200)


def is_opened_in_browser(scope: Scope) -> bool:
    wants_html = "text/html" in Headers(scope=scope).get("accept", "")
    return wants_html and (scope["method"], scope["path"]) == ("GET", "/")


def asking_for_token() -> Response:
    """The same page, which holds nothing about the model, and asks for the token by itself.

    With a `Basic` challenge, a browser would hide it behind a login prompt that explains nothing.
    """
    response = _response(401)
    response.headers["WWW-Authenticate"] = 'Bearer realm="torchcrate"'
    return response


def _response(status: int) -> Response:
    html, policy = _html_and_policy()
    return HTMLResponse(html, status, {"Content-Security-Policy": policy})


@functools.cache
def _html_and_policy() -> tuple[str, str]:
    def read(name: str) -> str:
        return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")

    def allowed(source: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"

    style, script = read("style.css"), "\n".join(map(read, _SCRIPTS))
    html = read("index.html").replace("/* styles */", style).replace("/* scripts */", script)
    return html, (
        f"default-src 'none'; script-src {allowed(script)}; style-src {allowed(style)}; img-src data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
