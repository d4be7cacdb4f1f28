"""The registry of formats. A format writes a model file and reads its weights back."""

import importlib.util
import pkgutil
from collections.abc import Callable

from torchcrate.builder.errors import InputError
from torchcrate.builder.export.formats.base import Format
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.serving import runtimes
from torchcrate.serving.runtimes.base import Runtime

FORMATS = {
    "torchscript": "torchcrate.builder.export.formats.torchscript:TorchScript",
    "export": "torchcrate.builder.export.formats.exported_program:ExportedProgram",
    "onnx": "torchcrate.builder.export.formats.onnx:Onnx",
}


def named(name: str) -> Format:
    format: Format = pkgutil.resolve_name(FORMATS[name])()
    return format


def check(settings: ModelSettings) -> None:
    """Refuse a format, runtime, device, precision and method that do not go together."""
    chosen, setting = named(settings.format), f"FORMAT={settings.format}"
    if settings.runtime not in (None, *(able := runtimes.names_for(settings.format))):
        its_own = " or ".join(runtimes.named(str(settings.runtime)).formats)
        raise InputError(
            f"RUNTIME={settings.runtime} cannot run {setting}.",
            f"Use RUNTIME={' or '.join(able)}, or leave it out; or use FORMAT={its_own}.",
        )
    runtime = runtimes.for_format(settings.format, settings.runtime)
    if settings.runtime:
        setting += f" RUNTIME={settings.runtime}"
    if settings.device not in runtime.devices and not runtime.build_for(settings.device):
        raise InputError(
            f"{setting} does not go with DEVICE={settings.device}: "
            f"its image holds {runtime.title} for the CPU only.",
            f"Use {setting} DEVICE=cpu; for a GPU, "
            f"{_formats_where(lambda other: settings.device in other.devices)}.",
        )
    if settings.precision not in runtime.precisions:
        raise InputError(
            f"{setting} does not go with PRECISION={settings.precision}: "
            f"{runtime.title}'s kernels compute in {' or '.join(runtime.precisions)}.",
            f"Use PRECISION=fp32, or {_formats_where(lambda other: settings.precision in other.precisions)}.",
        )
    if settings.precision == "fp16" and settings.device == "cpu":
        raise InputError(
            "PRECISION=fp16 does not go with DEVICE=cpu: most CPUs have no fp16 arithmetic, "
            "so the model would run many times slower than in fp32.",
            "Use PRECISION=fp32 or bf16 with DEVICE=cpu, or PRECISION=fp16 with DEVICE=gpu.",
        )
    if settings.method not in ("auto", *chosen.method_choices):
        raise InputError(
            f"METHOD={settings.method} is a way to make TorchScript, and FORMAT is {settings.format}.",
            "Leave METHOD out, or use FORMAT=torchscript.",
        )
    for extra, packages in ((settings.format, chosen.packages), (settings.runtime, runtime.packages)):
        if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
            raise InputError(
                f"{setting} needs {', '.join(missing)}.", f"Install them: pip install 'torchcrate[{extra}]'"
            )


def _formats_where(suits: Callable[[Runtime], bool]) -> str:
    return " or ".join(f"FORMAT={name}" for name in FORMATS if suits(runtimes.for_format(name)))
