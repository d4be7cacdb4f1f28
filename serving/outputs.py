"""Names for the tensors in a model's raw output, and their split into one row per picture."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchcrate.serving.errors import ServingError

# Normalised NCHW float32; or NHWC uint8 pixels, for a model with the speed-up `device-normalise`.
Batch = NDArray[Any]
# One picture's outputs, by the names in `ModelInfo.outputs`, without the batch dimension.
Row = dict[str, NDArray[Any]]


def plain(output: Any) -> Any:
    """The same output as dicts and tuples, without the parts that are None."""
    if is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in fields(output)}
    if isinstance(output, Mapping):
        return {str(key): plain(value) for key, value in output.items() if value is not None}
    if isinstance(output, tuple | list):
        return tuple(plain(value) for value in output if value is not None)
    return output


def leaves(output: Any, only_name: str) -> dict[str, Any]:
    """Every leaf by name: `only_name` for a lone one, a dict's key, `output_0` in a tuple, `features_1`."""
    found: dict[str, Any] = {}
    for name, value in _walk(plain(output), ""):
        if name in found:
            raise ServingError(f"Two of the model's outputs would be named {name!r}. Rename one.")
        found[name or only_name] = value
    return found


def _walk(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Not nested in `leaves`: a recursive closure would keep the outputs until a garbage collection."""
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _walk(part, f"{name}_{key}" if name else key)
    elif isinstance(value, tuple):
        for index, part in enumerate(value):
            yield from _walk(part, f"{name or 'output'}_{index}")
    else:
        yield name, value


def split(arrays: Mapping[str, NDArray[Any]], count: int) -> list[Row]:
    rows: list[Row] = [{} for _ in range(count)]
    for name, array in arrays.items():
        batched = array.shape[:1] == (count,)
        # A scalar holds for every picture; `squeeze()` drops the batch dimension of a single one.
        if not batched and array.ndim and count > 1:
            raise ServingError(
                f"The output {name!r} has the shape {list(array.shape)} for {count} pictures. "
                "Return tensors whose first dimension is the batch."
            )
        for index, row in enumerate(rows):
            row[name] = array[index, ...] if batched else array
    return rows


def arrays_of(
    output: Any, only_name: str, to_array: Callable[[Any], NDArray[Any]]
) -> dict[str, NDArray[Any]]:
    """Every leaf as an array. Floats become float32."""
    found = {name: to_array(leaf) for name, leaf in leaves(output, only_name).items()}
    for name, array in found.items():
        if array.dtype.kind not in "biuf":
            raise ServingError(
                f"The output {name!r} does not hold real numbers. "
                "Return tensors, or tuples, lists and dicts of them."
            )
    return {name: a.astype(np.float32, copy=False) if a.dtype.kind == "f" else a for name, a in found.items()}
