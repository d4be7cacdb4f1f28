"""The workers' side of `hooked.py`. It needs neither torch nor the model: the stored outputs stand in."""

import hashlib
import io
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from torchcrate.builder.errors import InputError
from torchcrate.builder.export.types import Export, Packages, Sample
from torchcrate.preprocessing.decode import decode
from torchcrate.preprocessing.errors import PictureError
from torchcrate.preprocessing.limits import DEFAULT_LIMITS
from torchcrate.serving import hooks
from torchcrate.serving.checks import selfcheck, stored_answer
from torchcrate.serving.errors import HookError
from torchcrate.serving.folder import INFO_FILE, Basis, HooksFile, ModelFolder, ModelInfo
from torchcrate.serving.predictor import Hooked, Predictor
from torchcrate.serving.tasks.summary import for_report

_STEADY = "The image replays the sample, so a hook must not depend on chance, the time or the order of a set."


def seen_by_model(path: Path, sample: Sample) -> Sample:
    return _seen(_loaded(path), sample)


def attach(
    plain: Export, path: Path | None, packages: Packages, sample: Sample, seen: Sample, made: Path
) -> tuple[dict[str, Any], list[str]]:
    """Write all of the folder `made` but the model file. Gives what changes in the report, and notes."""
    info = replace(
        plain.folder.info,
        sample=f"sample{sample.suffix}",
        requirements=packages.requirements,
        versions=plain.folder.info.versions | packages.versions,
    )
    if path:
        loaded = _loaded(path)
        if _seen(loaded, sample) != seen:
            raise HookError(
                f"{loaded.where('preprocess')}: preprocess gives another result each time. {_STEADY}"
            )
        file = HooksFile(path.name, _digest(path), tuple(loaded.functions))
        given: dict[str, Basis] = dict.fromkeys(["recipe", "hooks"] if seen.array else ["hooks"], "given")
        info = replace(info, hooks=file, provenance=(info.provenance or {}) | given)
    folder = ModelFolder(made, info)
    folder.sample_file.write_bytes(sample.picture)
    shutil.copyfile(plain.folder.expected_file, folder.expected_file)
    (made / INFO_FILE).write_text(info.to_json(), encoding="utf-8")
    prepared, row = selfcheck.read_proof(folder)
    predictor = Predictor.of(folder)
    try:
        prediction = for_report(predictor.as_object(predictor.postprocess(row, prepared)))
    except PictureError as error:
        raise _refused(error) from error
    assert folder.answer_file
    folder.answer_file.write_text(stored_answer.text_of(info, row, prepared, made), encoding="utf-8")
    report = {"prediction": prediction, "provenance": info.provenance}
    if not (info.hooks and isinstance(prepared, Hooked)):
        return report, []
    notes = []
    if library := plain.report["library"]:
        skipped = dict.fromkeys((f"{name} hook" for name in info.hooks.functions), "the library has no hooks")
        if seen.array:
            skipped |= dict.fromkeys(("preprocessing", "resizing"), "the preprocess hook makes the input")
        compared = [stage for stage in library["compared"] if stage not in skipped]
        report["library"] = library | {
            "compared": compared,
            "not_compared": library["not_compared"] | skipped,
        }
        notes.append(_uncompared(info, seen))
    size = predictor.answer(row, prepared).get("size")
    if size and (seen.array or prepared.placement.picture_size != prepared.upright_size):
        frame = "the model's input" if seen.array else "the picture that preprocess returns"
        notes.append(
            f"Boxes, masks and pictures in the task's answer lie in {frame}, not in the client's picture."
        )
    return report, notes


def replay(made: Path) -> None:
    """As a server will, in a process that has not run the hooks before."""
    folder = ModelFolder.open(made)
    prepared, row = selfcheck.read_proof(folder)
    try:
        stored_answer.require_same(folder, row, prepared)
    except stored_answer.OtherResultError as error:
        assert folder.info.hooks
        where = hooks.load(made, folder.info.hooks).where("postprocess")
        raise HookError(
            f"{where}: postprocess gives another result each time: {error.found}. {_STEADY}"
        ) from None


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _loaded(path: Path) -> hooks.Hooks:
    return hooks.load(path.parent, HooksFile(path.name, _digest(path), ()))


def _seen(loaded: hooks.Hooks, sample: Sample) -> Sample:
    if "preprocess" not in loaded.functions:
        return sample
    file = io.BytesIO()
    try:
        result = loaded.preprocess(decode(sample.picture, white_level=sample.white_level))
        if not isinstance(result, Image.Image):
            np.save(file, result)
            return replace(sample, array=file.getvalue(), origin=loaded.where("preprocess"))
        DEFAULT_LIMITS.check(*result.size)
    except PictureError as error:
        raise _refused(error) from error
    Image.fromarray(np.asarray(result)).save(file, "PNG", compress_level=1)  # without its metadata
    return Sample(file.getvalue(), ".png")


def _refused(error: PictureError) -> InputError:
    return InputError(
        f"The hooks cannot take the sample: {error}", "Set SAMPLE_IMAGE to a picture that they take."
    )


def _uncompared(info: ModelInfo, seen: Sample) -> str:
    assert info.hooks
    unused = " The recipe is not used, as preprocess returns the model's input." if seen.array else ""
    return (
        f"Not compared with {info.library}: what {' and '.join(info.hooks.functions)} in {info.hooks.name} "
        f"change{'s' * (len(info.hooks.functions) == 1)}. The comparison ran without the hooks.{unused}"
    )
