"""The files of a saved model, in a folder or on Hugging Face. Imports neither torch nor transformers."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchcrate.builder.errors import InputError
from torchcrate.builder.sources import hub
from torchcrate.builder.sources.from_transformers.architectures import task_of

CONFIG, ADAPTER = "config.json", "adapter_config.json"
PROCESSORS = ("preprocessor_config.json", "processor_config.json")
# In the order in which transformers looks for them.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SAVE = "Save both with save_pretrained into one folder, and give that as MODEL."

# A file by its name, or None if there is none.
Find = Callable[[str], Path | None]


@dataclass(frozen=True)
class Files:
    title: str  # for messages
    folder: Path
    names: tuple[str, ...]  # every file that transformers reads
    config: dict[str, Any]
    source: str = "checkpoint"
    licence: str | None = None


def in_folder(folder: Path, with_code: bool) -> Files:
    return _gathered(
        str(folder), lambda name: folder / name if (folder / name).is_file() else None, with_code
    )


def on_hub(repo: str, commit: str, with_code: bool) -> Files:
    """Downloads only what is read, so transformers itself is given a local folder."""
    names = hub.file_names(repo, commit)
    found = _gathered(
        f"hf:{repo}", lambda name: hub.file(repo, commit, name) if name in names else None, with_code
    )
    for name in names if with_code else ():
        if name.endswith(".py"):
            hub.file(repo, commit, name)
    return replace(found, source=f"hf:{repo}@{commit}", licence=hub.licence_of(repo, commit))


def _gathered(title: str, find: Find, with_code: bool) -> Files:
    if find(ADAPTER):
        raise InputError(
            f"{title} holds a PEFT adapter, which is not a whole model.",
            f"Merge it with merge_and_unload(), and load its image processor. {_SAVE}",
        )
    if (path := find(CONFIG)) is None:
        raise InputError(
            f"{title} has no {CONFIG}, so it is not a transformers model.",
            f"If it holds only weights, name their architecture as MODEL, and use WEIGHTS={title}.",
        )
    config = _object(path, title)
    if "pretrained_cfg" in config or "architecture" in config:
        setting = f"WEIGHTS={title}" if title.startswith("hf:") else "its weights file as CHECKPOINT"
        raise InputError(
            f"{title} is one of timm's models.",
            f"Use MODEL=timm:{config.get('architecture', 'NAME')} with {setting}.",
        )
    task_of(config, title)  # before the weights are downloaded
    _refuse_other_origins(title, config, with_code)
    if config.get("quantization_config"):
        raise InputError(f"{title} is quantised by another library.", "Give the model as it was before that.")
    if not (processors := {name: _object(file, title) for name in PROCESSORS if (file := find(name))}):
        raise InputError(
            f"{title} has no {PROCESSORS[0]}, so nothing says how its pictures are prepared.",
            f"Load the model and the image processor that it was trained with. {_SAVE}",
        )
    for processor in processors.values():
        _refuse_other_origins(title, processor.get("image_processor", processor), with_code)
    return Files(title, path.parent, (CONFIG, *processors, *_weights(title, config, find)), config)


def _refuse_other_origins(title: str, config: dict[str, Any], with_code: bool) -> None:
    """Without trust, transformers would quietly put a class of its own in the place of the model's."""
    code = json.dumps(config["auto_map"]) if config.get("auto_map") else ""
    if code and not with_code:
        raise InputError(
            f"{title} brings code of its own (auto_map), which would run on this machine.",
            "Read that code, and add TRUST_REMOTE_CODE=1 if you trust it.",
        )
    if "--" in code or ("/" in str(config.get("backbone")) and not config.get("backbone_config")):
        raise InputError(
            f"{title} takes its code or backbone from another repository, which no lock file can pin.",
            f"Load the model and its image processor. {_SAVE}",
        )


def _weights(title: str, config: dict[str, Any], find: Find) -> list[str]:
    named = config.get("transformers_weights")
    for name in [_plain(named, title)] if named else _WEIGHTS:
        if (path := find(name)) is None:
            continue
        if not name.endswith(".json"):
            return [name]
        shards = sorted(
            {_plain(shard, title) for shard in _object(path, title).get("weight_map", {}).values()}
        )
        if lost := next((shard for shard in shards if find(shard) is None), None):
            raise InputError(f"{title} lacks {lost}, which {name} lists.", "Copy or save the model again.")
        return [name, *shards]
    raise InputError(
        f"{title} has no {named or 'model.safetensors or pytorch_model.bin'}.",
        "Give a model that save_pretrained wrote from PyTorch.",
    )


def _plain(name: object, title: str) -> str:
    if not isinstance(name, str) or Path(name).name != name:
        raise InputError(f"{title} names weights outside its folder: {name!r}.", "Save the model again.")
    return name


def _object(path: Path, title: str) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{path.name} of {title} is not a JSON object.",
            f"Correct {path}, or delete it if it was downloaded.",
        ) from error
