"""Failures of the runtime that get a sentence rather than a traceback."""


class ServingError(Exception):
    """The message names the cause and, where there is one, the remedy."""


class FolderError(ServingError):
    """The model folder is missing, damaged or too new."""


class DeviceError(ServingError):
    """The device that the model needs cannot be used."""
