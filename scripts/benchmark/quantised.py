"""The int8 model. Its search takes minutes, so the benchmark keeps the result apart from torchcrate's cache.

That cache forgets a model when any of torchcrate's code changes, and this one only when the quantiser does.
"""

import json
import shutil
from pathlib import Path

from torchcrate.builder import cache
from torchcrate.builder.export import quantise
from torchcrate.builder.export.cached import export_model
from torchcrate.builder.settings.resolve import from_keywords
from torchcrate.serving.folder import ModelFolder

from .processes import HOME, scratch


def of(model: str, fp32: ModelFolder, photos: Path) -> tuple[ModelFolder, list[str]]:
    """On the runtime of `fp32`, and with what the gate found."""
    kept = place(fp32, photos)
    if not kept.exists():
        keywords = {"model": model, "format": "onnx", "device": "cpu", "runtime": fp32.info.runtime}
        made = export_model(from_keywords({**keywords, "precision": "int8", "calibrate": photos}).model)
        with scratch() as work:
            shutil.copytree(made.folder.path, work / "int8" / "model")
            (work / "int8" / "gate.json").write_text(json.dumps(made.report["int8"]))
            (work / "int8").rename(kept)
    agreement, layers, *_ = quantise.describe(json.loads((kept / "gate.json").read_text()))
    return ModelFolder.open(kept / "model"), [agreement, layers]


def place(fp32: ModelFolder, photos: Path) -> Path:
    files = [*Path(quantise.__file__).parent.glob("*.py"), *filter(Path.is_file, photos.rglob("*"))]
    info = fp32.info
    model = (info.weights.sha256, repr(info.recipe), info.runtime, info.versions)
    return HOME / f"int8-{cache.key_of(model, sorted(map(cache.file_sha256, files)))[:8]}"
