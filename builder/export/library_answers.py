"""What a model's own library answers for a few pictures, and whether it prepares them as the recipe does."""

import copy
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from torchcrate.builder import progress
from torchcrate.builder.errors import StepError
from torchcrate.builder.settings.fields import size_text
from torchcrate.builder.source_lines import explain
from torchcrate.builder.sources.library import Library
from torchcrate.builder.sources.loaded import Loaded
from torchcrate.builder.sources.snapshot import undone
from torchcrate.preprocessing.decode import decode
from torchcrate.preprocessing.pipeline import Prepared
from torchcrate.preprocessing.recipe import Placement, Recipe
from torchcrate.serving.folder import ModelInfo
from torchcrate.serving.outputs import Batch, Row
from torchcrate.serving.predictor import Predictor
from torchcrate.serving.tasks.base import Answer

# Height and width. Odd sides show how a library rounds, and one picture is enlarged by most recipes.
_TALL, _WIDE = (487, 331), (151, 346)
# In levels of 255. One library's resize differs by a level in some values from one CPU to another.
# One that resizes floats skips two roundings, which move a value by a third of a level on average.
_MEAN_ERROR, _LARGEST_ERROR = 0.35, 32


@dataclass(frozen=True)
class Case:
    """`prepared` is torchcrate's input. `row` and `answer` are the library's, where it was asked."""

    title: str
    prepared: Prepared
    is_same_input: bool  # False if the library's own input differs by rounding
    row: Row | None = None
    answer: Answer | None = None


@dataclass(frozen=True)
class LibraryAnswers:
    name: str
    cases: list[Case] = field(default_factory=list)
    not_compared: dict[str, str] = field(default_factory=dict)  # the reason, by stage


def record(loaded: Loaded, info: ModelInfo, sample: bytes) -> LibraryAnswers | None:
    """Call it while `loaded.module` is in fp32: the library may share it."""
    if (library := loaded.library) is None:
        return None
    answers, changed_by = LibraryAnswers(library.name), loaded.origins.changed_by
    if "model" in changed_by:
        answers.not_compared["model"] = f"{changed_by['model']} changed the model"
    if setting := changed_by.get("model") or changed_by.get("task"):
        answers.not_compared["postprocessing"] = f"{setting} changed the answer"
    with progress.step(f"Asking {library.name}"), undone(loaded.module):
        for picture in _pictures(library, info, sample, answers):
            answers.cases.append(_case(library, info, picture, changed_by.get("recipe"), answers))
    return answers


def _pictures(library: Library, info: ModelInfo, sample: bytes, answers: LibraryAnswers) -> list[bytes]:
    """Made from the sample, so that a detector finds something in them."""
    upright = decode(sample, white_level=info.recipe.white_level)
    tall = upright.resize(_TALL[::-1])
    wide = upright.transpose(Image.Transpose.FLIP_LEFT_RIGHT).resize(_WIDE[::-1])
    with suppress(Exception):  # `_case` reports a library that fails
        if library.preprocess(tall).shape != library.preprocess(wide).shape:
            answers.not_compared["resizing"] = (
                "the library sizes each picture by its shape, while the file takes all at "
                f"{size_text(info.recipe.size)} with FIT={info.recipe.fit}. For a picture of another size, "
                "their answers can differ"
            )
            return [_encoded(upright.resize(info.recipe.size[::-1]), "PNG"), sample]
    return [sample, _encoded(tall, "JPEG"), _encoded(wide, "PNG")]


def _encoded(picture: Image.Image, kind: str) -> bytes:
    file = io.BytesIO()
    Image.fromarray(np.asarray(picture)).save(file, kind)  # without the sample's metadata
    return file.getvalue()


