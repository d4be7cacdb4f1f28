"""Before any slow work: refuse what cannot load, and say what the loaded model depends on."""

import ast
import importlib.machinery
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchcrate.builder import cache
from torchcrate.builder.errors import InputError
from torchcrate.builder.model import hub
from torchcrate.builder.model.checkpoint.kinds import kind_of
from torchcrate.builder.model.labels import read_labels
from torchcrate.builder.model.sources import recipes, spec, zoo
from torchcrate.builder.settings.fields import size_text
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.serving.folder import INFO_FILE

_WEIGHT_ARGUMENTS = {"weights", "weights_backbone", "pretrained", "pretrained_backbone", "checkpoint_path"}


def identify(settings: ModelSettings, revisions: Mapping[str, str]) -> dict[str, Any]:
    """The source, weights and labels by content, for a cache key.

    It cannot say what the user's code will make: see `runs_user_code`.
    """
    source = spec.source_of(settings)
    weights = spec.weights_of(settings, source)
    _check_arguments(settings, source, weights)
    if isinstance(source, spec.Torchvision):
        _check_size(settings, source.name, weights)
    if settings.image_size:
        recipes.check_resize(settings, settings.image_size)
    return {
        "source": _source(source, settings),
        "labels": read_labels(settings.labels) if settings.labels else None,
        "weights": _weights(weights, source, revisions),
    }


def runs_user_code(settings: ModelSettings) -> bool:
    """A factory or a pickle can consult anything, so only running it shows which model it gives."""
    return settings.allow_pickle or isinstance(spec.source_of(settings), spec.Factory)


def _check_arguments(settings: ModelSettings, source: spec.Source, weights: spec.WeightsSpec) -> None:
    is_stored = isinstance(weights, spec.File) or (settings.weights and isinstance(weights, spec.Hub))
    if settings.checkpoint_key and not is_stored:
        raise InputError("CHECKPOINT_KEY is set, and CHECKPOINT is not.", "Set both, or neither.")
    if settings.model_args and isinstance(source, spec.Scripted):
        raise InputError("A TorchScript file takes no MODEL_ARGS.", "Leave MODEL_ARGS out.")
    clashes = _WEIGHT_ARGUMENTS.intersection(settings.model_args or {})
    if clashes and isinstance(source, spec.Torchvision | spec.Timm):
        raise InputError(f"MODEL_ARGS cannot set {min(clashes)}.", "Use WEIGHTS or CHECKPOINT instead.")


def _check_size(settings: ModelSettings, name: str, weights: spec.WeightsSpec) -> None:
    architecture = zoo.MODELS[name]
    named = weights.name if isinstance(weights, spec.Named) else architecture.usual
    native = architecture.weights[named].size
    size = settings.image_size or (native, native)
    argument = zoo.size_argument(name)
    # Other weights may have been trained at another size, which only loading them shows.
    is_known = isinstance(weights, spec.Named | spec.Random) and argument not in (settings.model_args or {})
    if argument and is_known and size != (native, native):
        raise InputError(
            f"{name} cannot take IMAGE_SIZE={size_text(size)}: it is built for one size.",
            f"Use IMAGE_SIZE={native}.",
        )
    if min(size) < architecture.min_size:
        raise InputError(
            f"{name} cannot take IMAGE_SIZE={size_text(size)}: it is too small.",
            f"Use IMAGE_SIZE={architecture.min_size} or more; it was made for {native}.",
        )
    if not argument:
        recipes.check_resize(settings, size)


def _source(source: spec.Source, settings: ModelSettings) -> list[Any]:
    match source:
        case spec.Torchvision(name):
            return ["torchvision", name]
        case spec.Timm(name):
            if (timm := importlib.util.find_spec("timm")) is None or timm.origin is None:
                raise InputError(
                    f"MODEL={settings.model} needs timm, which is not installed.",
                    "Install it with `pip install 'torchcrate[timm]'`.",
                )
            return ["timm", name, cache.file_sha256(Path(timm.origin).with_name("version.py"))]
        case spec.Scripted(path):
            if kind_of(path) != "torchscript":
                raise InputError(
                    f"MODEL={settings.model!r} is not a TorchScript file.",
                    f"If it holds weights, name the architecture too: MODEL=resnet50 CHECKPOINT={path}.",
                )
            info = path.with_name(INFO_FILE)
            return ["torchscript", [cache.file_sha256(file) for file in (path, info) if file.is_file()]]
        case spec.Factory(where, attribute):
            _check_code(where)
            return ["factory", str(where), attribute]


def _check_code(where: Path | str) -> None:
    if isinstance(where, Path):
        try:
            ast.parse(where.read_bytes(), str(where))
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{where} is not valid Python: {error}.", "Correct the file.") from error
        return
    top = where.partition(".")[0]
    found = importlib.machinery.PathFinder.find_spec(top, [str(Path.cwd())]) or importlib.util.find_spec(top)
    if found is None:
        raise InputError(
            f"MODEL names the module {where}, and there is no {top} in this folder or this environment.",
            "Run from the folder that holds it, install it, or give its path: MODEL=path/file.py:factory.",
        )


def _weights(weights: spec.WeightsSpec, source: spec.Source, revisions: Mapping[str, str]) -> list[Any]:
    match weights, source:
        case spec.File(path), _:
            if kind_of(path) is None:
                raise InputError(
                    f"CHECKPOINT={path} is not a checkpoint, or was cut short.",
                    "Give a whole file from torch.save or safetensors. For Git LFS, run `git lfs pull`.",
                )
            return ["file", cache.file_sha256(path)]
        case spec.Hub(repo, revision, sha256), _:
            return ["hub", repo, hub.commit_of(repo, revision, revisions), sha256]
        case spec.Named(name), spec.Torchvision(model):
            published = zoo.MODELS[model].weights[name]
            found = cache.file_sha256(published.path) if published.path.is_file() else None
            # A file that is yet to be downloaded will be the published one.
            return [
                "torchvision",
                published.file,
                found if found and not published.is_named_for(found) else None,
            ]
        case spec.Own(), spec.Timm():
            # Only timm knows the repository, and it is slow to import.
            return ["timm", dict(revisions), hub.generation()]
    return [type(weights).__name__]
