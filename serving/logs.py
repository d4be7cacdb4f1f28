"""Logs on stderr: one JSON object per line, or plain lines on a terminal."""

import errno
import logging
import sys
import time
from collections import Counter
from datetime import UTC, datetime

import orjson

_log = logging.getLogger("torchcrate.serving")
_requests = _log.getChild("requests")
_QUIET_SECONDS = 60
_quiet_until: dict[str, float] = {}
_times: Counter[str] = Counter()


def event(name: str, level: int = logging.INFO, error: BaseException | None = None, **fields: object) -> None:
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        # Every request may fail so, and its traceback says nothing.
        seldom("out of file descriptors", effect=name, **fields)
    else:
        _log.log(level, name, exc_info=error, extra={"fields": fields})


def seldom(name: str, **fields: object) -> None:
    """A warning that clients can cause at any rate: at most one line per minute, with the count so far."""
    _times[name] += 1
    if (now := time.monotonic()) >= _quiet_until.get(name, now):
        _quiet_until[name] = now + _QUIET_SECONDS
        event(name, logging.WARNING, None, **fields, times=_times[name])


def request(level: int, **fields: object) -> None:
    _requests.log(level, "request", extra={"fields": fields})


def configure(level: str = "info", style: str = "auto") -> None:
    """Take over the process's logging, so that libraries' messages have the same form.

    `level` filters only the lines about requests. Those about starting and stopping are always written.
    """
    handler = logging.StreamHandler(sys.stderr)
    plain = style == "text" or (style == "auto" and sys.stderr.isatty())
    handler.setFormatter(_Text() if plain else _Json())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    _log.setLevel(logging.INFO)
    _requests.setLevel(level.upper())


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "fields", {"logger": record.name}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return orjson.dumps({key: _encodable(value) for key, value in entry.items()}, default=str).decode()


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = " ".join(f"{key}={value!r}" for key, value in getattr(record, "fields", {}).items())
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        line = f"{self.formatTime(record, '%H:%M:%S')} {level}{record.getMessage()} {fields}".rstrip()
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


def _encodable(value: object) -> object:
    """A path that is not UTF-8 arrives with surrogates, which JSON cannot hold."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
