"""Which files go into which layer."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import torchcrate
from torchcrate.builder import cache, parallel
from torchcrate.builder.image import bytecode, layers, tar
from torchcrate.builder.image.engine.docker_api import Engine
from torchcrate.builder.image.types import Base, Layer, Wheel
from torchcrate.builder.image.wheels import resolution, unpack
from torchcrate.builder.image.wheels.indexes import MACHINES
from torchcrate.builder.image.wheels.requirements import name_of
from torchcrate.serving import runtimes
from torchcrate.serving.folder import ModelFolder, ModelInfo, Target
from torchcrate.serving.runtimes.base import Runtime

LIBRARY = "opt/torchcrate"
_PACKAGE = Path(torchcrate.__file__).parent
# A wheel goes into the first layer that it matches. CUDA is split so that no layer holds up a push or pull.
_CUDA_LAYERS = {
    "cuda-blas": "nvidia-cublas.*",
    "cuda-dnn": "nvidia-cudnn.*",
    "cuda-math": "nvidia-(cufft|curand|cusolver|cusparse)(-cu[0-9]+)?",
    "cuda-core": "(nvidia|cuda)-.*",
}
_COMMANDS = {"serve": "torchcrate.serving.main", "predict": "torchcrate.serving.predict.main"}
_SCRIPT = "#!/usr/bin/env python3\nfrom {} import main\n\nmain()\n"


def server_packages(platform: str, extra: str = "") -> list[str]:
    listed = map(Requirement, (_PACKAGE / "serving" / "requirements.txt").read_text().splitlines())
    machine = {"platform_machine": MACHINES[platform], "extra": extra}
    return [item.name for item in listed if not item.marker or item.marker.evaluate(machine)]


def grpc_packages(platform: str) -> tuple[str, ...]:
    return tuple(sorted({*server_packages(platform, "grpc")} - {*server_packages(platform)}))


def packages_for(info: ModelInfo, platform: str) -> tuple[str, ...]:
    # The user's packages get the same build of torch as a model would.
    torch = {*map(name_of, info.requirements)} & {*resolution.TORCH_PACKAGES}
    return with_server([*info.requires, *torch, *(["torch"] if torch else [])], platform)


def with_server(packages: Iterable[str], platform: str) -> tuple[str, ...]:
    return tuple(sorted({canonicalize_name(name) for name in (*server_packages(platform), *packages)}))


def _wheel_layers(runtime: Runtime, device: Target) -> dict[str, str]:
    """Each layer's pattern for the names of its wheels."""
    own = runtime.build_for(device)
    names = [n for n in own.packages if not n.startswith("nvidia-")] if own else runtime.large_packages
    large = {name: name for name in names}
    return {**(_CUDA_LAYERS if device == "gpu" else {}), **large, "wheels": ".*"}


def layer_names(info: ModelInfo) -> tuple[str, ...]:
    """From rarely to often changed."""
    wheels = _wheel_layers(runtimes.for_format(info.format, info.runtime), info.device)
    users = ["requirements"] if info.requirements else []
    return (*wheels, "bytecode", *users, "server", "model", "companions")


def _library_files(wheels: Sequence[Wheel], needs: resolution.Needs, whole: bool = False) -> list[tar.Member]:
    resolution.fetch(wheels, needs)
    files = (file for wheel in wheels for file in unpack.wheel_files(resolution.path_of(wheel), whole))
    return [file.under(LIBRARY) for file in files]


def _rules() -> str:
    return cache.key_of(LIBRARY, cache.file_sha256(Path(unpack.__file__)))


def _bytecode_inputs(wheels: Sequence[Wheel], base: tuple[Engine, Base] | None) -> list[object]:
    compiler = [cache.file_sha256(path) for path in (bytecode.SCRIPT, Path(bytecode.__file__))]
    return [_rules(), wheels, compiler, base and base[1].id]


def runtime_jobs(
    runtime: Runtime,
    device: Target,
    wheels: Sequence[Wheel],
    needs: resolution.Needs,
    base: tuple[Engine, Base] | None,
) -> dict[str, Callable[[], Layer]]:
    """What gives each layer that models share, by its name. The slowest comes first."""

    def unpacked(group: Sequence[Wheel], _scratch: Path) -> list[tar.Member]:
        return _library_files(group, needs)

    def compiled(scratch: Path) -> list[tar.Member]:
        if base is None:
            return []
        return bytecode.compile_in(base[0], base[1].id, LIBRARY, _library_files(wheels, needs), scratch)

    jobs: dict[str, Callable[[], Layer]] = {
        "bytecode": partial(layers.cached_layer, "bytecode", _bytecode_inputs(wheels, base), compiled)
    }
    left, rules = list(wheels), _rules()
    for name, pattern in _wheel_layers(runtime, device).items():
        group = [wheel for wheel in left if re.fullmatch(pattern, wheel.name)]
        left = [wheel for wheel in left if wheel not in group]
        jobs[name] = partial(layers.cached_layer, name, [rules, group], partial(unpacked, group))
    return jobs


def write_layers(
    folder: ModelFolder,
    wheels: Sequence[Wheel],
    runtime: Sequence[Wheel],
    needs: resolution.Needs,
    base: tuple[Engine, Base] | None,
) -> tuple[Layer, ...]:
    """Every layer above the base, from the cache where it can. Without a base, there is no bytecode.

    `runtime` are the wheels that the image would have without REQUIREMENTS. The others get their own layer.
    """
    info = folder.info
    chosen = [wheel for wheel in wheels if wheel in runtime]
    users = [wheel for wheel in wheels if wheel not in runtime]

    def users_files(scratch: Path) -> list[tar.Member]:
        files = _library_files(users, needs, whole=True)
        made = bytecode.compile_in(base[0], base[1].id, LIBRARY, files, scratch) if base and files else []
        return [*files, *(file for file in made if file.path.startswith(f"{LIBRARY}/"))]

    jobs = runtime_jobs(runtimes.for_format(info.format, info.runtime), info.device, chosen, needs, base)
    if info.requirements:
        inputs = _bytecode_inputs(users, base)
        jobs["requirements"] = partial(layers.cached_layer, "requirements", inputs, users_files)
    jobs["server"] = _server_layer
    for name, files in (("model", [folder.model_file]), ("companions", folder.companions)):
        jobs[name] = partial(layers.layer_of_files, name, {f"model/{file.name}": file for file in files})
    written = dict(zip(jobs, parallel.in_parallel(jobs.values()), strict=True))
    return tuple(written[name] for name in layer_names(info))


def _server_layer() -> Layer:
    files = [file for part in ("serving", "preprocessing") for file in (_PACKAGE / part).rglob("*")]
    sources = {
        f"{LIBRARY}/torchcrate/{file.relative_to(_PACKAGE).as_posix()}": file
        for file in [_PACKAGE / "__init__.py", *files]
        if file.suffix in (".py", ".html", ".css", ".js", ".json", ".binpb") and not file.name.startswith(".")
    }
    commands = [
        tar.from_bytes(f"usr/local/bin/{name}", _SCRIPT.format(module).encode(), executable=True)
        for name, module in _COMMANDS.items()
    ]
    return layers.layer_of_files("server", sources, *commands)
