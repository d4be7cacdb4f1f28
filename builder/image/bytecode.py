"""The bytecode layer. The root is read-only, so without it every start would compile torch again."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import cast

from torchcrate.builder import progress
from torchcrate.builder.errors import StepError
from torchcrate.builder.image import tar
from torchcrate.builder.image.engine import containers
from torchcrate.builder.image.engine.docker_api import Engine, asking

SCRIPT = Path(__file__).with_name("compile_bytecode.py")
# Large, and not imported to run a saved model. They still work, compiled on demand.
_COLD = ("/torch/testing/_internal/", "/torch/onnx/", "/torch/_inductor/", "/torch/_vendor/", "/f2py/")


def compile_in(
    engine: Engine, base_id: str, library: str, files: Iterable[tar.Member], scratch: Path
) -> list[tar.Member]:
    """The bytecode of `files`, which lie under `library`, and of the base's standard library."""
    sources = [file for file in files if file.path.endswith(".py") and not any(c in file.path for c in _COLD)]
    command = ["python3", "-B", "-s", "/compile.py", f"/{library}", "/bytecode"]
    with (
        progress.step("Compiling bytecode"),
        containers.created(
            engine, base_id, **containers.offline(command), user="0", environment={"PYTHONHASHSEED": "0"}
        ) as container,
        asking("compile bytecode"),
    ):
        container.put_archive("/", cast(bytes, tar.stream([*sources, tar.from_disk("compile.py", SCRIPT)])))
        if (outcome := containers.finish(container)).status != 0:
            raise StepError(f"Compiling bytecode in the base failed:\n{outcome.output_tail}")
        with (archive := scratch / "bytecode.tar").open("wb") as file:
            file.writelines(container.get_archive("/bytecode")[0])
    return [replace(file, path=file.path.removeprefix("bytecode/")) for file in tar.members(archive)]
