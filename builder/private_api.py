"""Every private name of a library that the builder uses, with the reason.

Any release may change them, so pyproject.toml bounds torch and torchvision, and each has a test.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

# The only way to see each operator that TorchScript runs.
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# The public iterators skip entries that are None, and cannot share, remove or restore one.
REGISTRIES = ("_parameters", "_buffers", "_modules")
UNSAVED_BUFFERS = "_non_persistent_buffers_set"
# Nothing public lists a module's hooks. transformers adds some in its first run, which must be undone.
HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# Where torch.compile keeps the model. Checkpoints have it in their keys.
COMPILED_MODEL = "_orig_mod"
# Where a state_dict keeps the modules' versions, which `load_state_dict` reads.
STATE_VERSIONS = "_metadata"
# Unless it is set, a LightningModule's `trainer` raises when TorchScript looks at it.
LIGHTNING_IS_SCRIPTING = "_jit_is_scripting"
# Unless it is set, a scripted torchvision detector warns that it returns (losses, detections).
DETECTOR_HAS_WARNED = "_has_warned"

# Operators that torch itself puts in graphs.
TO_COPY, ITEM, TRACED_CONVOLUTION = "aten::_to_copy", "aten::_local_scalar_dense", "aten::_convolution"
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
ASSERT_METADATA = torch.ops.aten._assert_tensor_metadata.default

# Unlike zipfile, it aligns the records as torch's own files have them.
ArchiveWriter = torch._C.PyTorchFileWriter
# A TorchScript node gives its arguments' names only as text.
parse_schema = torch._C.parse_schema
# TorchScript turns an annotation into a type only with a place in the source.
no_source_range: Any = torch._sources.fake_range


class MainOutputOnly(nn.Module):
    """For torchvision's Inceptions, whose scripted `forward` also returns a None for each auxiliary head."""

    def forward(self: Any, x: Tensor) -> Tensor:
        return self._forward(self._transform_input(x))[0]  # type: ignore[no-any-return]


def write_count(tensor: Tensor) -> int:
    """Nothing else shows a write that left the values as they were."""
    return 0 if tensor.is_inference() else tensor._version


def script_type(module: Any) -> Any:
    """A loaded TorchScript module has no Python class that describes it."""
    return module._c._type()


def script_attributes(module: Any) -> Iterator[tuple[str, Any]]:
    """TorchScript's attributes are in neither `vars` nor `dir`."""
    for name in torch._C.ConcreteModuleType.from_jit_type(script_type(module)).get_attributes():  # type: ignore[attr-defined]
        with suppress(RuntimeError):  # an object whose class exists only in the file
            yield name, module._c.getattr(name)


def method_graphs(module: Any) -> list[Any]:
    """Nothing public lists a TorchScript module's methods, and a trace makes one for each call of a layer."""
    return [module._c._get_method(name).graph for name in module._c._method_names()]


def exported_dtype(code: Any) -> torch.dtype:
    """For a type's number in a .pt2 file, which the public loader would unpickle."""
    from torch._export.serde.serialize import deserialize_scalar_type

    return deserialize_scalar_type(code)
