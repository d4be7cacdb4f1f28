"""torch.jit.script, for a file that takes one NCHW batch and keeps the model's `state_dict` keys."""

import copy
import keyword
import linecache
from typing import Any

import torch
from torch import nn

from torchcrate.builder.errors import StepError
from torchcrate.builder.model.blame import explain
from torchcrate.builder.model.job import Job


def script(job: Job) -> Any:
    try:
        _drop_awkward_nones(job.module)
        return torch.jit.script(_adapted(job))
    except Exception as error:
        raise StepError(
            f"The model cannot be scripted: {explain(error)}",
            "Change that code, or use METHOD=trace or FORMAT=export.",
        ) from error


def _drop_awkward_nones(model: nn.Module) -> None:
    """Remove attributes that are None and whose names would make the saved code unreadable."""
    for module in model.modules():
        for registry in (vars(module), module._parameters, module._buffers, module._modules):
            for name in [name for name, value in registry.items() if value is None]:
                if keyword.iskeyword(name) or not (name.isidentifier() and name.isascii()):
                    del registry[name]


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
    members.update(model_forward=original.forward, __module__=original.__module__)
    if "__annotations__" in dir(original):  # TorchScript reads only those of the class itself
        members["__annotations__"] = original.__annotations__
    adapted = copy.copy(module)
    adapted.__class__ = type(original.__name__, (original,), members)
    if hasattr(adapted, "_has_warned"):  # that it returns (losses, detections), which is no longer so
        vars(adapted)["_has_warned"] = True
    return adapted


def _compiled(source: str) -> Any:
    """A function whose source TorchScript can find."""
    file = "<torchcrate adapter>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope: dict[str, Any] = {"torch": torch, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return scope["forward"]
