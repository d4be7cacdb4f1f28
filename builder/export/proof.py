"""Compares the saved file's answers with those of the model's library, and names the stage that differs."""

from dataclasses import dataclass, replace
from typing import Any

from torchcrate.builder import progress
from torchcrate.builder.errors import StepError
from torchcrate.builder.export.library_answers import Case, LibraryAnswers
from torchcrate.builder.sources.loaded import Origins
from torchcrate.serving import tasks
from torchcrate.serving.comparison import Gap
from torchcrate.serving.errors import last_line
from torchcrate.serving.folder import Basis, ModelInfo
from torchcrate.serving.outputs import Row
from torchcrate.serving.predictor import Predictor
from torchcrate.serving.runtimes.base import Model
from torchcrate.serving.tasks.base import EVERYTHING, Answer

_STAGES = ("preprocessing", "resizing", "model", "postprocessing", "labels")
# A library may fuse layers or pick other kernels than the module that was exported.
_LEAST_TOLERANCE = 1e-3
_REPORT_IT = "Report this as a bug in torchcrate."


@dataclass(frozen=True)
class Proof:
    provenance: dict[str, Basis]
    library: str | None = None
    report: dict[str, Any] | None = None
    notes: tuple[str, ...] = ()


def prove(info: ModelInfo, model: Model, origins: Origins, answers: LibraryAnswers | None) -> Proof:
    """Raises StepError for a difference. The preprocessing was compared as `answers` were recorded."""
    parts = ("recipe", "task", "labels") if info.labels else ("recipe", "task")
    provenance = {part: origins.provenance.get(part, "assumed") for part in parts}
    if answers is None:
        return Proof(provenance)
    skipped = _not_compared(info, origins, answers)
    judged = replace(info, labels=None) if "labels" in skipped else info
    roundings = []
    with progress.step(f"Comparing the file with {answers.name}"), model.exact():
        for case in answers.cases:
            if case.row is None:
                continue
            ours = _run(model, case)
            if (theirs := _under_our_names(case.row, ours)) is None and case.answer is None:
                skipped["model"] = "TASK changed the outputs"
            elif rounding := _compare(judged, model.device, case, ours, theirs, answers.name):
                roundings.append(rounding)

    compared = [stage for stage in _STAGES if stage not in skipped and (info.labels or stage != "labels")]
    if origins.is_certain:
        needs = {"recipe": {"preprocessing", "resizing"}, "task": {"postprocessing"}, "labels": {"labels"}}
        provenance |= {part: "checked" for part in parts if needs[part] <= set(compared)}
    report = {
        "name": answers.name,
        "pictures": len(answers.cases),
        "compared": compared,
        "not_compared": skipped,
    }
    return Proof(provenance, answers.name, report, (*_notes(answers.name, skipped), *roundings[:1]))


def _not_compared(info: ModelInfo, origins: Origins, answers: LibraryAnswers) -> dict[str, str]:
    skipped = dict(answers.not_compared)
    if "preprocessing" in skipped:
        skipped.setdefault("resizing", skipped["preprocessing"])
    given = [case.answer for case in answers.cases if case.answer is not None]
    classes = [item for answer in given for item in _classes_in(answer)]
    if given and tasks.named(info.task).has_classes and not classes:
        skipped["postprocessing"] = f"{answers.name} finds nothing in the pictures"
    if info.labels and "labels" in origins.changed_by:
        skipped["labels"] = "LABELS changed the names"
    elif info.labels and "postprocessing" in skipped:
        skipped["labels"] = skipped["postprocessing"]
    elif info.labels and all(item["label"] == str(item["index"]) for item in classes):
        skipped["labels"] = "it has no names for these classes"
    return skipped


def _classes_in(answer: Answer) -> list[dict[str, Any]]:
    lists = (value for value in answer.values() if isinstance(value, list))
    return [item for items in lists for item in items if isinstance(item, dict) and "label" in item]


def _notes(library: str, skipped: dict[str, str]) -> list[str]:
    notes = []
    for why in dict.fromkeys(skipped.values()):
        stages = " and ".join(stage for stage in _STAGES if skipped.get(stage) == why)
        notes.append(f"Not compared with {library}: the {stages}, as {why}.")
    return notes


def _run(model: Model, case: Case) -> Row:
    try:
        return model.run(case.prepared.array[None].copy())[0]
    except Exception as error:
        raise StepError(f"The saved file fails on {case.title}: {last_line(error)}.") from error


def _under_our_names(theirs: Row, ours: Row) -> Row | None:
    """A lone output is named after the task, which the user may have changed."""
    if len(theirs) == len(ours) == 1:
        return dict(zip(ours, theirs.values(), strict=True))
    return theirs if theirs and theirs.keys() <= ours.keys() else None


def _compare(
    info: ModelInfo, device: str, case: Case, ours: Row, theirs: Row | None, library: str
) -> str | None:
    """Raises for a stage that differs. Returns a note if rounding alone moves the answer."""
    task, tolerance = tasks.named(info.task), max(2 * info.tolerances[device], _LEAST_TOLERANCE)

    def difference(row: Row, judged: ModelInfo = info) -> str | None:
        if case.answer is None:
            return None
        answer = Predictor(judged).postprocess(row, case.prepared, EVERYTHING)
        return task.compare_answers(answer, case.answer, judged)

    def refusal(subject: str, what: object, remedy: str) -> StepError:
        return StepError(f"{subject} of {library} for {case.title}: {what}.", remedy)

    found = difference(ours)
    if case.answer is not None and found is None:
        return None
    gap = Gap(0, "") if theirs is None else task.compare({k: ours[k] for k in theirs}, theirs, tolerance)
    if not gap.error <= tolerance:
        if not case.is_same_input:
            what = f"the inputs differ slightly, and then {found or gap}"
            raise refusal("The preprocessing differs from that", what, "Check RESIZER and INTERPOLATION.")
        remedy = _REPORT_IT if info.precision == "fp32" else "Use PRECISION=fp32."
        raise refusal("The model differs from that", f"{gap} (the tolerance is {tolerance:g})", remedy)
    # From the library's own outputs, whatever still differs comes after the model.
    exact = {**ours, **(theirs or {})}
    if after := difference(exact, replace(info, labels=None)):
        remedy = f"If TASK={info.task} is not what the model does, set TASK. Otherwise, report this as a bug."
        raise refusal("The postprocessing differs from that", after, remedy)
    if names := difference(exact):
        raise refusal("The labels differ from those", names, "Give the right names, in order, with LABELS.")
    return found and (
        f"The outputs are within the tolerance for {info.precision}, but its rounding moves the answer for "
        f"{case.title} away from that of {library}: {found}."
    )
