"""From settings to a verified model folder in the cache. Imports neither torch nor NumPy."""

import hashlib
import json
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torchcrate
from torchcrate.builder import cache, progress
from torchcrate.builder.errors import InputError
from torchcrate.builder.model import formats, sources
from torchcrate.builder.model.naming import model_name
from torchcrate.builder.model.result import Export
from torchcrate.builder.model.sources.identity import runs_user_code
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.preprocessing.errors import PictureError
from torchcrate.serving.folder import ModelFolder

if TYPE_CHECKING:
    from torch import nn

CAT = Path(__file__).parent / "sample" / "cat.png"
_MAX_SAMPLE_BYTES = 64 << 20
_FOLDER, _RECORD = "model", "record.json"
# What a model folder's bytes, or the checks that it passed, depend on.
_OWN_SOURCE = ("builder/model", "preprocessing", "serving/backends", "serving/tasks")
_OWN_FILES = ("comparison", "folder", "outputs")
_PACKAGES = ("torch", "torchvision", "numpy", "pillow")


def export_model(settings: ModelSettings, revisions: Mapping[str, str] = {}) -> Export:
    """Load, convert and verify MODEL, unless the cache has it. `revisions` pins Hugging Face repositories.

    A model that the user's code makes is exported on every call, so a command should keep the result.
    """
    sample = check(settings)
    if not cache.recall("samples", digest := hashlib.sha256(sample).hexdigest()):
        _picture_suffix(settings, sample)
        cache.remember("samples", digest, True)
    identity = sources.identify(settings, revisions)
    name = model_name(settings)

    def write(folder: Path) -> dict[str, Any]:
        from torchcrate.builder.model import worker

        arguments = (settings, dict(revisions), name, sample, _picture_suffix(settings, sample), folder)
        with progress.step(f"Exporting {name}"):
            return dict(worker.call("torchcrate.builder.model.convert:from_settings", *arguments))

    if runs_user_code(settings):
        return _stored_by_content(write)
    # Files count by their content, which `identity` and `digest` hold.
    plain = {key: value for key, value in settings if key != "model" and not isinstance(value, Path | None)}
    packages = (*_PACKAGES, *formats.named(settings.format).packages)
    key = cache.key_of(identity, name, plain, digest, _installed(packages), _own_source())

    def fill(path: Path) -> None:
        record = write(path / _FOLDER)
        (path / _RECORD).write_text(json.dumps(record))

    entry = cache.entry("models", key, fill)
    return _opened(entry, json.loads((entry / _RECORD).read_bytes()))


def export_module(module: "nn.Module", settings: ModelSettings) -> Export:
    """The same for a model in memory, in this process. `module` is left as it was."""
    from torchcrate.builder.model import convert

    sample = check(settings)
    suffix = _picture_suffix(settings, sample)
    return _stored_by_content(lambda folder: convert.from_module(module, settings, sample, suffix, folder))


def _stored_by_content(write: Callable[[Path], dict[str, Any]]) -> Export:
    """The same bytes land in the same folder, so the steps that follow stay cached. The report is new."""
    with tempfile.TemporaryDirectory(".partial", dir=cache.folder("models")) as scratch:
        made = Path(scratch) / _FOLDER
        record = write(made)

        def fill(path: Path) -> None:
            shutil.move(made, path / _FOLDER)

        key = cache.key_of({file.name: cache.file_sha256(file) for file in made.iterdir()})
        # Through JSON, as a cached report comes.
        return _opened(cache.entry("models", key, fill), json.loads(json.dumps(record)))


def check(settings: ModelSettings) -> bytes:
    """Refuse settings that cannot work together, and read the sample."""
    formats.check(settings)
    path = settings.sample_image or CAT
    if (size := path.stat().st_size) > _MAX_SAMPLE_BYTES:
        raise InputError(
            f"SAMPLE_IMAGE={path} has {progress.human_size(size)}, and goes into the image.",
            f"Give a picture of at most {progress.human_size(_MAX_SAMPLE_BYTES)}.",
        )
    return path.read_bytes()


def _picture_suffix(settings: ModelSettings, sample: bytes) -> str:
    """Check that the sample decodes. Its suffix comes from its content, as the cache key does."""
    from torchcrate.preprocessing.decode import decode

    try:
        decode(sample)
    except PictureError as error:
        raise InputError(
            f"SAMPLE_IMAGE={settings.sample_image} is no usable picture: {error}",
            "Give a JPEG, PNG or WebP file, or leave SAMPLE_IMAGE out for the bundled cat.",
        ) from error
    marks = {b"\x89PNG": ".png", b"\xff\xd8": ".jpg", b"RIFF": ".webp", b"GIF8": ".gif", b"BM": ".bmp"}
    return next((suffix for mark, suffix in marks.items() if sample.startswith(mark)), ".picture")


def _opened(entry: Path, record: dict[str, Any]) -> Export:
    for note in record["report"]["notes"]:
        progress.note("%s", note)
    return Export(ModelFolder.open(entry / _FOLDER), record["report"])


def _installed(packages: Iterable[str]) -> list[str]:
    """Versions as the names of their metadata folders, which is far quicker than importlib.metadata."""
    prefixes = tuple(f"{package}-" for package in packages)
    found = [f"python-{platform.python_version()}"]
    for folder in filter(os.path.isdir, sys.path):
        names = (name.lower() for name in os.listdir(folder))  # noqa: PTH208
        found += sorted(name for name in names if name.startswith(prefixes) and name.endswith("-info"))
    return found


def _own_source() -> str:
    root = Path(torchcrate.__file__).parent
    files = [file for part in _OWN_SOURCE for file in sorted((root / part).rglob("*.py"))]
    files += [root / "serving" / f"{name}.py" for name in _OWN_FILES]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()
