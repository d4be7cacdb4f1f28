"""From settings to a verified model folder in the cache. Imports no torch."""

import hashlib
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torchcrate
from torchcrate.builder import cache, progress, sources, worker
from torchcrate.builder.errors import InputError
from torchcrate.builder.export import formats, hooked, quantise
from torchcrate.builder.export.types import Export, Packages, Sample
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources.naming import model_name
from torchcrate.preprocessing.errors import PictureError
from torchcrate.serving.folder import ModelFolder

if TYPE_CHECKING:
    from torch import nn

CAT = Path(__file__).parents[1] / "sample" / "cat.png"
_MAX_SAMPLE_BYTES = 64 << 20
_FOLDER, _REPORT = "model", "report.json"


def export_model(
    settings: ModelSettings, revisions: Mapping[str, str] = {}, packages: Packages | None = None
) -> Export:
    """Load, convert and verify MODEL, unless the cache has it. `revisions` pins Hugging Face repositories.

    A model that the user's code makes is exported on every call, so a command should keep the result.
    """
    return _in_stages(settings, packages, lambda plain, sample: _export_model(plain, revisions, sample))


def _in_stages(
    settings: ModelSettings, packages: Packages | None, model: Callable[[ModelSettings, Sample], Export]
) -> Export:
    """The model, then its hooks, and then int8, whose pictures go through the hooks."""

    def with_hooks(plain: ModelSettings) -> Export:
        return _with_hooks(plain, packages, lambda sample: model(plain, sample))

    if settings.precision == quantise.PRECISION:
        return quantise.export(settings, with_hooks, _software())
    if settings.calibrate:
        progress.note("CALIBRATE is not used with PRECISION=%s.", settings.precision)
    return with_hooks(quantise.unquantised(settings))


def _with_hooks(
    settings: ModelSettings, packages: Packages | None, model: Callable[[Sample], Export]
) -> Export:
    picture = check(settings)
    if not (suffix := cache.recall("suffixes", digest := hashlib.sha256(picture).hexdigest())):
        cache.remember("suffixes", digest, suffix := _picture_suffix(settings, picture))
    sample = Sample(picture, suffix, settings.white_level)
    if not (settings.hooks or settings.requirements):
        return model(sample)
    assert packages or not settings.requirements, "The caller installs REQUIREMENTS."
    return hooked.export(settings.hooks, packages or Packages(), sample, model)


def _export_model(settings: ModelSettings, revisions: Mapping[str, str], sample: Sample) -> Export:
    digest = [hashlib.sha256(part or b"").hexdigest() for part in (sample.picture, sample.array)]
    identity = sources.identify(settings, revisions)
    name = model_name(settings)

    def write(folder: Path) -> dict[str, Any]:
        arguments = (settings, dict(revisions), name, sample, folder)
        with progress.step(f"Exporting {name}"):
            return dict(worker.call("torchcrate.builder.export.convert:from_settings", *arguments))

    if settings.allow_pickle or settings.trust_remote_code or sources.source_of(settings).runs_user_code:
        return _stored_by_content(write)
    # Files count by their content, which `identity` and `digest` hold.
    plain = {key: value for key, value in settings if key != "model" and not isinstance(value, Path | None)}
    may_change_format = "format" not in settings.model_fields_set
    key = cache.key_of(identity, name, plain, may_change_format, digest, _software())

    def fill(path: Path) -> None:
        report = write(path / _FOLDER)
        (path / _REPORT).write_text(json.dumps(report))

    entry = cache.entry("models", key, fill)
    return _opened(entry, json.loads((entry / _REPORT).read_bytes()))


def export_module(module: "nn.Module", settings: ModelSettings, packages: Packages | None = None) -> Export:
    """The same for a model in memory, in this process. `module` is left as it was."""
    from torchcrate.builder.export import convert

    def model(plain: ModelSettings, sample: Sample) -> Export:
        return _stored_by_content(lambda folder: convert.from_module(module, plain, sample, folder))

    return _in_stages(settings, packages, model)


def _stored_by_content(write: Callable[[Path], dict[str, Any]]) -> Export:
    """The same bytes land in the same folder, so the steps that follow stay cached. The report is new."""
    with tempfile.TemporaryDirectory(".partial", dir=cache.folder("models")) as scratch:
        made = Path(scratch) / _FOLDER
        report = write(made)

        def fill(path: Path) -> None:
            shutil.move(made, path / _FOLDER)

        key = cache.key_of({file.name: cache.file_sha256(file) for file in made.iterdir()})
        # Through JSON, as a cached report comes.
        return _opened(cache.entry("models", key, fill), json.loads(json.dumps(report)))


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


def _opened(entry: Path, report: dict[str, Any]) -> Export:
    for note in report["notes"]:
        progress.note("%s", note)
    return Export(ModelFolder.open(entry / _FOLDER), report)


def _software() -> str:
    """Changes with Python, with any installed package, and with torchcrate's own source."""
    root = Path(torchcrate.__file__).parent
    files = [
        file
        for part in ("builder", "serving", "preprocessing")
        for file in sorted((root / part).rglob("*.py"))
    ]
    return cache.key_of(sys.version, _packages(), [cache.file_sha256(file) for file in files])


def _packages() -> list[str]:
    """A dist-info folder's name holds the version. Parsing every package's metadata would slow each run."""
    folders = [Path(folder) for folder in sys.path]
    wheels = [path.name for folder in folders for path in folder.glob("*.dist-info")]
    eggs = [metadata.Distribution.at(path) for folder in folders for path in folder.glob("*.egg-info")]
    return sorted([*wheels, *(f"{egg.name} {egg.version}" for egg in eggs)])
