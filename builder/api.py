"""The workflows for Python programs. Settings are keyword arguments, named as in `torchcrate.yaml`.

Neither the environment nor that file is read. Progress goes to the logger `torchcrate`.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from torchcrate.builder.errors import InputError, StepError, TorchcrateError
from torchcrate.builder.export import out_dir
from torchcrate.builder.export.types import Export
from torchcrate.builder.image.smoke import require_passed
from torchcrate.builder.image.types import Image
from torchcrate.builder.settings import Settings
from torchcrate.builder.settings.resolve import from_keywords
from torchcrate.builder.workflows import deploy as deploying
from torchcrate.builder.workflows.export import publish_export, verified_export
from torchcrate.builder.workflows.image import check_image, make_image
from torchcrate.builder.workflows.push import push_image
from torchcrate.builder.workflows.smoke import check_on_cluster
from torchcrate.serving.folder import ModelInfo

if TYPE_CHECKING:
    from torch import nn

    from torchcrate.builder.sources.state_dict import Difference

__all__ = [
    "Exported",
    "InputError",
    "StepError",
    "TorchcrateError",
    "build_image",
    "compare",
    "deploy",
    "export",
    "push",
    "smoke",
]

Model: TypeAlias = "str | PathLike[str] | nn.Module"


@dataclass(frozen=True)
class Exported:
    """`artifact` is the model file, in its model folder under `out_dir`."""

    artifact: Path
    info: ModelInfo
    report: dict[str, Any]


def _prepare(model: Model, keywords: dict[str, Any]) -> tuple[Settings, Export | None]:
    if isinstance(model, str | PathLike):
        return from_keywords({**keywords, "model": fspath(model)}), None
    settings = from_keywords(keywords)
    return settings, verified_export(settings, model)


def export(model: Model, **settings: Any) -> Exported:
    """Save and verify a model: anything that MODEL takes, or a module, which is left as it was."""
    resolved, exported = _prepare(model, settings)
    exported = publish_export(resolved, exported)
    return Exported(
        out_dir.artifact_path(resolved.output.out_dir, exported), exported.folder.info, exported.report
    )


def build_image(model: Model, **settings: Any) -> Image:
    """Export, build, run the smoke test and tag. `str(image.reference)` is the image's name."""
    return make_image(*_prepare(model, settings))


def push(model: Model, *, registry: str, **settings: Any) -> str:
    """Build and push, and give `repository@sha256:...`."""
    return str(push_image(*_prepare(model, {**settings, "registry": registry})).reference)


def smoke(image: str, **settings: Any) -> dict[str, Any]:
    """Run an image's check in a container, or with `on_cluster=True` in the cluster, and give its verdict."""
    resolved = from_keywords(settings)
    if resolved.check.on_cluster:
        return dict(check_on_cluster(resolved, image)["on_cluster"])
    _, verdict = check_image(image, resolved.image.require_gpu)
    require_passed(verdict)
    return asdict(verdict)


def deploy(model: "str | PathLike[str] | None" = None, **settings: Any) -> dict[str, Any]:
    """Roll out a model or an `image`, and give what `deploy --json` prints. For a module, `push` it first."""
    if not isinstance(model, str | PathLike | None):
        raise InputError("`deploy` takes no module.", "`push` it, and give the result as `image`.")
    resolved = from_keywords({**settings, "model": model and fspath(model)})
    return deploying.deploy(resolved, deploying.choose_cluster(resolved))


def compare(
    left: str | PathLike[str], right: str | PathLike[str], ignore: Iterable[str] = ()
) -> "list[Difference]":
    """The parameters and buffers that differ between two checkpoints or exported files."""
    from torchcrate.builder.sources.checkpoint.compare import compare_files

    return compare_files(left, right, ignore)
