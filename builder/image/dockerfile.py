"""Rendering `Dockerfile.template`, and the build context that goes with it."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

import torchcrate
from torchcrate.builder import cache
from torchcrate.builder.errors import InputError
from torchcrate.builder.image import tar
from torchcrate.builder.image.plan import Plan
from torchcrate.builder.image.types import Layer
from torchcrate.builder.text import read_text

BUNDLED = Path(torchcrate.__file__).with_name("Dockerfile.template")


@dataclass(frozen=True)
class Dockerfile:
    """`files` are the user's own, from the folder `files` beside their template, by path in the context."""

    text: str
    files: dict[str, Path]

    @property
    def key(self) -> str:
        files = {
            path: (cache.file_sha256(file), os.access(file, os.X_OK)) for path, file in self.files.items()
        }
        return cache.key_of(self.text, files)

    def split(self) -> tuple["Dockerfile", str]:
        """The stages before the last one, and the last one."""
        starts = [found.start() for found in re.finditer(r"(?im)^[ \t]*FROM\s", self.text)]
        at = starts[-1] if starts else 0
        return Dockerfile(self.text[:at], self.files), self.text[at:]

    def context_files(self, layers: Sequence[Layer] = ()) -> list[tar.Member]:
        return [
            tar.from_bytes("Dockerfile", self.text.encode()),
            *(tar.from_disk(path, file, os.access(file, os.X_OK)) for path, file in self.files.items()),
            *(file.under(f"layers/{layer.name}") for layer in layers for file in tar.members(layer.path)),
        ]

    def context(self, layers: Sequence[Layer] = ()) -> Iterator[bytes]:
        return tar.stream(self.context_files(layers), [f"layers/{layer.name}" for layer in layers])


def instructions(text: str) -> list[str]:
    """The lines that are neither blank nor comments."""
    return [line.strip() for line in text.splitlines() if line.strip()[:1] not in ("", "#")]


def quote(value: object) -> str:
    """One word of a Dockerfile, in which nothing is expanded."""
    return '"' + re.sub(r'[\\"$]', r"\\\g<0>", re.sub(r"[\r\n]", " ", str(value))) + '"'


def parse(template: Path | None) -> jinja2.Template:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters["quote"] = quote
    try:
        return environment.from_string(read_text(template or BUNDLED))
    except jinja2.TemplateSyntaxError as error:
        raise InputError(
            f"TEMPLATE={template or BUNDLED}, line {error.lineno}: {error.message}", "Mend the Jinja2 there."
        ) from error


def render(plan: Plan, template: Path | None) -> Dockerfile:
    try:
        text = parse(template).render(vars(plan))
    except (jinja2.TemplateError, TypeError) as error:
        raise InputError(
            f"TEMPLATE={template or BUNDLED}: {error}.", f"Its variables are {', '.join(vars(plan))}."
        ) from error
    if not template:
        return Dockerfile(text, {})
    own = sorted(file for file in (template.parent / "files").rglob("*") if file.is_file())
    return Dockerfile(text, {file.relative_to(template.parent).as_posix(): file for file in own})
