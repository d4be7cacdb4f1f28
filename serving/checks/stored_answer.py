"""The self-check's second half: `model.json` must turn the model's outputs into the answer stored at export.

The answer is made from the stored outputs, which the live ones have just matched. So a device's rounding,
which can reorder classes or move a mask's edge, never reaches this comparison.
"""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from torchcrate.preprocessing.pipeline import Prepared
from torchcrate.serving.errors import FolderError, last_line
from torchcrate.serving.folder import INFO_FILE, ModelFolder, ModelInfo
from torchcrate.serving.outputs import Row
from torchcrate.serving.predictor import Predictor
from torchcrate.serving.tasks import masks
from torchcrate.serving.tasks.base import Options

# One picture shows only some classes, and one shape. These decide the answers for all the others.
_SETTINGS = ("task", "labels", "probabilities", "outputs", "recipe", "precision")
_PNG_KEYS = ("mask", "png")
_NEAR_ZERO = 1e-6
_LAST_DIGITS = 1e-4  # a softmax can differ by this much between processors, once it is cut to six digits


class OtherResultError(FolderError):
    """The postprocess hook does not give the stored result."""

    def __init__(self, found: str) -> None:
        super().__init__(found)
        self.found = found

    def __str__(self) -> str:
        return (
            f"The postprocess hook's result for the sample is not the verified one: {self.found}. Check that "
            "the hook depends only on its arguments, and pin its packages' versions in REQUIREMENTS."
        )


def text_of(info: ModelInfo, row: Row, sample: Prepared, path: Path | None = None) -> str:
    """The content of the answer file. With hooks, `path` is the folder."""
    fields, predictor = asdict(info), Predictor(info, path=path)
    given = predictor.answer(row, sample, Options(min_score=0)) if predictor.task.stores_answer else None
    stored = {"settings": {name: fields[name] for name in _SETTINGS}, "answer": given}
    if info.hooks:
        stored["hooks"] = fields["hooks"]
    if predictor.reshapes:
        stored["result"] = predictor.postprocess(row, sample)
    return json.dumps(stored) + "\n"


def require_same(folder: ModelFolder, row: Row, sample: Prepared) -> None:
    """Raises FolderError. A folder of format version 1 stores no answer, and passes."""
    if (file := folder.answer_file) is None:
        return
    try:
        stored = json.loads(file.read_bytes())
        settings = {name: stored["settings"][name] for name in _SETTINGS}
        # The settings come first: with a wrong task or output there may be no answer at all.
        settings["hooks"] = stored.get("hooks")
        found = _difference(json.loads(folder.info.to_json()), settings, "", 0)
        if not found:
            made = json.loads(text_of(folder.info, row, sample, folder.path))
            found = _difference(given := made["answer"], stored["answer"], "answer", _LAST_DIGITS)
            if given and not found and not stored["answer"]:
                raise ValueError("its answer is empty")
            if (
                not found
                and "result" in made
                and (other := _other_result(made["result"], stored["result"], "result"))
            ):
                raise OtherResultError(other)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise FolderError(f"Cannot read {file}: {last_line(error)}. Export the model again.") from error
    if found:
        raise FolderError(
            f"The answers would differ from those that were verified: {found} as in {file.name}. "
            f"Export the model again with the settings that you want, and leave {INFO_FILE} as it is written."
        )


def _other_result(actual: Any, stored: Any, place: str) -> str | None:
    """A hook's keys mean nothing here: each one counts, and a PNG may stand under any."""
    if isinstance(actual, dict) and isinstance(stored, dict):
        if actual.keys() != stored.keys():
            return f"{place} has the keys {list(actual)!r:.80}, not {list(stored)!r:.80}"
        parts = [(actual[key], stored[key], f"{place}[{key!r}]") for key in stored]
    elif isinstance(actual, list) and isinstance(stored, list) and len(actual) == len(stored):
        parts = [(*pair, f"{place}[{at}]") for at, pair in enumerate(zip(actual, stored, strict=True))]
    elif isinstance(actual, float) and isinstance(stored, float):
        same = math.isclose(actual, stored, rel_tol=_LAST_DIGITS, abs_tol=_NEAR_ZERO)
        return None if same else f"{place} is {actual}, not {stored}"
    elif actual != stored and masks.is_encoded(actual) and masks.is_encoded(stored):
        return _difference(actual, stored, f"{place}'s png", 0)
    else:
        return None if actual == stored else f"{place} is {actual!r:.80}, not {stored!r:.80}"
    return next(filter(None, (_other_result(*part) for part in parts)), None)


def _difference(actual: Any, stored: Any, place: str, tolerance: float) -> str | None:
    """The first one, in words. A later release may add keys to an answer, so only the stored ones count."""
    if actual == stored:
        return None
    if isinstance(actual, dict) and isinstance(stored, dict):
        parts = [(actual.get(key), stored[key], f"{place}.{key}".lstrip(".")) for key in stored]
    elif isinstance(actual, list) and isinstance(stored, list):
        if len(actual) != len(stored):
            return f"{place} has {len(actual)} items, not {len(stored)}"
        parts = [(*pair, f"{place}[{at}]") for at, pair in enumerate(zip(actual, stored, strict=True))]
    elif isinstance(actual, str) and isinstance(stored, str) and place.endswith(_PNG_KEYS):
        # Another zlib writes the same pixels as other bytes.
        same = np.array_equal(np.asarray(masks.decoded(actual)), np.asarray(masks.decoded(stored)))
        return None if same else f"{place} does not have the same pixels"
    elif isinstance(actual, float) and isinstance(stored, float):
        return (
            None if math.isclose(actual, stored, rel_tol=tolerance) else f"{place} is {actual}, not {stored}"
        )
    else:
        return f"{place} is {actual!r:.80}, not {stored!r:.80}"
    return next(filter(None, (_difference(*part, tolerance) for part in parts)), None)
