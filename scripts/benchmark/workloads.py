"""The models and pictures that servers are given, and the answers that they must give."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from torchcrate.builder.export.cached import CAT, export_model
from torchcrate.builder.settings.resolve import from_keywords
from torchcrate.serving.folder import ModelFolder

from .processes import REPOSITORY, Command, run

MODELS = Path(__file__).with_name("models.py")
NEAR_FREE, GLANCE = f"{MODELS}:near_free", f"{MODELS}:glance"
SMALL, LARGE = (500, 375), (4000, 3000)
SCORE_TOLERANCE = 0.01


@dataclass(frozen=True)
class Question:
    """A JPEG, and each class's score for it from torchvision's transforms and the plain model file."""

    picture: bytes
    scores: list[float]

    def is_right(self, body: bytes) -> bool:
        try:
            answer = json.loads(body)
            given = (answer[0] if isinstance(answer, list) else answer)["predictions"]
            # By class and by rank: near-equal classes may swap, and none may be missing.
            ranked = zip(given, sorted(self.scores, reverse=True)[:5], strict=True)
            gaps = [abs(p["score"] - want) for p, top in ranked for want in (top, self.scores[p["index"]])]
        except (ValueError, LookupError, TypeError):
            return False
        return all(gap <= SCORE_TOLERANCE for gap in gaps)


def exported(model: str, **settings: object) -> ModelFolder:
    return export_model(from_keywords({"model": model, **settings}).model).folder


def exporter(model: str) -> Callable[[str, int], ModelFolder]:
    """From a format and a batch size to the model's folder."""

    def export(format: str, batch_size: int) -> ModelFolder:
        return exported(
            model, format=format, batch_size=batch_size, device="cpu" if format == "onnx" else "gpu"
        )

    return export


def questions(model: ModelFolder, folder: Path, *sizes: tuple[int, int]) -> list[Question]:
    paths = [_picture(folder, size) for size in sizes]
    command: Command = [sys.executable, "-m", f"{__package__}.peers.classifier", model.path, *paths]
    scores = json.loads(run(command, folder, {"PYTHONPATH": str(REPOSITORY)}))
    return [Question(path.read_bytes(), row) for path, row in zip(paths, scores, strict=True)]


def _picture(folder: Path, size: tuple[int, int]) -> Path:
    """The bundled cat, with grain. Enlarged alone, it would be far quicker to decode than a photograph."""
    path = folder / f"cat-{size[0]}x{size[1]}.jpg"
    if not path.exists():
        with Image.open(CAT) as cat:
            pixels = np.asarray(cat.convert("RGB").resize(size, Image.Resampling.BICUBIC), np.int16)
        grain = np.random.default_rng(0).integers(-8, 9, (*size[::-1], 1), np.int16)
        Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return path
