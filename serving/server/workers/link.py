"""Messages between the model's process and one worker: pickles, over a socket that only those two hold."""

import pickle
import socket
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

Message = tuple[Any, ...]  # a name, and then its arguments
_LONGEST_DELAY_SECONDS = 0.25


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._outbox: deque[Message] = deque()
        self._wake = threading.Event()
        self._closed = False
        threading.Thread(target=self._write, name="link", daemon=True).start()

    def send(self, *message: Any, urgent: bool = True) -> None:
        """From any thread, in order, and without waiting. What is not urgent goes with the next that is."""
        self._outbox.append(message)
        if urgent:
            self._wake.set()

    def messages(self) -> Iterator[Message]:
        """Until the other process ends, which may be in the middle of one."""
        with self._connection, self._connection.makefile("rb") as stream:
            try:
                while True:
                    try:
                        messages = deque(pickle.load(stream))
                    except (EOFError, ConnectionError, pickle.UnpicklingError):
                        return
                    while messages:
                        yield messages.popleft()
            finally:
                self._closed = True

    def close(self) -> None:
        """From any thread. It ends `messages` in both processes."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _write(self) -> None:
        # After any failure, such as a lack of memory, nobody may go on waiting for a message.
        with closing(self), suppress(OSError), self._connection.makefile("wb") as stream:
            while not self._closed:
                self._wake.wait(_LONGEST_DELAY_SECONDS)
                self._wake.clear()
                if count := len(self._outbox):
                    # Protocol 5 writes an array from its own memory, and reads it into its final place.
                    pickle.dump([self._outbox.popleft() for _ in range(count)], stream, protocol=5)
                    stream.flush()
