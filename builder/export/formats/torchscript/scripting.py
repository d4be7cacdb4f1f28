"""torch.jit.script, for a file that takes one NCHW batch and keeps the model's `state_dict` keys."""

import copy
import keyword
import linecache
from contextlib import ExitStack
from types import FunctionType
from typing import Any, Final, get_origin

import torch
from torch import nn

from torchcrate.builder import private_api
from torchcrate.builder.errors import StepError
from torchcrate.builder.export.job import Job
from torchcrate.builder.source_lines import explain


def script(job: Job) -> Any:
    try:
        with ExitStack() as undo:
            for module in job.module.modules():
                _hide_awkward_nones(module, undo)
            return torch.jit.script(_adapted(job))
    except Exception as error:
        raise StepError(
            f"The model cannot be scripted: {explain(error)}",
            "Change that code, or leave METHOD out.",
        ) from error


def _hide_awkward_nones(module: nn.Module, undo: ExitStack) -> None:
    """An attribute that is None breaks TorchScript through its name, or through a type that it lacks."""

    def hide(registry: dict[str, Any], name: str) -> None:
        undo.callback(registry.__setitem__, name, registry.pop(name))

    if isinstance(module, torch.jit.ScriptModule):
        return
    for registry in (vars(module), *(vars(module)[name] for name in private_api.REGISTRIES)):
        for name in [name for name, value in registry.items() if value is None]:
            if keyword.iskeyword(name) or not (name.isidentifier() and name.isascii()):
                hide(registry, name)  # it would be saved as code that does not parse
            for owner in type(module).__mro__:
                annotations = vars(owner).get("__annotations__", {})
                if owner is not nn.Module and name in annotations and not _admits_none(annotations[name]):
                    hide(annotations, name)


def _admits_none(annotation: object) -> bool:
    if get_origin(annotation) is Final:
        return True
    try:
        scripted = torch.jit.annotations.ann_to_type(annotation, private_api.no_source_range())
    except (ValueError, RuntimeError, AssertionError):
        return False
    return bool(torch.NoneType.get().isSubtypeOf(scripted))


def _adapted(job: Job) -> nn.Module:
    """A subclass with a new `forward`; a wrapper would put its attribute's name before every key."""
    module, loaded = job.module, job.loaded
    if not (loaded.takes_list or loaded.forward_args or job.dtype != torch.float32):
        return module
    argument = "images" if job.dtype == torch.float32 else f"images.to({job.dtype})"
    if loaded.takes_list:
        argument = f"{argument}.unbind(0)"
    for name, value in loaded.forward_args.items():
        if not name.isidentifier():
            raise ValueError(f"{name!r} is no argument name")
        argument += f", {name}={value!r}"  # the values come from JSON, so their repr is a literal
    call = f"self.model_forward({argument})" + ("[1]" if loaded.takes_list else "")  # [0] is the losses
    members = {"forward": _compiled(f"def forward(self, images: torch.Tensor):\n    return {call}\n")}
    original = type(module)
    members.update(model_forward=_renamed(original.forward), __module__=original.__module__)
    adapted = copy.copy(module)
    adapted.__class__ = type(original.__name__, (original,), members)
    if hasattr(adapted, private_api.DETECTOR_HAS_WARNED):
        setattr(adapted, private_api.DETECTOR_HAS_WARNED, True)
    return adapted


def _renamed(forward: Any) -> Any:
    """TorchScript names a method after its function, and the class has a `forward` again."""
    twin = FunctionType(
        forward.__code__, forward.__globals__, None, forward.__defaults__, forward.__closure__
    )
    twin.__kwdefaults__, twin.__annotations__ = forward.__kwdefaults__, forward.__annotations__
    vars(twin).update(vars(forward))
    twin.__name__ = "model_forward"
    return twin


def _compiled(source: str) -> Any:
    """A function whose source TorchScript can find."""
    file = "<torchcrate adapter>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope: dict[str, Any] = {"torch": torch, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return scope["forward"]
