"""What is known of torchvision's models without importing it. A test holds `zoo.json` to the real thing."""

import json
import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Published:
    """One of torchvision's weights: its file, and the side of the square that it was made for."""

    file: str
    size: int

    @property
    def path(self) -> Path:
        """Where torch.hub keeps the file."""
        default_home = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "torch")
        return Path(os.environ.get("TORCH_HOME", default_home), "hub", "checkpoints", self.file).expanduser()

    @property
    def hash_prefix(self) -> str:
        """torchvision ends a file's name with the start of its hash."""
        return Path(self.file).stem.rpartition("-")[2]


@dataclass(frozen=True)
class Architecture:
    task: str
    min_size: int
    default: str
    weights: dict[str, Published]

    @property
    def usual(self) -> str:
        """The weights whose recipe people train this architecture with."""
        plain = ("IMAGENET1K_V1", "IMAGENET1K_SWAG_LINEAR_V1")
        return next((name for name in plain if name in self.weights), self.default)


def _read() -> dict[str, Architecture]:
    rows = json.loads(Path(__file__).with_name("zoo.json").read_bytes())
    return {
        name: Architecture(task, min_size, default, {key: Published(*row) for key, row in weights.items()})
        for name, (task, min_size, default, weights) in rows.items()
    }


MODELS = _read()


def size_argument(name: str) -> str | None:
    """For a model that takes one size only, the builder's argument that sets it."""
    return {"vit": "image_size", "maxvit": "input_size"}.get(name.partition("_")[0])
