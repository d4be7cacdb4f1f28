"""Running a command for each variant of a matrix."""

from collections.abc import Callable, Sequence

from torchcrate.builder.cli import console
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.settings import Settings
from torchcrate.builder.settings.fields import size_text
from torchcrate.builder.sources.naming import model_name


def for_each(variants: Sequence[Settings], action: Callable[[Settings], str], as_json: bool) -> None:
    """`action` prints its own result and returns a line for the table. One failure stops no other."""
    if len(variants) == 1:
        action(variants[0])
        return
    _refuse_shared_names(variants)
    rows = [("VARIANT", "STATUS", "RESULT")]
    for number, settings in enumerate(variants, 1):
        variant = _describe(settings)
        console.say(f"\n[{number}/{len(variants)}] {variant}", "bold")
        try:
            rows.append((variant, "ok", action(settings)))
        except Exception as error:
            if (failure := console.expected(error)) is None:
                raise
            console.error(failure)
            if as_json:
                console.result("", {"variant": variant, "error": str(failure)}, as_json)
            rows.append((variant, "FAILED", failure.problem.splitlines()[0]))
    console.say(f"\n{console.table(rows)}")
    if failed := sum(status == "FAILED" for _, status, _ in rows):
        raise StepError(f"{failed} of {len(variants)} variants failed.")


def _describe(settings: Settings) -> str:
    model = settings.model
    size = size_text(model.image_size) if model.image_size else "default size"
    kind = ", ".join(filter(None, (model.device, model.precision, model.format, model.runtime)))
    return f"{model.model}, {size}, batch {model.batch_size}, {kind}"


def _refuse_shared_names(variants: Sequence[Settings]) -> None:
    owners: dict[tuple[str, str | None], Settings] = {}
    sources: dict[str, str | None] = {}
    for settings in variants:
        try:
            name = model_name(settings.model).lower()
        except InputError:
            continue  # It fails alone, in its turn.
        if sources.setdefault(name, settings.model.model) != settings.model.model:
            raise InputError(
                f"{sources[name]} and {settings.model.model} would both be called {name}.",
                "Leave NAME out, or build them one at a time, each with its own NAME.",
            )
        if settings.image.tag and owners.setdefault((name, settings.image.tag), settings) is not settings:
            raise InputError(
                f"TAG={settings.image.tag} would name several variants of {name}.",
                "Leave TAG out, and each variant gets its own.",
            )
