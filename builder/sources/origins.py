"""Keeps track of who decided a model's recipe, task and labels: its source, its checkpoint or the user."""

from dataclasses import replace

from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.fields import size_text
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import recipes
from torchcrate.builder.sources.draft import Draft
from torchcrate.builder.sources.loaded import Origins
from torchcrate.preprocessing.recipe import Recipe
from torchcrate.serving.folder import Basis

# WHITE_LEVEL is not among them: it acts as a picture is decoded, for the library too.
_RECIPE_SETTINGS = (
    *("image_size", "resize", "fit", "pad_color", "interpolation", "resizer"),
    *("channels", "pixel_scale", "mean", "std"),
)


def with_stated(settings: ModelSettings, draft: Draft) -> ModelSettings:
    """What was saved with the weights stands in for each setting that the user left out."""
    taken = {name: value for name, value in draft.stated.items() if getattr(settings, name) is None}
    if taken:
        draft.notes.append(
            f"Saved with the weights, and used: {' '.join(map(_text, taken, taken.values()))}."
        )
    for name, value in draft.stated.items():
        if (given := getattr(settings, name)) not in (None, value):
            draft.notes.append(
                f"{_text(name, given)} is used, although the weights were saved with {_text(name, value)}."
            )
    return settings.model_copy(update=taken)


def _text(name: str, value: object) -> str:
    if isinstance(value, tuple):
        value = size_text(value) if len(value) == 2 else ",".join(f"{part:g}" for part in value)
    return f"{name.upper()}={value}"


def refuse_other_order(given: tuple[str, ...], draft: Draft, settings: ModelSettings) -> None:
    """Other names may be a translation. The weights' own names in another order can only be a mistake."""
    own = draft.labels or ()
    is_known = draft.has_own_labels or (draft.is_certain and draft.source != "none")
    if is_known and given != own and sorted(given) == sorted(own):
        index = next(index for index, name in enumerate(given) if name != own[index])
        raise InputError(
            f"The labels differ in their order: LABELS={settings.labels} has the names that come with these "
            f"weights, but calls class {index} {given[index]!r} instead of {own[index]!r}.",
            "Leave LABELS out, or give the names in the order of the model's outputs.",
        )


def of(
    draft: Draft,
    settings: ModelSettings,
    own: Recipe,
    recipe: Recipe,
    task: str,
    labels: tuple[str, ...] | None,
) -> Origins:
    """`own` is the source's recipe. `recipe`, `task` and `labels` are the final ones."""
    changed_by = {}
    if replace(recipe, white_level=own.white_level) != own:
        names = [name.upper() for name in _RECIPE_SETTINGS if getattr(settings, name) is not None]
        changed_by["recipe"] = ", ".join(names) or "TASK"
    if settings.forward_args:
        changed_by["model"] = "FORWARD_ARGS"
    if task != draft.task:
        changed_by["task"] = "TASK"
    if settings.labels and labels != draft.labels:
        changed_by["labels"] = "LABELS"

    # With no library to ask, a file's own word is as good as the user's.
    is_stated = draft.is_certain and draft.library is None
    # The library learns what is in a user's checkpoint only from torchcrate, so it cannot confirm that.
    is_users = draft.statements is not None and draft.source == "checkpoint"
    has_recipe = is_stated or (draft.is_certain and (is_users or "recipe" in changed_by))
    has_task = is_stated and draft.task is not None
    is_given = {
        "recipe": (has_recipe and "recipe" not in draft.assumed) or not recipes.assumption(recipe, settings),
        "task": settings.task is not None or (has_task and "task" not in draft.assumed),
    }
    if labels:
        is_given["labels"] = settings.labels is not None or draft.has_own_labels
    provenance: dict[str, Basis] = {part: "given" if given else "assumed" for part, given in is_given.items()}
    return Origins(provenance, changed_by, draft.is_certain and not is_users)
