"""The user's requirements file: reading it, and finding its lines behind a failed resolution."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.process import redact
from torchcrate.builder.text import read_text

_COMMENT = re.compile(r"(^|\s)#.*")
_INCLUDE = re.compile(r"(?:-r|--requirement[=\s])\s*(.+)")
_FROM_AN_INDEX = "Publish a wheel of it on an index, and give its name and version."
# The first that matches a line gives the cause and the remedy.
_REFUSED = {
    r"(-i|--(extra-)?index-url|-f|--find-links|--trusted-host|--no-index)": (
        "names an index, which is each machine's own affair",
        "Remove the line. Set PACKAGE_INDEX, or put the option into pip's configuration.",
    ),
    r".*--(hash|require-hashes)\b": (
        "has hashes, which would not be checked",
        "Give the file without hashes. `torchcrate lock` pins the hash of every wheel.",
    ),
    r"(-c|--constraint)": ("names a constraints file", "Put its bounds on the requirements themselves."),
    r"(-e|--editable|[./~]|.*(://|@|\.whl$|\.tar\.gz$|\.zip$))": (
        "names a path or an address, which cannot be locked",
        _FROM_AN_INDEX,
    ),
    r"-": ("has an option that torchcrate does not take", "Remove it."),
}


class UnresolvedError(StepError):
    """The message is the resolver's."""


def read(path: Path | None) -> tuple[str, ...]:
    """Sorted and in one spelling, so that neither a comment nor the order changes an image."""
    return tuple(sorted({text for text, _ in _lines(path, ())})) if path else ()


def name_of(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


@contextmanager
def blamed(path: Path | None) -> Iterator[None]:
    """Add the lines that the resolver's message speaks of."""
    try:
        yield
    except UnresolvedError as error:
        lines = list(_lines(path, ())) if path else []
        words = set(re.findall(r"[a-z0-9]+(?:-[a-z0-9]+)*", error.problem.lower()))
        named = [line for line in lines if name_of(line[0]) in words] or lines
        shown = "".join(f"\n  {place}: {text}" for text, place in named)
        raise StepError(
            f"{error.problem}{shown}",
            "Check the names, and loosen the versions. Each package needs a wheel on the index "
            "(PACKAGE_INDEX) for the image's Python and platform, and must suit the runtime's packages.",
        ) from error


def _lines(path: Path, including: tuple[Path, ...]) -> Iterator[tuple[str, str]]:
    """Each requirement with its `file:line`."""
    held, start = "", 1
    for number, raw in enumerate([*read_text(path, 1 << 20).split("\n"), ""], 1):
        start = start if held else number
        held += _COMMENT.sub("", raw).rstrip()
        if held.endswith("\\"):
            held = held[:-1]
            continue
        line, held, place = held.strip(), "", f"{path}:{start}"
        if included := _INCLUDE.fullmatch(line):
            other, chain = path.parent / included[1].strip("'\""), (*including, path.resolve())
            if not other.is_file() or other.resolve() in chain:
                why = "which includes this file in turn" if other.is_file() else "which is no file"
                raise InputError(f"{place} includes {redact(included[1])}, {why}.", "Correct that line.")
            yield from _lines(other, chain)
        elif line:
            yield spelled(line, place), place


def spelled(line: str, place: str) -> str:
    """Raises InputError for anything but a package on an index."""
    for pattern, (cause, remedy) in _REFUSED.items():
        if re.match(pattern, line):
            raise InputError(f"{place} {cause}: {redact(line)[:100]}", remedy)
    try:
        requirement = Requirement(line)
    except InvalidRequirement as error:
        raise InputError(
            f"{place} is not a requirement: {line[:100]}", "Give one package a line, such as shapely>=2."
        ) from error
    requirement.name = canonicalize_name(requirement.name)
    if requirement.name == "torchcrate":
        raise InputError(f"{place} names torchcrate, whose server is in every image.", "Remove that line.")
    return str(requirement)
