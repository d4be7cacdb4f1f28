"""`make gpu-wheels`: what `scripts.gpu.report` needs on an x86-64 Linux machine that has only torch."""

import argparse
import re
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

import uv
from packaging.requirements import Requirement

from torchcrate.builder.cli import console
from torchcrate.builder.errors import InputError, StepError, TorchcrateError

from .report import REPOSITORY, TARGET_FILE

_TOOLS = ("psutil", "pytest", "pytest-timeout")
# Large, and used only for gRPC, downloads and choosing an image's wheels.
_UNUSED = ("grpcio", "huggingface-hub", "protobuf", "uv")
_PLATFORMS = [f"manylinux_2_{glibc}_x86_64" for glibc in range(28, 4, -1)] + ["manylinux2014_x86_64"]
_TORCHVISION_AHEAD = 15  # torch 2.11.0 goes with torchvision 0.26.0


def _run(*command: str | Path, text: str = "") -> str:
    done = subprocess.run(command, input=text, capture_output=True, text=True, cwd=REPOSITORY)
    if done.returncode:
        raise StepError(
            f"The wheels could not be gathered:\n{done.stderr.strip()[-1500:]}",
            "Check the network, and the versions of Python and torch that you gave.",
        )
    return done.stdout


def _pins(python: str, torch: str) -> list[str]:
    """The locked versions, but for torchvision, which must match the machine's torch."""
    if not (release := re.fullmatch(r"2\.(\d+)(\.\d+)?(\+\w+)?", torch)):
        raise InputError(f"--torch {torch} is not a version of torch.", "Give one such as 2.11.0.")
    declared = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = [text for text in declared if Requirement(text).name not in ("torch", "torchvision", *_UNUSED)]
    pinned = _run(
        *(uv.find_uv_bin(), "pip", "compile", "-", "--quiet", "--no-header", "--no-annotate"),
        *("--python-version", python, "--python-platform", "x86_64-manylinux_2_28"),
        *("--constraints", "requirements.lock", "--constraints", "requirements-dev.lock"),
        text="\n".join([*wanted, *_TOOLS]),
    )
    return [*pinned.split(), f"torchvision==0.{int(release[1]) + _TORCHVISION_AHEAD}{release[2] or '.0'}"]


def gather(folder: Path, python: str, torch: str, limit_mb: float) -> float:
    """Gives the megabytes. An earlier set is replaced only by a whole new one."""
    earlier = list(folder.glob("*"))
    if earlier and not (folder / TARGET_FILE).is_file():
        raise InputError(f"{folder} holds other files.", "Give --out an empty folder.")
    pins = _pins(python, torch)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent.absolute()) as fresh:
        _run(
            *(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"),
            *("--python-version", python, *(f"--platform={name}" for name in _PLATFORMS)),
            *("--dest", fresh, *pins),
        )
        # The builder imports uv, but only an image's build runs its program, which is large.
        with zipfile.ZipFile(Path(fresh, "uv-without-its-program.whl"), "w") as archive:
            for module in Path(uv.__file__).parent.glob("*.py"):
                archive.write(module, f"uv/{module.name}")
        sizes = {wheel: wheel.stat().st_size / 1e6 for wheel in Path(fresh).iterdir()}
        if (total := sum(sizes.values())) > limit_mb:
            largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
            shown = ", ".join(f"{wheel.name.partition('-')[0]} {sizes[wheel]:.1f}" for wheel in largest)
            raise StepError(
                f"The wheels take {total:.1f} MB, and the limit is {limit_mb:g}. The largest are {shown}.",
                "Raise --limit-mb if the machine has room for them.",
            )
        folder.mkdir(exist_ok=True)
        for wheel in folder.glob("*.whl"):
            wheel.unlink()
        (folder / TARGET_FILE).write_text(f"{python}\n")
        for wheel in sizes:
            wheel.rename(folder / wheel.name)
    return total


def main() -> int:
    parser = argparse.ArgumentParser("make gpu-wheels ARGS=", description=__doc__)
    parser.add_argument("--python", default="3.12", choices=["3.11", "3.12", "3.13"], help="default: 3.12")
    parser.add_argument("--torch", default="2.11.0", help="the machine's; default: 2.11.0")
    parser.add_argument("--limit-mb", type=float, default=50, help="default: 50")
    parser.add_argument("--out", type=Path, default=Path("out/gpu-wheels"), help="default: out/gpu-wheels")
    options = parser.parse_args()
    try:
        total = gather(options.out, options.python, options.torch, options.limit_mb)
    except TorchcrateError as error:
        console.error(error)
        return error.exit_status
    print(
        f"{options.out} holds {total:.1f} MB for Python {options.python} and torch {options.torch}.\n"
        "ONNX's packages are too large to bring, so the ONNX checks run only if the machine has them.\n"
        "Copy the checkout with that folder, and run there:\n"
        f"  python3 -m scripts.gpu.report --wheels {options.out}"
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
