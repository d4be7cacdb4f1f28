"""SERVER_ENV: the variables of the server's container, checked as the server will read them."""

import json
import re

from torchcrate.builder.errors import did_you_mean
from torchcrate.builder.process import redact
from torchcrate.serving.errors import ConfigError
from torchcrate.serving.server.config import Config

Variables = tuple[tuple[str, str], ...]

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_NEXT_VARIABLE = re.compile(r",\s*(?=[A-Z_][A-Z0-9_]*=)")
_PERHAPS_A_VARIABLE = re.compile(rf"[,;\s]{_NAME}=")
_SECRET_NAME = re.compile(
    r"(?:TOKEN|SECRET|PASSWORD|PASSWD|(?:API|ACCESS|PRIVATE|SECRET)_?KEY)(?![A-Z0-9_])", re.IGNORECASE
)
_SYNTAX = "Give KEY=VALUE[,KEY=VALUE], such as TORCHCRATE_MAX_QUEUE=32,TORCHCRATE_LOG_LEVEL=debug."
_SET_ELSEWHERE = {
    "TORCHCRATE_TOKEN": "would be in clear in the manifests. Name its Secret in TOKEN_SECRET.",
    "TORCHCRATE_DEVICE": "follows the pod's GPUs. Set GPUS instead.",
    "NVIDIA_VISIBLE_DEVICES": "is the device plugin's to set. Use GPUS and GPU_RESOURCE.",
    "PYTHONPATH": "is how the image finds the server. Leave it out.",
}
_EVERY_ADDRESS = ("0.0.0.0", "::")
# The pod is not root, so it may be unable to open a lower one.
_FIRST_PORT = 1024


def parse(value: object) -> Variables:
    """Sorted, so that their order does not change the manifests."""
    variables: dict[str, str] = {}
    for name, text in _pairs(value):
        _check(name, text)
        if variables.setdefault(name, text) != text:
            raise ValueError(f"{name} has two values. Give one.")
    try:
        config = Config.read(variables)
    except ConfigError as error:
        raise ValueError(str(error)) from None
    if config.host not in _EVERY_ADDRESS:
        raise ValueError("The probes and the Service need TORCHCRATE_HOST to be 0.0.0.0, or :: for IPv6.")
    return tuple(sorted(variables.items()))


def conceal(text: str) -> str:
    """Settings are echoed before they are checked, and again when they are refused."""
    found = _SECRET_NAME.search(text)
    return f"{text[: found.end()]}=***" if found else text


def _pairs(value: object) -> list[tuple[str, str]]:
    if isinstance(value, str) and value.startswith("{"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(f"It is not JSON. {_SYNTAX}") from None
    if isinstance(value, dict):
        if not all(type(text) in (str, int) for text in value.values()):
            raise ValueError('Give each variable\'s value as text, such as "default,cuda-graphs".')
        return [(str(name), str(text)) for name, text in value.items()]
    items = value if isinstance(value, list | tuple) else _NEXT_VARIABLE.split(str(value).strip(", "))
    pairs = []
    for item in items:
        name, equals, text = str(item).partition("=")
        if not equals:
            raise ValueError(_SYNTAX)
        if isinstance(value, str) and _PERHAPS_A_VARIABLE.search(text):
            raise ValueError(
                f"It is not clear where the value of {name} ends. Put a comma before each upper-case name, "
                """or give JSON, such as '{"NAME": "a=1,b=2"}'."""
            )
        pairs.append((name, text))
    return pairs


def _check(name: str, text: str) -> None:
    known = Config.variables()
    if not re.fullmatch(_NAME, name):
        raise ValueError(f"A variable's name has only letters, digits and '_'. {_SYNTAX}")
    if name in _SET_ELSEWHERE:
        raise ValueError(f"{name} {_SET_ELSEWHERE[name]}")
    if _SECRET_NAME.search(name) or redact(text) != text:
        raise ValueError(
            f"{name} looks like a secret, and would be in clear in the manifests. "
            "Take it from a Secret with KUBE_PATCH and `secretKeyRef`."
        )
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError(f"The value of {name} is not text.")
    if name not in known:
        if name.upper().startswith("TORCHCRATE_") or f"TORCHCRATE_{name.upper()}" in known:
            short = name.upper().removeprefix("TORCHCRATE_")
            near = did_you_mean(f"TORCHCRATE_{short}", known)
            raise ValueError(f"The server has no variable {name}. {near}docs/serving.md lists them.")
    elif not text.strip():
        raise ValueError(f"{name} is empty. Give it a value, or leave it out.")
    elif name.endswith("_PORT") and not (text.isdecimal() and int(text) >= _FIRST_PORT):
        raise ValueError(f"Give {name} a port from {_FIRST_PORT} to 65535.")
