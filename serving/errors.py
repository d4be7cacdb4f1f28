"""Failures of the runtime that get a sentence rather than a traceback."""


class ServingError(Exception):
    """The message names the cause and, where there is one, the remedy."""


class FolderError(ServingError):
    """The model folder is missing, damaged or too new."""


class DeviceError(ServingError):
    """The device that the model needs cannot be used."""


def last_line(error: BaseException) -> str:
    """The cause in one line. TorchScript puts its tracebacks first, and the cause last."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    return (lines[-1] if "TorchScript" in lines[0] else lines[0])[:400].rstrip(".")


class ConfigError(ServingError):
    """A setting of the server cannot be used."""


class RequestError(Exception):
    """One request fails, with this HTTP status. The client reads the message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
