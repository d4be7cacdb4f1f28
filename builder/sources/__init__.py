"""The registry of sources. A source recognises a MODEL and loads it with its recipe, task and labels."""

import pkgutil
from pathlib import Path

from torchcrate.builder.errors import InputError, did_you_mean
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import recipes, weights
from torchcrate.builder.sources.base import Revisions, Source
from torchcrate.builder.sources.stated import files

# The first source that recognises a MODEL takes it.
SOURCES = (
    "torchcrate.builder.sources.from_torchvision:Torchvision",
    "torchcrate.builder.sources.from_timm:Timm",
    "torchcrate.builder.sources.from_factory:Factory",
    "torchcrate.builder.sources.from_transformers:Transformers",
    "torchcrate.builder.sources.from_ultralytics:UltralyticsCheckpoint",
    "torchcrate.builder.sources.from_ultralytics:UltralyticsScript",
    "torchcrate.builder.sources.from_pickle:PickledModule",
    "torchcrate.builder.sources.from_torchscript:TorchScriptFile",
)
_FILE_SUFFIXES = (".pt", ".pth", ".ts", ".py", ".ckpt")


def source_of(settings: ModelSettings) -> Source:
    kinds: list[type[Source]] = [pkgutil.resolve_name(name) for name in SOURCES]
    forms = f"{', '.join(kind.syntax for kind in kinds[:-1])}, or {kinds[-1].syntax}"
    if (text := settings.model) is None:
        raise InputError("MODEL is not set.", f"Set it to {forms}.")
    for kind in kinds:
        if source := kind.recognise(text):
            return source
    if ":" not in text and ("/" in text or Path(text).suffix in _FILE_SUFFIXES):
        raise InputError(
            f"MODEL={text!r}: there is no such file (looked for {Path(text).absolute()}).",
            f"Check the path, or give {forms}.",
        )
    near = did_you_mean(
        text.lower().rpartition(":")[2], (name for kind in kinds for name in kind.known_names())
    )
    raise InputError(f"Unknown model: MODEL={text!r}.", f"{near}Give {forms}.")


def identify(settings: ModelSettings, revisions: Revisions) -> dict[str, object]:
    """Refuse what cannot load, and give the source, weights and labels by content, for a cache key."""
    source = source_of(settings)
    chosen = source.weights(settings)
    is_stored = isinstance(chosen, weights.File) or isinstance(weights.parse(settings), weights.Hub)
    if settings.checkpoint_key and not is_stored:
        raise InputError("CHECKPOINT_KEY is set, and CHECKPOINT is not.", "Set both, or neither.")
    if settings.ignore_weights and not (is_stored or source.reads_own_weights):
        raise InputError("IGNORE_WEIGHTS is set, and CHECKPOINT is not.", "Set both, or neither.")
    source.check(settings)
    if settings.image_size:
        recipes.check_resize(settings, settings.image_size)
    return {
        "source": [type(source).__name__, source.fingerprint(settings, revisions)],
        "labels": files.fingerprint(settings),
        "weights": weights.fingerprint(chosen, revisions),
    }
