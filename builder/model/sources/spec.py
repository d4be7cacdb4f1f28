"""What MODEL and WEIGHTS mean. Imports no torch, so a mistake is refused at once."""

import re
from dataclasses import dataclass
from pathlib import Path

from torchcrate.builder.errors import InputError, did_you_mean
from torchcrate.builder.model.sources import zoo
from torchcrate.builder.settings.model import ModelSettings

_FORMS = "a torchvision name such as resnet50, timm:NAME, file.py:factory, package.module:factory"
_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_HUB = re.compile(r"hf:(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\w[\w./-]*))?", re.ASCII | re.I)


@dataclass(frozen=True)
class Torchvision:
    name: str


@dataclass(frozen=True)
class Timm:
    name: str


@dataclass(frozen=True)
class Factory:
    """`where` is a Python file, or the dotted name of a module."""

    where: Path | str
    attribute: str


@dataclass(frozen=True)
class Scripted:
    path: Path


Source = Torchvision | Timm | Factory | Scripted


@dataclass(frozen=True)
class Random:
    pass


@dataclass(frozen=True)
class Named:
    """One of torchvision's own weights."""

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

# Apache-2.0, more accurate than torchvision's first weights, and they load strictly into its classes.
DEFAULT_WEIGHTS = {
    "resnet18": Hub(
        "timm/resnet18.a1_in1k",
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
    "resnet50": Hub(
        "timm/resnet50.a1_in1k",
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    ),
}


def source_of(settings: ModelSettings) -> Source:
    text = settings.model
    if text is None:
        raise InputError("MODEL is not set.", f"Set it to {_FORMS}, or a TorchScript file.")
    if name := _zoo_name(text):
        return Torchvision(name)
    if match := re.fullmatch(r"timm[:/]\s*([\w.-]+)", text, re.ASCII | re.I):
        return Timm(match[1].lower())
    if file := _existing_file(text):
        if file.suffix == ".py":
            raise InputError(
                f"MODEL={text!r} does not say what in the file makes the model.",
                f"Add the function or class: MODEL={text}:NAME.",
            )
        return Scripted(file)
    where, _, attribute = (part.strip() for part in text.removesuffix("()").rpartition(":"))
    if re.fullmatch(_DOTTED, attribute):
        if where.endswith(".py"):
            return Factory(_existing_file(where) or _no_such_file(text, where), attribute)
        if re.fullmatch(_DOTTED, where) and where.lower() not in ("hf", "torchvision"):
            return Factory(where, attribute)
    if ":" not in text and ("/" in text or Path(text).suffix in (".pt", ".pth", ".ts", ".py", ".ckpt")):
        _no_such_file(text, text)
    near = did_you_mean(text.lower().rpartition(":")[2], zoo.MODELS)
    raise InputError(f"Unknown model: MODEL={text!r}.", f"{near}Give {_FORMS}, or a TorchScript file.")


def _zoo_name(text: str) -> str | None:
    """`ResNet-50` and `torchvision:resnet50` are resnet50. Between digits a separator counts: 1_6gf, 16gf."""

    def letters(name: str) -> str:
        return re.sub(r"[\s_/-]", "", re.sub(r"(?<=\d)[\s_/-](?=\d)", ".", name.lower()))

    wanted = letters(text).removeprefix("torchvision:")
    return next((name for name in zoo.MODELS if letters(name) == wanted), None)


def _existing_file(text: str) -> Path | None:
    try:
        path = Path(text).expanduser()
        return path if path.is_file() else None
    except (OSError, RuntimeError, ValueError):
        return None


def _no_such_file(model: str, path: str) -> Path:
    raise InputError(
        f"MODEL={model!r}: there is no such file (looked for {Path(path).absolute()}).",
        f"Check the path, or give {_FORMS}.",
    )


def weights_of(settings: ModelSettings, source: Source | None) -> WeightsSpec:
    """`source` is None for a module that is already in memory."""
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
        return Own() if isinstance(source, Scripted) else Random()
    if text and text.lower().startswith("hf:"):
        if not (match := _HUB.fullmatch(text)) or re.search(r"\.\.|--", text):
            raise InputError(
                f"WEIGHTS={text!r} names no Hugging Face repository.",
                "Give hf:OWNER/REPO or hf:OWNER/REPO@REVISION, such as hf:timm/resnet50.a1_in1k.",
            )
        return Hub(match["repo"], match["revision"])
    if text and _existing_file(text):
        raise InputError(f"WEIGHTS={text!r} is a file.", f"Give your own weights as CHECKPOINT={text}.")
    if isinstance(source, Torchvision):
        if text is None and source.name in DEFAULT_WEIGHTS:
            return DEFAULT_WEIGHTS[source.name]
        return _named(source.name, text or "DEFAULT")
    if text and text.upper() != "DEFAULT":
        tag = " timm's weights are part of the name, as in timm:resnet50.a1_in1k."
        raise InputError(
            f"WEIGHTS={text!r}: only torchvision's models have named weights.",
            "Give hf:OWNER/REPO or none, or set CHECKPOINT." + (tag if isinstance(source, Timm) else ""),
        )
    return Own()


def _named(model: str, text: str) -> Named:
    architecture = zoo.MODELS[model]
    name = text.upper().removeprefix(f"{model.upper()}_WEIGHTS.")
    if name == "DEFAULT":
        return Named(architecture.default)
    if name not in architecture.weights:
        raise InputError(
            f"WEIGHTS={text!r}: {model} has no such weights.",
            f"Choose {', '.join(architecture.weights)}, DEFAULT, hf:OWNER/REPO or none, or set CHECKPOINT.",
        )
    return Named(name)
