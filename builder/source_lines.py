"""Finds the line of a model's own code behind a failure."""

import linecache
import re
import traceback
from collections.abc import Iterable
from pathlib import Path

import torchcrate
from torchcrate.builder.errors import StepError, TorchcrateError
from torchcrate.serving.errors import last_line

Site = tuple[str, int]

_OURS = tuple(
    f"{Path(torchcrate.__file__).parent / part}/" for part in ("builder", "serving", "preprocessing")
)
_STANDARD_LIBRARY = f"{Path(traceback.__file__).parent}/"
_FRAMEWORK = re.compile(r"-packages/(torch|numpy|onnx\w*|sympy)/")
_PYTHON_PLACE = re.compile(r'File "([^"]+)", line (\d+)')
_TRACER_PLACE = re.compile(r"^(/.+?)\((\d+)\): ", re.MULTILINE)


def is_model_code(file: str) -> bool:
    """False for torchcrate, torch and Python itself; torchvision's and timm's models count as model code."""
    standard = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
    return not (standard or file.startswith(("<", "code/", *_OURS)) or _FRAMEWORK.search(file))


def first_in_model(sites: Iterable[Site]) -> Site | None:
    return next((site for site in sites if is_model_code(site[0])), None)


def sites_in(text: str) -> list[Site]:
    """The places that one of torch's messages names, innermost first."""
    places = _PYTHON_PLACE.findall(text)
    if "most recent call last" in text:
        places.reverse()
    return [(file, int(line)) for file, line in (*_TRACER_PLACE.findall(text), *places)]


def site_of(error: BaseException) -> Site | None:
    """The innermost line of model code that the error or its causes name."""
    frames = [(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)]
    found = first_in_model([*sites_in(str(error)), *reversed(frames)])
    return found or (site_of(error.__cause__) if error.__cause__ else None)


def show(site: Site | None) -> str:
    """An indented `file:line` and its code, to follow a sentence; or nothing."""
    if site is None:
        return ""
    return f"\n  {site[0]}:{site[1]}\n    {linecache.getline(*site).strip()}".rstrip()


def explain(error: BaseException) -> str:
    return f"{type(error).__name__}: {last_line(error).rstrip(':')}{show(site_of(error))}"


def crash_report(error: BaseException) -> TorchcrateError | None:
    """A message, if the failure is the model's and no bug of ours."""
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", str(error)):
        return StepError(f"Out of memory: {last_line(error)}.", "Lower BATCH_SIZE or IMAGE_SIZE.")
    if site_of(error) is None:
        return None
    return StepError(f"The model's code raised {explain(error)}", "Check that it runs in plain Python.")
