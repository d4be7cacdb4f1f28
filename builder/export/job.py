"""What a format needs to write a model."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchcrate.builder import private_api
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources.loaded import Loaded
from torchcrate.serving import tasks
from torchcrate.serving.outputs import leaves, plain
from torchcrate.serving.runtimes.pytorch.model import DTYPES

_BUILT_IN = {"aten", "prim", "prims", "quantized", "prepacked", "attr", "higher_order", "profiler", "mkldnn"}
_CPU_ONLY = re.compile(r"quantized(::|_)|prepacked|mkldnn|onednn|fbgemm|nnpack|mkl_", re.I)


class BatchSizeError(StepError):
    """The model can be written for one batch size only."""


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Every parameter and buffer, also those that `state_dict` leaves out."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


@dataclass(frozen=True)
class Job:
    """`module` is on the CPU, in the precision to write. `example` is a batch of two different pictures."""

    loaded: Loaded
    settings: ModelSettings
    example: torch.Tensor
    output_names: tuple[str, ...]
    fixed_batch: bool = False  # then `example` has BATCH_SIZE pictures, and no other size need work

    @property
    def module(self) -> nn.Module:
        return self.loaded.module

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.settings.precision]

    @property
    def is_torchscript(self) -> bool:
        return isinstance(self.module, torch.jit.ScriptModule)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.module.parameters(), *self.module.buffers()))

    def inexpressible(self, why: str) -> InputError:
        return InputError(
            f"FORMAT={self.settings.format} cannot express this model: {why}",
            "Change that part of the model, if you can.",
        )

    def packages_for(self, operators: Collection[str]) -> tuple[str, ...]:
        """The packages beyond torch that provide operators such as `torchvision::nms`."""
        libraries = {operator.partition("::")[0]: operator for operator in sorted(operators)}
        cpu_only = next(filter(_CPU_ONLY.search, sorted(operators)), None)
        if cpu_only and self.settings.device == "gpu":
            raise InputError(
                f"The model calls {cpu_only}, whose kernels run only on a CPU, so it would fail on a GPU.",
                "Use DEVICE=cpu, or give the model as it was before it was quantised or optimised for a CPU.",
            )
        if foreign := sorted(libraries.keys() - _BUILT_IN - {"torchvision"}):
            raise StepError(
                f"The model calls {libraries[foreign[0]]}, and an image has only the operators of torch "
                "and torchvision.",
                "Replace it with their operators.",
            )
        return ("torchvision",) if "torchvision" in libraries else ()


class Adapter(nn.Module):
    """For tracers: the model with its arguments bound, under its own `state_dict` keys.

    It takes one NCHW batch and returns plain tuples and dicts; if `flat`, one tuple of every leaf.
    """

    def __init__(self, job: Job, *, flat: bool = False) -> None:
        super().__init__()
        # Sharing the registries, rather than holding the model as a child, adds no prefix to the keys.
        for registry in (*private_api.REGISTRIES, private_api.UNSAVED_BUFFERS):
            vars(self)[registry] = vars(job.module)[registry]
        self.training = False

        def call(images: torch.Tensor) -> Any:
            if job.dtype != torch.float32:
                images = images.to(job.dtype)
            output = plain(job.module(images, **job.loaded.forward_args))
            if isinstance(output, torch.Tensor):
                return output
            named = {
                name: _tensor(leaf)
                for name, leaf in leaves(output, tasks.named(job.loaded.task).output_name).items()
            }
            if flat:
                return tuple(leaf.clone() for leaf in named.values())  # so that each can have a name
            # The values of a traced dict must all have one type.
            return named if isinstance(output, dict) else _with_tensors(output)

        vars(self)["_call_model"] = call

    def forward(self, images: torch.Tensor) -> Any:
        return vars(self)["_call_model"](images)


def _tensor(leaf: Any) -> torch.Tensor:
    return leaf if isinstance(leaf, torch.Tensor) else torch.tensor(leaf)


def _with_tensors(output: Any) -> Any:
    if isinstance(output, dict):
        return {key: _with_tensors(value) for key, value in output.items()}
    return tuple(map(_with_tensors, output)) if isinstance(output, tuple) else _tensor(output)
