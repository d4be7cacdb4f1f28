"""Failures of the runtime that get a sentence rather than a traceback."""

import re
from typing import Self

CLIENT_LEFT = 499  # nginx's status for a request whose client has gone
# After TorchScript's last marked line come a few more of source, then the exception, which is not indented.
_SCRIPT_CAUSE = re.compile(r".*<--- HERE\n.*?^([\w.]+: [^\n]*)", re.DOTALL | re.MULTILINE)


class ServingError(Exception):
    """The message names the cause and, where there is one, the remedy."""


class FolderError(ServingError):
    """The model folder is missing, damaged or too new."""


class HookError(ServingError):
    """The user's hook failed. The message begins with its file and line."""


class DeviceError(ServingError):
    """The device that the model needs cannot be used."""


class ConfigError(ServingError):
    """A setting of the server cannot be used."""


def last_line(error: BaseException) -> str:
    """The cause in one line. TorchScript puts tracebacks before it, and CUDA puts hints after it."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    cause = lines[0]
    if "TorchScript" in cause:
        found = _SCRIPT_CAUSE.match(str(error))
        cause = found[1].strip() if found else lines[-1]
    return cause[:400].rstrip(".")


class RequestError(Exception):
    """One request fails. The client reads the message; any transport maps the status, which is HTTP's."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def __reduce__(self) -> tuple[type[Self], tuple[int, str]]:
        return type(self), (self.status, str(self))

    def without_frames(self) -> Self:
        """A traceback keeps its frames' arrays, often in a cycle that lasts until a garbage collection."""
        self.__context__ = self.__cause__ = None
        return self.with_traceback(None)
