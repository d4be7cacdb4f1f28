"""Why a picture cannot be used. Imports no Pillow."""


class PictureError(Exception):
    """The bytes are no readable picture. The message says why, in a sentence."""


class LimitError(PictureError):
    """A picture is past a stated limit."""
