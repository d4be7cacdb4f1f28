"""The one way to run another program: quiet on success, its own words on failure."""

import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from os import environ
from pathlib import Path

from torchcrate.builder.errors import StepError
from torchcrate.builder.parallel import stop_if_cancelled
from torchcrate.builder.progress import log

_URL_PASSWORD = re.compile(r"(?<=://)[^/\s@]+@")
_PRIVATE_KEY = re.compile(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*")


def redact(text: str) -> str:
    return _PRIVATE_KEY.sub("***", _URL_PASSWORD.sub("***@", text))


def run(
    command: Sequence[str | Path],
    *,
    problem: str,
    remedy: str = "",
    stdin: str = "",
    env: Mapping[str, str] | None = None,
    check: bool = True,
) -> subprocess.CompletedProcess[str]:
    """Run without a shell. `env` is added to the environment; `problem` opens the error."""
    words = [str(word) for word in command]
    log.debug("$ %s", redact(shlex.join(words)))
    try:
        result = _finished(words, stdin, {**environ, **(env or {})})
    except OSError as error:
        raise StepError(f"{problem}: cannot run {words[0]} ({error.strerror}).", remedy) from error
    if check and result.returncode != 0:
        said = "\n".join((result.stderr.strip() or result.stdout.strip()).splitlines()[-20:])
        raise StepError(f"{problem}:\n{redact(said)}", remedy)
    return result


def _finished(words: list[str], stdin: str, env: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    """Unlike `subprocess.run`, it also ends the program when this thread's job is cancelled."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        words, stdin=pipe, stdout=pipe, stderr=pipe, encoding="utf-8", errors="replace", env=env
    ) as program:
        try:
            while True:
                # Input cannot be taken up again after a timeout.
                with suppress(subprocess.TimeoutExpired):
                    output = program.communicate(stdin, timeout=None if stdin else 0.2)
                    return subprocess.CompletedProcess(words, program.returncode, *output)
                stop_if_cancelled()
        finally:
            program.kill()
