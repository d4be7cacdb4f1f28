"""Every tensor in a weights file, under a dotted name that says where it lay."""

import json
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchcrate.builder import private_api
from torchcrate.builder.errors import InputError
from torchcrate.builder.sources.checkpoint.kinds import kind_of, script_code
from torchcrate.builder.sources.checkpoint.unpickle import unpickle

_MAX_DEPTH = 8
_MAX_REPEATED_ENTRIES = 200_000
_CLASS_KEYS = {"classes", "class_names", "class_to_idx", "idx_to_class", "label2id", "id2label"}


@dataclass
class Checkpoint:
    """`{"model": {"fc.bias": t}}` gives the name `model.fc.bias`, whose holder is `model.`."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    holders: dict[str, str] = field(default_factory=dict)
    # The version of each module that saved its tensors, by the prefix of their names.
    versions: dict[str, Any] = field(default_factory=dict)
    # Whatever looks like a list of classes, unchecked.
    class_lists: list[Any] = field(default_factory=list)
    # The names of the tensors that were saved as an `nn.Parameter`.
    parameters: set[str] = field(default_factory=set)
    # The file's content as it was loaded, with whatever the trainer saved beside the weights.
    content: Any = None

    def find(self, name: str) -> Tensor | None:
        """The first tensor of this name, behind any prefix."""
        return next((value for key, value in self.tensors.items() if f".{key}".endswith(f".{name}")), None)


def read_checkpoint(path: Path, allow_code: bool = False) -> Checkpoint:
    checkpoint = _collect(_content(path, allow_code), path)
    if not checkpoint.tensors:
        raise InputError(f"{path} holds no weights.", "Save the model's state_dict() in it.")
    return checkpoint


def _content(path: Path, allow_code: bool) -> Any:
    kind = kind_of(path)
    if kind is None:
        raise InputError(
            f"{path} is not a checkpoint, or was cut short.",
            "Give a whole file from torch.save or safetensors.",
        )
    if kind == "pickle":
        return unpickle(path, allow_code)
    try:
        if kind == "torchscript":
            if not allow_code and b"def __setstate__" in script_code(path):
                raise InputError(
                    f"Loading {path} would run code (__setstate__).",
                    "If you trust the file, set ALLOW_PICKLE=1.",
                )
            return load_script(path)
        return {"safetensors": _safetensors, "export": _exported_program, "onnx": onnx_tensors}[kind](path)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path} is damaged or cut short: {error}", "Copy or save it again.") from error


def load_script(path: Path) -> torch.jit.ScriptModule:
    try:
        if b"ops.torchvision." in script_code(path):
            import torchvision  # noqa: F401 (registers the operators)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            module: torch.jit.ScriptModule = torch.jit.load(str(path), map_location="cpu")
    except (RuntimeError, zipfile.BadZipFile) as error:
        said = str(error).strip().partition("\n")[0]
        raise InputError(
            f"torch {torch.__version__} cannot load {path}: {said}",
            "Save it again with this version of torch, without operators from other packages.",
        ) from error
    return module


def _safetensors(path: Path) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    return load_file(path)


def _exported_program(path: Path) -> dict[str, Tensor]:
    """Read from the archive, since torch.export.load unpickles."""
    tensors = {}
    with zipfile.ZipFile(path) as archive:
        index = next(name for name in archive.namelist() if name.endswith("_weights_config.json"))
        for key, entry in json.loads(archive.read(index))["config"].items():
            meta = entry["tensor_meta"]
            sizes, strides = ([each["as_int"] for each in meta[part]] for part in ("sizes", "strides"))
            data = bytearray(archive.read(f"{index.rpartition('/')[0]}/{entry['path_name']}"))
            dtype = private_api.exported_dtype(meta["dtype"])
            flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
            tensors[key] = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
    return tensors


def onnx_tensors(path: Path) -> dict[str, Tensor]:
    try:
        import onnx
    except ImportError as error:
        raise InputError(f"Reading {path} needs onnx.", "Run `pip install 'torchcrate[onnx]'`.") from error
    graph = onnx.load(path, format="protobuf").graph
    return {item.name: torch.tensor(onnx.numpy_helper.to_array(item)) for item in graph.initializer}


def _collect(content: Any, path: Path) -> Checkpoint:
    """A pickle can name one container many times, or inside itself, and each time gives other names."""
    checkpoint = Checkpoint(content=content)
    # Whether each container held anything. It is kept too, so that no other gets its id.
    seen: dict[tuple[int, int], tuple[bool, Any]] = {}
    repeated = 0

    def visit(value: Any, holder: str, depth: int) -> bool:
        nonlocal repeated
        if not isinstance(value, nn.Module | list | tuple | Mapping) or depth > _MAX_DEPTH:
            return False
        earlier = seen.get((id(value), depth))
        if earlier and not earlier[0]:
            return False
        entries = value.state_dict() if isinstance(value, nn.Module) else value
        if earlier and (repeated := repeated + len(entries)) > _MAX_REPEATED_ENTRIES:
            raise InputError(
                f"{path} repeats its lists and dicts past the limit of {_MAX_REPEATED_ENTRIES:,} entries.",
                "Save only the model's state_dict() in it.",
            )
        for module, version in getattr(entries, private_api.STATE_VERSIONS, {}).items():
            checkpoint.versions[_uncompiled(f"{holder}{module}." if module else holder)] = version
        found = False
        for key, item in entries.items() if isinstance(entries, Mapping) else enumerate(entries):
            name = _uncompiled(f"{holder}{key}")
            if isinstance(item, Tensor):
                checkpoint.tensors[name] = item.detach()
                checkpoint.holders[name] = holder
                if isinstance(item, nn.Parameter):
                    checkpoint.parameters.add(name)
            elif str(key).lower() in _CLASS_KEYS:
                checkpoint.class_lists.append(item)
            elif not visit(item, f"{name}.", depth + 1):
                continue
            found = True
        seen[id(value), depth] = found, value
        return found

    visit(content, "", 0)
    checkpoint.class_lists = list({id(each): each for each in checkpoint.class_lists}.values())
    return checkpoint


def _uncompiled(name: str) -> str:
    """torch.compile can wrap any part of a model."""
    return name.replace(f"{private_api.COMPILED_MODEL}.", "")
