"""The user's hooks file: importing it, calling it, and checking what it returns."""

import ast
import hashlib
import importlib.util
import inspect
import math
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray
from PIL import Image

from torchcrate.preprocessing import colour
from torchcrate.preprocessing.errors import PictureError
from torchcrate.serving import watchdog
from torchcrate.serving.errors import FolderError, HookError, last_line
from torchcrate.serving.folder import HooksFile
from torchcrate.serving.outputs import Row
from torchcrate.serving.tasks import masks
from torchcrate.serving.tasks.base import Answer

_ARGUMENTS = {"preprocess": ("picture",), "postprocess": ("answer", "outputs", "picture")}
_MODULE = "torchcrate_hooks"  # the file's own name could hide a library
_EIGHT_BITS = ("1", "L", "LA", "P", "RGB", "RGBA")
_NOT_INSTALLED = (
    "List its package in the file that REQUIREMENTS names. Of your own files, only the hooks file is shipped."
)
_IMPORT_SECONDS = 120  # a large library takes far longer to import than to use
_LIKE_A_HOOK = re.compile("(pre|post)_?process", re.IGNORECASE)
_importing = threading.Lock()


class PictureResult(dict[str, Any]):
    """A picture that `postprocess` returned, in the form of the image task's answer."""


class Hooks:
    """Every failure is a HookError that names the file and line, but a hook's own PictureError passes."""

    def __init__(self, path: Path, source: bytes) -> None:
        self._path = path
        module = sys.modules[_MODULE] = ModuleType(_MODULE)
        module.__file__ = str(path)
        with self._blamed("Importing the hooks", 1, _IMPORT_SECONDS):
            tree = ast.parse(source, str(path))
            exec(compile(tree, str(path), "exec", dont_inherit=True), vars(module))
        # The sample need not reach every import.
        for name, line in _imports(tree):
            if name not in sys.modules and not importlib.util.find_spec(name):
                raise HookError(f"{path.name}:{line}: No module named {name!r}. {_NOT_INSTALLED}")
        self.functions = {name: vars(module)[name] for name in _ARGUMENTS if name in vars(module)}
        self._lines = {node.name: node.lineno for node in tree.body if hasattr(node, "name")}
        forms = {name: f"def {name}({', '.join(arguments)})" for name, arguments in _ARGUMENTS.items()}
        if not self.functions:
            raise HookError(f"{path.name} defines no hook. Write `{'`, `'.join(forms.values())}` or both.")
        used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        for name in sorted(self._lines.keys() - used):
            like = _LIKE_A_HOOK.match(name)
            if like and (meant := f"{like[1].lower()}process") not in self.functions:
                raise self._fault(name, f"would never be called. Name it {meant}, or remove it")
        for name, function in self.functions.items():
            if not _takes(function, _ARGUMENTS[name]):
                raise self._fault(name, f"must be a plain function: `{forms[name]}`")

    def preprocess(self, picture: Image.Image) -> Image.Image | NDArray[np.float32]:
        """An RGB picture, or an array whose shape is still to be checked."""
        with self._blamed("preprocess", self._lines.get("preprocess", 1)):
            result = self.functions["preprocess"](picture)
            if isinstance(result, Image.Image):
                result.load()
        if isinstance(result, Image.Image):
            return colour.to_rgb(self._checked("preprocess", result), None)
        if not isinstance(result, np.ndarray) or result.dtype.kind not in "fiub":
            raise self._fault(
                "preprocess", f"returned a value {_kind(result)}. Return a picture or an array of numbers"
            )
        # A copy, since the hook may fill one buffer again and again.
        if not np.isfinite(array := np.array(result, np.float32, order="C")).all():
            raise self._fault("preprocess", "returned an array with NaN or infinity")
        return array

    def require_shape(self, array: NDArray[np.float32], shape: tuple[int, ...]) -> None:
        if array.shape != shape:
            raise self._fault("preprocess", wrong_shape(array.shape, shape))

    def postprocess(self, answer: Answer, row: Row, picture: Image.Image) -> Any:
        """Plain JSON values."""
        outputs = {name: values.copy() for name, values in row.items()}  # the hook may write to them
        with self._blamed("postprocess", self._lines.get("postprocess", 1)):
            result = self.functions["postprocess"](answer, outputs, picture)
            if isinstance(result, Image.Image):
                result.load()
        if isinstance(result, Image.Image):
            png = masks.encoded(self._checked("postprocess", result))
            return PictureResult(size=[result.height, result.width], png=png)
        if result is None:
            raise self._fault("postprocess", "returned None. Return what the client should receive")
        try:
            orjson.dumps(plain := _plain(result, "result"))
        except (TypeError, RecursionError) as error:
            raise self._fault("postprocess", f"returned what is not JSON: {last_line(error)}") from None
        return plain

    def where(self, name: str) -> str:
        return f"{self._path.name}:{self._lines.get(name, 1)}"

    def _checked(self, name: str, picture: Image.Image) -> Image.Image:
        if not picture.width or not picture.height:
            raise self._fault(name, "returned a picture without pixels")
        if picture.mode not in _EIGHT_BITS:
            raise self._fault(name, f"returned a picture of mode {picture.mode}. Convert it to RGB or L")
        return picture

    def _fault(self, name: str, what: str) -> HookError:
        return HookError(f"{self.where(name)}: {name} {what}.")

    @contextmanager
    def _blamed(self, subject: str, line: int, least_seconds: float = 0) -> Iterator[None]:
        try:
            with watchdog.timed(self._path, line, subject, least_seconds):
                yield
        except PictureError as error:
            if str(error).strip():
                raise
            # Callers tell a failure by its text.
            raise type(error)(f"The {subject} hook refuses this picture.") from None
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # sys.exit() must not end a server
            lines = [
                number
                for frame, number in traceback.walk_tb(error.__traceback__)
                if frame.f_code.co_filename == str(self._path)
            ]
            if isinstance(error, SyntaxError) and error.filename == str(self._path):
                lines.append(error.lineno or line)
            remedy = f" {_NOT_INSTALLED}" if isinstance(error, ModuleNotFoundError) else ""
            if "libGL.so" in str(error):
                remedy = " The image has no display libraries: require opencv-python-headless."
            what = f"{subject} raised {type(error).__name__}: {last_line(error)}.{remedy}"
            raise HookError(f"{self._path.name}:{lines[-1] if lines else line}: {what}") from None


