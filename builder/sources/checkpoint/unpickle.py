"""torch.load without running code.

Trainers save settings, paths and NumPy numbers beside the weights, which `weights_only` refuses. Each becomes
an inert stand-in that keeps only its attributes: their own code never runs and need not be installed.
"""

import pickle
import pickletools
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import torch

from torchcrate.builder.errors import InputError

_HARMLESS = re.compile(
    r"""
    argparse\.Namespace | types\.SimpleNamespace | typing\.\w+ | uuid\.UUID | decimal\.Decimal
    | fractions\.Fraction | datetime\.\w+ | pathlib(\._local)?\.\w*Path | collections\.(defaultdict|deque)
    | builtins\.(dict|list|tuple|frozenset|int|float|bool|str|bytes|range|slice|object|getattr)
    | numpy\.(ndarray|dtype|dtypes\.\w+|_?core\.multiarray\.(scalar|_reconstruct)|(float|u?int)\d+)
    | torch\.(torch_version\.TorchVersion|optim\.[\w.]+)
    | (lightning|pytorch_lightning|lightning_fabric)\.[\w.]*(AttributeDict|callbacks\.[\w.]+|states\.\w+)
    | (omegaconf|easydict|addict|munch|yacs|ml_collections)\.[\w.]+
    | (mmengine|mmcv)\.[\w.]*(Config|ConfigDict|HistoryBuffer(\.\w+)?)
    """,
    re.VERBOSE,
)
# Protocol 2 writes Python 2's names.
_OLD_NAMES = {"xrange": "range", "long": "int", "unicode": "str"}
_OPT_IN = "If you trust the file, set ALLOW_PICKLE=1. Otherwise save only model.state_dict()."


class _Inert:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update({key: value for key, value in state.items() if str(key)[:2] != "__"})


class _PlainDict:
    """torch's unpickler fills exact dicts and lists only."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict(arguments[0] if arguments and isinstance(arguments[0], dict) else {})


class _PlainList:
    def __new__(cls, *arguments: object) -> Any:
        return []


def _stand_in(name: str) -> type:
    if name == "collections.deque":
        return _PlainList
    return _PlainDict if re.search(r"(dict|munch|cfgnode)$", name, re.I) else _Inert


def unpickle(path: Path, allow_code: bool) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _load(path, allow_code)
    except InputError:
        raise
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{path} holds an object whose class cannot be imported: {error}.",
            "Put its module on PYTHONPATH, or save only model.state_dict().",
        ) from error
    except Exception as error:
        said = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(f"{path} is damaged: {said}", "Copy or save it again.") from error


def _load(path: Path, allow_code: bool) -> Any:
    # Mapped, the optimiser's state is never read.
    options: dict[str, Any] = {"map_location": "cpu", "mmap": zipfile.is_zipfile(path)}
    names = _globals(path)
    stand_ins: list[Any] = [(_stand_in(name), name) for name in names if _HARMLESS.fullmatch(name)]
    try:
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, weights_only=True, **options)
    except pickle.UnpicklingError as error:
        if allow_code:
            return torch.load(path, weights_only=False, **options)
        refused = re.search(r"GLOBAL (\S+)", str(error))
        what = f"would run code ({refused[1]})" if refused else "is a pickle that could run code"
        raise InputError(f"Loading {path} {what}.", _OPT_IN) from error


def _globals(path: Path) -> set[str]:
    if not zipfile.is_zipfile(path):
        # The old format is a row of pickles: a magic number, a version, the system, then the object.
        with path.open("rb") as file:
            return {name for _ in range(4) for name in _named_in(file)}
    with zipfile.ZipFile(path) as archive:
        return _named_in(
            archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        )


def _named_in(data: bytes | IO[bytes]) -> set[str]:
    names = set()
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name == "GLOBAL":
            module, _, name = str(argument).partition(" ")
            is_builtin = module == "__builtin__"
            names.add(f"builtins.{_OLD_NAMES.get(name, name)}" if is_builtin else f"{module}.{name}")
    return names
