"""Runs the eager model while it is being loaded."""

import inspect
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.settings.fields import size_text
from torchcrate.builder.source_lines import explain
from torchcrate.builder.sources import detectors
from torchcrate.serving.outputs import plain

_USUAL_SIDES = (224, 256, 384, 299, 512, 128, 96, 64, 32, 28)


@dataclass(frozen=True)
class Runner:
    module: nn.Module
    forward_args: Mapping[str, Any]
    channels: int = 3

    def __call__(self, batch: Tensor) -> Any:
        """The outputs as the server reads them: tensors, in dicts and tuples."""
        takes_list = detectors.takes_list(self.module)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            outputs = self.module(list(batch) if takes_list else batch, **self.forward_args)
        return plain(outputs[1] if takes_list and isinstance(outputs, tuple) else outputs)

    def check_arguments(self) -> None:
        if isinstance(self.module, torch.jit.ScriptModule):
            return
        signature = inspect.signature(self.module.forward)
        try:
            signature.bind(None, **self.forward_args)
        except TypeError as error:
            raise InputError(
                f"The model's forward{signature} cannot be called with a batch and FORWARD_ARGS: {error}.",
                """Give each further argument a constant, such as FORWARD_ARGS='{"return_loss": false}'.""",
            ) from None

    def at(self, size: tuple[int, int], own_size: tuple[int, int]) -> Any:
        """The outputs for one picture. If the size is at fault, the error names one that works."""
        try:
            return self(_noise(self.channels, size))
        except Exception as error:
            said = explain(error)
            if self._takes(count := 1 if self.channels == 3 else 3, size):
                raise InputError(
                    f"The model takes {'one channel' if count == 1 else 'three channels'}: {said}",
                    "Use CHANNELS=grey, with one value each for MEAN and STD."
                    if count == 1
                    else "Use CHANNELS=rgb or CHANNELS=bgr.",
                ) from error
            for other in dict.fromkeys([own_size, *((side, side) for side in _USUAL_SIDES)]):
                if other != size and self._takes(self.channels, other):
                    raise InputError(
                        f"The model cannot take IMAGE_SIZE={size_text(size)}: {said}",
                        f"Use IMAGE_SIZE={size_text(other)}, which works.",
                    ) from error
            raise StepError(
                f"The model's code failed on a batch of shape {[1, self.channels, *size]}: {said}",
                "Its forward must take a batch of pictures. Check IMAGE_SIZE, CHANNELS and FORWARD_ARGS.",
            ) from error

    def _takes(self, channels: int, size: tuple[int, int]) -> bool:
        try:
            self(_noise(channels, size))
        except Exception:
            return False
        return True


def _noise(channels: int, size: tuple[int, int]) -> Tensor:
    return torch.rand(1, channels, *size, generator=torch.Generator().manual_seed(0))


def tensors_in(outputs: Any) -> Iterator[Tensor]:
    if isinstance(outputs, Tensor):
        yield outputs
    elif isinstance(outputs, Mapping | tuple | list):
        for item in outputs.values() if isinstance(outputs, Mapping) else outputs:
            yield from tensors_in(item)
