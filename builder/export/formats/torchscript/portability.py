"""Shows without a GPU that no CPU device is baked into a TorchScript file.

Loading moves every stored tensor, so the CPU can only come back through a node that names a device or makes
a tensor from nothing. A graph without such nodes is portable. Otherwise the file runs on the meta device,
which stands in for the GPU, to see whether a CPU tensor really meets the others.
"""

import io
from typing import Any

import torch

from torchcrate.builder import private_api
from torchcrate.builder.errors import StepError
from torchcrate.builder.export.job import Job
from torchcrate.builder.source_lines import Site, first_in_model, show, site_of, sites_in
from torchcrate.builder.sources.runner import tensors_in
from torchcrate.serving.runtimes.pytorch.torchscript import takes_list

_FIXED = ("prim::Constant", "prim::GetAttr", "aten::device")
_TAKE_CPU_TENSORS = ("aten::copy_", "aten::index", "aten::index_put", "aten::index_put_")
_MAX_GUESSES = 1000
_LINES_SHOWN = 3


def prove(job: Job, nodes: list[Any], saved: bytes) -> tuple[str, tuple[str, ...]]:
    """How portability was shown, and notes for the user. Raises if the file would fail on a GPU."""
    named = [node for node in nodes if _names_device(node)]
    unplaced = [node for node in nodes if _makes_cpu_tensor(node)]
    if not named and not unplaced:
        return "the graph names no device", ()
    if not job.loaded.takes_list:
        try:
            if _runs_on_meta(job, saved):
                return "it ran on the meta device", ()
        except _MixedDevices as mixed:
            raise _refusal([*map(_site, named + unplaced)], mixed.site) from None
    if named:
        raise _refusal([*map(_site, named)])
    doubt = "This makes a tensor on the CPU, and only a run on a GPU can show that it is moved in time:"
    # torchvision's detectors do move the tensors that they make.
    notes = () if job.loaded.takes_list else (doubt + show(_site(unplaced[0])),)
    return "the graph holds no device constant", notes


def _refusal(made: list[Site | None], used: Site | None = None) -> StepError:
    lines = "".join(map(show, list(dict.fromkeys(filter(None, made)))[:_LINES_SHOWN]))
    if used and used not in made:
        lines += f"\nA CPU tensor meets the others here:{show(used)}"
    return StepError(
        f"The CPU is baked into the file as a device, so it would fail on a GPU:{lines}",
        "Keep such tensors in buffers (register_buffer), or script the model with device=x.device. "
        "DEVICE=cpu needs no move.",
    )


def _site(node: Any) -> Site | None:
    return first_in_model(sites_in(node.sourceRange()))


def _names_device(node: Any) -> bool:
    if node.kind() in ("aten::eq", "aten::ne", "prim::type"):
        return False
    results = [value for block in node.blocks() for value in block.outputs()]
    return node.kind() == "aten::cpu" or any(
        value.node().kind() in _FIXED and value.type().kind() == "DeviceObjType"
        for value in (*node.inputs(), *results)
    )


def _makes_cpu_tensor(node: Any) -> bool:
    """`torch.zeros(3)` and the like, whose device is left to the default."""
    if "Device? device" not in (schema := node.schema()):
        return False
    names = (argument.name for argument in private_api.parse_schema(schema).arguments)
    given = dict(zip(names, node.inputs(), strict=False))
    return given["device"].type().kind() != "DeviceObjType" and not any(
        value.type().kind() == "TensorType" for value in given.values()
    )


class _MixedDevices(Exception):
    def __init__(self, site: Site | None) -> None:
        self.site = site


class _AsOnGpu(private_api.TorchDispatchMode):
    """CUDA's rule, which many meta kernels skip: only scalars and indices may stay on the CPU."""

    def __init__(self, guess: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.guess = guess
        self.guesses = 0
        self.mixed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.name().partition(".")[0], kwargs or {}
        tensors = list(tensors_in((args, kwargs)))
        if not any(tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs)
        if name in _TAKE_CPU_TENSORS:
            self.mixed = not args[0].is_meta
        else:
            self.mixed = any(not tensor.is_meta and tensor.dim() for tensor in tensors)
        if self.mixed:
            raise RuntimeError("mixed devices")
        if name == private_api.TO_COPY and kwargs.get("device") == torch.device("cpu"):
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        if name == private_api.TRACED_CONVOLUTION:  # torch 2.9 has no meta kernel for it
            return torch.convolution(*args[:9])
        if name == private_api.ITEM and self.guesses < _MAX_GUESSES:
            self.guesses += 1  # meta tensors hold no values to branch on
            return torch.tensor(self.guess, dtype=args[0].dtype).item()
        return func(*args, **kwargs)


def _runs_on_meta(job: Job, saved: bytes) -> bool:
    """False if the run stopped for a reason other than devices, such as shapes that depend on values."""
    images = job.example.to("meta", job.dtype)
    finished = False
    for guess in (1, 0):
        mode = _AsOnGpu(guess)
        try:
            module = torch.jit.load(io.BytesIO(saved), map_location="meta")
            with torch.jit.optimized_execution(False), mode:
                output = module(list(images) if takes_list(module) else images)
        except Exception as error:
            if mode.mixed:
                raise _MixedDevices(site_of(error)) from error
        else:
            if not all(tensor.is_meta for tensor in tensors_in(output)):
                raise _MixedDevices(None)
            finished = True
        if not mode.guesses:
            break
    return finished