def _case(
    library: Library, info: ModelInfo, data: bytes, changed_by: str | None, answers: LibraryAnswers
) -> Case:
    recipe, picture = info.recipe, decode(data, white_level=info.recipe.white_level)
    size = (picture.height, picture.width)
    title = f"a picture of {size[0]}x{size[1]}"
    prepared, inputs = Predictor(info).preprocess(data), None
    if size == recipe.size or "resizing" not in answers.not_compared:
        try:
            inputs = _own_input(library, picture, prepared, recipe, title, "resizing" in answers.not_compared)
        except StepError:
            if changed_by is None:
                raise
            answers.not_compared["preprocessing"] = f"{changed_by} changed the recipe"
    if inputs is None:
        if size == recipe.size:
            answers.not_compared.setdefault("preprocessing", f"{library.name} gives no input of this size")
        # Both sides take torchcrate's input as if it were the picture, so neither has to undo a resize.
        inputs, picture = prepared.array, Image.new("RGB", recipe.size[::-1])
        prepared = replace(prepared, placement=Placement(recipe.size, (1.0, 1.0), (0.0, 0.0)))
    case = Case(title, prepared, np.allclose(inputs, prepared.array, rtol=1e-5, atol=1e-5))
    if "model" in answers.not_compared:
        return case
    with _failures_of(library, "model", title):
        outputs = library.run(inputs.copy())
        case = replace(case, row=copy.deepcopy(library.row(outputs)))
    if "postprocessing" in answers.not_compared:
        return case
    with _failures_of(library, "postprocessing", title):
        return replace(case, answer=library.postprocess(outputs, picture))


def _own_input(
    library: Library, picture: Image.Image, ours: Prepared, recipe: Recipe, title: str, size_varies: bool
) -> Batch | None:
    """The library's input, if it matches `ours`. None if it has another size by design."""
    with _failures_of(library, "preprocessing", title):
        theirs = np.asarray(library.preprocess(picture), np.float32)
    if size_varies and theirs.shape[1:] != ours.array.shape[1:]:
        return None
    if difference := _input_difference(ours.array, theirs, recipe):
        raise StepError(
            f"The preprocessing differs from that of {library.name} for {title}: {difference}.",
            "Set the recipe as the library has it (IMAGE_SIZE, RESIZE, FIT, INTERPOLATION, RESIZER, "
            "CHANNELS, PIXEL_SCALE, MEAN, STD), and report this as a bug in torchcrate.",
        )
    return theirs


def _input_difference(ours: Batch, theirs: Batch, recipe: Recipe) -> str | None:
    if ours.shape != theirs.shape:
        return f"the input has the shape {list(ours.shape)} instead of {list(theirs.shape)}"
    level = (recipe.pixel_scale / 255 / np.array(recipe.std)).reshape(-1, 1, 1)

    def matches(candidate: Batch) -> bool:
        errors = np.abs(candidate - theirs) / level
        return bool(errors.mean() <= _MEAN_ERROR and errors.max() <= _LARGEST_ERROR)

    def standardised(array: Batch) -> Batch:
        spread = array.std(axis=(1, 2), keepdims=True).clip(1e-12)
        return np.asarray((array - array.mean(axis=(1, 2), keepdims=True)) / spread)

    def rescaled(candidate: Batch) -> Batch:
        spread, middle = theirs.std(axis=(1, 2), keepdims=True), theirs.mean(axis=(1, 2), keepdims=True)
        return np.asarray(standardised(candidate) * spread + middle)

    if matches(ours):
        return None
    cause = "another size, crop or resize filter"
    if matches(rescaled(ours)):
        cause = "another MEAN, STD or PIXEL_SCALE"
    elif matches(rescaled(ours[::-1])):
        cause = "another order of CHANNELS"
    error = (np.abs(ours - theirs) / level).mean()
    return f"the input is off by {error:.3g} of 255 levels on average, as after {cause}"


@contextmanager
def _failures_of(library: Library, stage: str, title: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise StepError(
            f"The {stage} of {library.name} itself fails on {title}: {explain(error)}",
            "Check that the model predicts in its own library, with these settings.",
        ) from error
