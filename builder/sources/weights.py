"""What WEIGHTS and CHECKPOINT mean. Imports no torch, so a mistake is refused at once."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torchcrate.builder import cache
from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import hub
from torchcrate.builder.sources.checkpoint.kinds import kind_of

_HUB = re.compile(r"hf:(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?", re.ASCII | re.I)


@dataclass(frozen=True)
class Random:
    pass


@dataclass(frozen=True)
class Named:
    """Weights that the source's library publishes under this name."""

    name: str


@dataclass(frozen=True)
class Hub:
    repo: str
    revision: str | None = None
    sha256: str | None = None


@dataclass(frozen=True)
class File:
    path: Path


@dataclass(frozen=True)
class Own:
    """Whatever the source brings: timm's pretrained weights, or those of a factory or TorchScript file."""


WeightsSpec = Random | Named | Hub | File | Own


def existing_file(text: str) -> Path | None:
    try:
        path = Path(text).expanduser()
        return path if path.is_file() else None
    except (OSError, RuntimeError, ValueError):
        return None


def parse(settings: ModelSettings) -> WeightsSpec | None:
    """The forms that all sources share; None if WEIGHTS is unset or a name, which only a source can read."""
    text = settings.weights
    is_none = text is not None and text.lower() in ("none", "random")
    if settings.checkpoint:
        if text and not is_none:
            raise InputError(
                f"WEIGHTS={text!r} and CHECKPOINT={settings.checkpoint} both give the weights.",
                "Leave one out. RESIZE, MEAN, STD and INTERPOLATION set a checkpoint's recipe.",
            )
        return File(settings.checkpoint)
    if is_none:
        return Random()
    if text and text.lower().startswith("hf:"):
        return on_hub(text, "WEIGHTS", "hf:timm/resnet50.a1_in1k")
    if text and existing_file(text):
        raise InputError(f"WEIGHTS={text!r} is a file.", f"Give your own weights as CHECKPOINT={text}.")
    return None


def on_hub(text: str, setting: str, example: str) -> Hub:
    if not (match := _HUB.fullmatch(text)) or re.search(r"\.\.|--", text):
        raise InputError(
            f"{setting}={text!r} names no Hugging Face repository.",
            f"Give hf:OWNER/REPO or hf:OWNER/REPO@REVISION, such as {example}.",
        )
    return Hub(match["repo"], match["revision"])


def own(settings: ModelSettings, hint: str = "") -> Own:
    """For a source that has no named weights."""
    if settings.weights and settings.weights.upper() != "DEFAULT":
        raise InputError(
            f"WEIGHTS={settings.weights!r}: only torchvision's models have named weights.",
            f"Give hf:OWNER/REPO or none, or set CHECKPOINT. {hint}".strip(),
        )
    return Own()


def fingerprint(weights: WeightsSpec, revisions: Mapping[str, str]) -> list[object]:
    match weights:
        case File(path):
            if kind_of(path) is None:
                raise InputError(
                    f"CHECKPOINT={path} is not a checkpoint, or was cut short.",
                    "Give a whole file from torch.save or safetensors. For Git LFS, run `git lfs pull`.",
                )
            return ["file", cache.file_sha256(path)]
        case Hub(repo, revision, sha256):
            return ["hub", repo, hub.commit_of(repo, revision, revisions), sha256]
    return [repr(weights)]
