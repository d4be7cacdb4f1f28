"""torch.jit.trace, watched for what a trace would silently turn into a constant."""

import ast
import inspect
import linecache
import traceback
import warnings
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from torchcrate.builder.errors import StepError
from torchcrate.builder.export.job import Adapter, BatchSizeError, Job
from torchcrate.builder.source_lines import Site, explain, first_in_model, show
from torchcrate.builder.sources.runner import tensors_in

_TO_PYTHON = {"__bool__", "__int__", "__index__", "__float__", "__array__", "__contains__", "item", "tolist"}
_TO_PYTHON |= {"numpy", "equal", "allclose", "is_nonzero"}
_SIZES = {"size", "shape", "numel", "__len__"}
_PIECES = {"unbind", "split", "chunk"}
_COMPARISONS = {
    form.format(name) for name in ("eq", "ne", "lt", "le", "gt", "ge") for form in ("{}", "__{}__")
}
_SELECTIONS = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "nms"}
# What of a tensor follows from the picture's content.
_NOTHING, _VALUES, _VALUES_AND_SHAPE = range(3)


def trace(job: Job) -> Any:
    traced, sizes = _watched_trace(job, job.example)
    if sizes and not job.fixed_batch:
        _, other_sizes = _watched_trace(job, job.example[:1])
        for one, other in zip_longest(sizes, other_sizes):
            if one != other:
                raise BatchSizeError(
                    f"A trace bakes in the batch size, a Python value here:{show((one or other)[0])}"
                )
    return traced


def _watched_trace(job: Job, example: torch.Tensor) -> tuple[Any, list[tuple[Site | None, object]]]:
    watch = _Watch()

    class Traced(Adapter):
        def forward(self, images: torch.Tensor) -> Any:
            watch.follows[images] = _VALUES
            with watch:
                return super().forward(images)

    try:
        # torch gives this warning for harmless shape checks too.
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
            traced = torch.jit.trace(Traced(job), example.clone(), strict=False, check_trace=False)
    except Exception as error:
        watch.refuse_branches()
        raise StepError(f"The model cannot be traced: {explain(error)}") from error
    watch.refuse_branches()
    return traced, [(site, value) for site, value in watch.sizes if not (site and _only_reports(site))]


def _only_reports(site: Site) -> bool:
    """An assertion or a print, which may look at the batch size without changing the result."""
    file, line = site
    return any(line in lines for lines in _reporting_lines("".join(linecache.getlines(file))))


@lru_cache(maxsize=32)
def _reporting_lines(source: str) -> list[range]:
    def reports(node: ast.AST) -> bool:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            return ast.unparse(node.value.func) in ("print", "_assert", "torch._assert")
        return isinstance(node, ast.Assert)

    try:
        statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    except SyntaxError:  # such as a notebook cell
        return []
    return [range(node.lineno, (node.end_lineno or node.lineno) + 1) for node in statements if reports(node)]


def _caller() -> Site | None:
    stack = traceback.walk_stack(inspect.currentframe())
    return first_in_model((frame.f_code.co_filename, line) for frame, line in stack)


class _Watch(TorchFunctionMode):
    """Follows the picture through a model, and notes where a tensor turns into a Python value.

    While tracing, sizes are tensors too. `sizes` are the Python values made from those: they are harmless
    if a trace at another batch size makes the same ones.
    """

    def __init__(self) -> None:
        super().__init__()
        self.follows = WeakIdKeyDictionary()
        self.sizes: list[tuple[Site | None, object]] = []
        self._branches: list[Site | None] = []

    def refuse_branches(self) -> None:
        if self._branches:
            raise StepError(
                "A trace would bake in a branch or a value that depends on the picture:"
                f"{show(self._branches[0])}",
                "Keep it in tensors (torch.where), or make the model scriptable.",
            )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name == "__get__":  # a property
            name = getattr(func.__self__, "__name__", "")
        inputs = list(tensors_in((args, kwargs)))
        level = max((self.follows.get(tensor, _NOTHING) for tensor in inputs), default=_NOTHING)
        if name in _SIZES:
            level = _VALUES if level == _VALUES_AND_SHAPE else _NOTHING
        elif level and _selects(name, inputs, result):
            level = _VALUES_AND_SHAPE
        self._note(name, args, result, level)
        if level:
            for tensor in tensors_in(args[0] if name == "__setitem__" else result):
                self.follows[tensor] = level
        return result

    def _note(self, name: str, args: Any, result: Any, level: int) -> None:
        if name in _TO_PYTHON or name == "__len__":
            if level:
                self._branches.append(_caller())
            else:
                self.sizes.append((_caller(), repr(result)))
        elif name in _PIECES:
            self.sizes.append((_caller(), len(result)))
        elif name in _COMPARISONS and not level and _is_threshold(*args[:2]):
            # `x.shape[0] > 4` comes out the same in both traces; its left side does not.
            self.sizes.append((_caller(), args[0].item()))


def _is_threshold(size: Any, limit: Any = None) -> bool:
    return isinstance(size, torch.Tensor) and size.dim() == 0 and isinstance(limit, int) and limit > 1


def _selects(name: str, inputs: list[torch.Tensor], result: Any) -> bool:
    masked = name == "__getitem__" and any(index.dtype == torch.bool for index in inputs[1:])
    return name in _SELECTIONS or masked or (name == "where" and isinstance(result, tuple))