def load(folder: Path, file: HooksFile) -> Hooks:
    """Imported once in a process, however many predictors use it."""
    with _importing:
        return _loaded(folder / file.name, file.sha256)


@cache
def _loaded(path: Path, sha256: str) -> Hooks:
    remedy = "Edit your own copy, and export the model again with HOOKS."
    try:
        source = path.read_bytes()
    except OSError as error:
        raise FolderError(f"Cannot read {path}: {error.strerror}. Export the model again.") from error
    if hashlib.sha256(source).hexdigest() != sha256:
        raise FolderError(f"{path} is not the file that was verified. {remedy}")
    return Hooks(path, source)


def wrong_shape(actual: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    return (
        f"returned an array of shape {actual}, and the model takes {wanted}: channels, height and width. "
        "For pixels that are still to be resized and normalised, return Image.fromarray(pixels)"
    )


def _takes(function: Any, arguments: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return not inspect.iscoroutinefunction(function)


def _imports(node: ast.AST) -> Iterator[tuple[str, int]]:
    """Top-level names and lines, but not of imports that may fail or are for other uses of the file."""
    if isinstance(node, ast.Import):
        yield from ((alias.name.partition(".")[0], node.lineno) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield node.module.partition(".")[0], node.lineno
    elif isinstance(node, ast.Try) and any(
        handler.type is None or _mentions(handler.type, "ImportError", "ModuleNotFoundError")
        for handler in node.handlers
    ):
        return
    elif not (isinstance(node, ast.If) and _mentions(node.test, "TYPE_CHECKING", "__main__", "sys.")):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child)


def _mentions(node: ast.AST, *words: str) -> bool:
    return any(word in ast.unparse(node) for word in words)


def _plain(value: Any, place: str) -> Any:
    """Raises TypeError. An encoder alone would turn NaN into null, and would not say where a fault is."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float):
        if not math.isfinite(value):
            raise TypeError(f"{place} is {value}")
        return float(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item, f"{place}[{at}]") for at, item in enumerate(value)]
    if not isinstance(value, dict):
        raise TypeError(f"{place} is {_kind(value)}")
    plain = {}
    for key, item in value.items():
        if not isinstance(key, str | int | np.integer) or str(key) in plain:
            raise TypeError(f"{place} has the key {key!r}")
        plain[str(key)] = _plain(item, f"{place}[{str(key)!r}]")
    return plain


def _kind(value: object) -> str:
    return f"of type {type(value).__name__}"
