"""The user's own code: a function or class that makes the model."""

import ast
import importlib.machinery
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources.base import Revisions, Source
from torchcrate.builder.sources.draft import Draft
from torchcrate.builder.sources.weights import existing_file

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
# A factory with a name like these says less about the model than its file's name does.
_GENERIC = re.compile(r"(?:(?:build|create|make|get|load)_?)?(?:model|net|network)?|factory|main", re.I)


@dataclass(frozen=True)
class Factory(Source):
    syntax = "file.py:factory, package.module:factory"
    runs_user_code = True
    where: Path | str  # a Python file, or the dotted name of a module
    attribute: str

    @classmethod
    def recognise(cls, text: str) -> Self | None:
        if file := existing_file(text):
            if file.suffix == ".py":
                raise InputError(
                    f"MODEL={text!r} does not say what in the file makes the model.",
                    f"Add the function or class: MODEL={text}:NAME.",
                )
            return None
        where, _, attribute = (part.strip() for part in text.removesuffix("()").rpartition(":"))
        if not re.fullmatch(_DOTTED, attribute):
            return None
        if not where.endswith(".py"):
            is_module = re.fullmatch(_DOTTED, where) and where.lower() not in ("hf", "torchvision")
            return cls(where, attribute) if is_module else None
        if file := existing_file(where):
            return cls(file, attribute)
        raise InputError(
            f"MODEL={text!r}: there is no such file (looked for {Path(where).absolute()}).", "Check the path."
        )

    @property
    def name(self) -> str:
        last = self.attribute.rpartition(".")[2]
        module = self.where.stem if isinstance(self.where, Path) else self.where.rpartition(".")[2]
        return module if _GENERIC.fullmatch(last) else last

    @property
    def input_path(self) -> Path | None:
        return self.where if isinstance(self.where, Path) else None

    def check(self, settings: ModelSettings) -> None:
        where = self.where
        if isinstance(where, Path):
            try:
                ast.parse(where.read_bytes(), str(where))
            except (SyntaxError, ValueError) as error:
                raise InputError(f"{where} is not valid Python: {error}.", "Correct the file.") from error
            return
        top = where.partition(".")[0]
        is_here = importlib.machinery.PathFinder.find_spec(top, [str(Path.cwd())])
        if not (is_here or importlib.util.find_spec(top)):
            raise InputError(
                f"MODEL names the module {where}, and there is no {top} in this folder or environment.",
                "Run from its folder, install it, or give its path: MODEL=path/file.py:factory.",
            )

    def load(self, settings: ModelSettings, revisions: Revisions) -> Draft:
        from torchcrate.builder.sources import user_code
        from torchcrate.builder.sources.from_factory import build
        from torchcrate.builder.sources.stored import read_stored

        code = build.imported(self.where)
        # Only now, so that a pickled model finds its classes.
        with user_code.as_main(code):
            stored = read_stored(self.weights(settings), settings, revisions)
        draft, head = build.draft(
            code, self.where, self.attribute, settings, stored.statements if stored else None
        )
        draft.hint = self.attribute
        return stored.into(draft, head) if stored else draft
