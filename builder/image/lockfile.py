"""`torchcrate.lock`: the base, wheels and weights that every machine should use."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from torchcrate.builder import cache
from torchcrate.builder.errors import InputError
from torchcrate.builder.image.base.selection import Choice
from torchcrate.builder.image.types import Wheel
from torchcrate.builder.image.wheels import resolution
from torchcrate.builder.image.wheels.requirements import name_of
from torchcrate.builder.reference import Reference
from torchcrate.builder.settings.image import BaseSpec
from torchcrate.builder.text import read_text

_FORMAT_VERSION = 1
_ADD_PINS = "Run `torchcrate lock` with the same settings."


def base_key(spec: BaseSpec) -> str:
    return f"{spec.platform} {spec.base_image or 'default'}"


@dataclass(frozen=True)
class Lock:
    """Versions and hashes only: which index serves them is each machine's own affair."""

    bases: dict[str, Choice] = field(default_factory=dict)
    runtimes: dict[str, tuple[Wheel, ...]] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        if not path.exists():
            return None
        try:
            data = json.loads(read_text(path))
            if data["format_version"] > _FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {data['format_version']}, newer than {_FORMAT_VERSION}.",
                    "Upgrade torchcrate.",
                )
            lock = TypeAdapter(cls).validate_python(data)
            for choice in lock.bases.values():
                Reference.parse(choice.reference)  # it will stand in a Dockerfile
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(
                f"{path} is damaged: {' '.join(str(error).splitlines()[:2])}",
                "Restore it from version control, or delete it and run `torchcrate lock`.",
            ) from error
        return lock

    def write(self, path: Path) -> None:
        data = {"format_version": _FORMAT_VERSION, **asdict(self)}
        cache.write_atomically(path, json.dumps(data, indent=1, sort_keys=True) + "\n")

    def base(self, spec: BaseSpec) -> Choice:
        if (key := base_key(spec)) not in self.bases:
            raise InputError(f"The lock file pins no base for {key}.", _ADD_PINS)
        return self.bases[key]

    def user_versions(self, requirements: tuple[str, ...], python: str) -> dict[str, str]:
        """What is pinned for the sake of these requirements; for that Python, if there is a choice."""
        ending, names = resolution.key_ending(requirements), {name_of(text) for text in requirements}
        keys = [key + ending for key in self.runtimes if " + " not in key and key + ending in self.runtimes]
        if not keys:
            return {}
        key = max(keys, key=lambda key: f" python{python}" in key)
        runtime = self.runtimes[key.removesuffix(ending)]
        return {w.name: w.version for w in self.runtimes[key] if w.name in names or w not in runtime}

    def runtime(self, needs: resolution.Needs) -> tuple[Wheel, ...]:
        if str(needs) not in self.runtimes:
            raise InputError(f"The lock file pins no wheels for {needs}.", _ADD_PINS)
        for wheel in self.runtimes[str(needs)]:
            exporting = wheel.name in resolution.TORCH_PACKAGES and resolution.installed_version(wheel.name)
            if exporting and exporting != wheel.version.partition("+")[0]:
                raise InputError(
                    f"The lock file pins {wheel.name} {wheel.version}, and {exporting} exports the model.",
                    "Install the pinned version, or run `torchcrate lock --refresh`.",
                )
        return self.runtimes[str(needs)]
