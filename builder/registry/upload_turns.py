"""How many uploads use the network at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition


class UploadTurns:
    """Uploads run side by side until one is cut off, and then take turns.

    A registry may limit an upload's time (GHCR: ten minutes), too short for a share of a slow link.
    """

    def __init__(self) -> None:
        self._changed = Condition()
        self._users = 0
        self._shared = True

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._shared or not self._users)
            self._users += 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    def stop_sharing(self) -> None:
        """Uploads in flight go on, and the next waits for all of them."""
        with self._changed:
            self._shared = False
