"""The model folder: `model.json` and the files that it names. Standard library only."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Self

from torchcrate.preprocessing.recipe import Recipe
from torchcrate.serving.errors import FolderError

FORMAT_VERSION = 2
INFO_FILE = "model.json"
TF32_TOLERANCE = 1e-2  # the largest relative error on a GPU that may use TF32

Task = str  # a name in `tasks.TASKS`
Precision = Literal["fp32", "fp16", "bf16", "int8"]
Target = Literal["gpu", "cpu"]
Basis = Literal["checked", "given", "assumed"]  # against the model's library, by the user, or by torchcrate


@dataclass(frozen=True)
class TensorSpec:
    """`shape` starts with the batch; -1 varies. `dtype` is NumPy's name for it."""

    name: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Weights:
    """`sha256` covers the tensors' values, so it is the same however they were stored."""

    source: str
    sha256: str
    licence: str | None = None


@dataclass(frozen=True)
class HooksFile:
    name: str
    sha256: str
    functions: tuple[str, ...]  # "preprocess", "postprocess" or both


@dataclass(frozen=True)
class ModelInfo:
    """What `model.json` holds. It goes into the image, so it has no path, date or timing."""

    name: str
    file: str
    format: str
    method: str
    device: Target
    precision: Precision
    batch_size: int
    task: Task
    recipe: Recipe
    labels: tuple[str, ...] | None
    input: TensorSpec
    outputs: tuple[TensorSpec, ...]
    weights: Weights
    tolerances: dict[str, float]  # largest relative error, by "cpu" and "cuda"
    versions: dict[str, str]  # of the packages that exported the file
    requires: tuple[str, ...]  # the packages that run the file: torch, torchvision, onnxruntime...
    sample: str
    expected: str
    probabilities: bool = False  # the model itself ends in a softmax or a sigmoid
    answer: str | None = None  # the file with the sample's final answer; format version 1 has none
    runtime: str | None = None  # None for the format's usual one
    fixed_batch: bool = False  # the file takes exactly `batch_size` pictures
    provenance: dict[str, Basis] | None = None  # of "recipe", "task" and any "labels"; None if not recorded
    library: str | None = None  # the one whose answers the file was compared with
    hooks: HooksFile | None = None
    requirements: tuple[str, ...] = ()  # the user's own, such as "shapely>=2"
    file_sha256: str | None = None  # where the tolerance is too wide to show slight damage

    def to_json(self) -> str:
        data = {"format_version": FORMAT_VERSION, **asdict(self)}
        if self.answer is None:
            data["format_version"] = 1
            del data["answer"]
        if self.file_sha256 is None:
            del data["file_sha256"]
        return json.dumps(data, indent=1) + "\n"

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        def spec(item: dict[str, Any]) -> TensorSpec:
            return TensorSpec(item["name"], item["dtype"], tuple(item["shape"]))

        if data.get("format_version", 1) > 1 and not (isinstance(data["answer"], str) and data["answer"]):
            raise ValueError("it names no file as its answer")
        fields = {name: value for name, value in data.items() if name in cls.__dataclass_fields__}
        fields.update(
            recipe=Recipe.from_json(data["recipe"]),
            labels=None if data["labels"] is None else tuple(data["labels"]),
            input=spec(data["input"]),
            outputs=tuple(map(spec, data["outputs"])),
            weights=Weights(**data["weights"]),
            requires=tuple(data["requires"]),
            requirements=tuple(data.get("requirements", ())),
        )
        if hooks := data.get("hooks"):
            fields["hooks"] = HooksFile(hooks["name"], hooks["sha256"], tuple(hooks["functions"]))
        return cls(**fields)


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    info: ModelInfo

    @property
    def model_file(self) -> Path:
        return self.path / self.info.file

    @property
    def sample_file(self) -> Path:
        return self.path / self.info.sample

    @property
    def expected_file(self) -> Path:
        return self.path / self.info.expected

    @property
    def answer_file(self) -> Path | None:
        return None if self.info.answer is None else self.path / self.info.answer

    @property
    def companions(self) -> tuple[Path, ...]:
        """Everything but the model file that belongs in an image."""
        files = (self.path / INFO_FILE, self.sample_file, self.expected_file, self.answer_file)
        hooks = self.info.hooks and self.path / self.info.hooks.name
        return tuple(file for file in (*files, hooks) if file)

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read a folder, given the folder or the model file in it (which `export` prints)."""
        path = path.parent if path.is_file() else path
        remedy = "Give a folder that `torchcrate export` wrote."
        try:
            data = json.loads((path / INFO_FILE).read_bytes())
            if data["format_version"] > FORMAT_VERSION:
                raise FolderError(
                    f"{path} has format version {data['format_version']}, and this torchcrate reads up to "
                    f"version {FORMAT_VERSION}. Upgrade torchcrate."
                )
            return cls(path, ModelInfo.from_json(data))
        except OSError as error:
            raise FolderError(f"Cannot read {path / INFO_FILE}: {error.strerror}. {remedy}") from error
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise FolderError(f"{path / INFO_FILE} is damaged ({error!r}). {remedy}") from error
