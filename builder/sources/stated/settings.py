"""Turns statements into values for the settings that the user left unset."""

from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import recipes
from torchcrate.builder.sources.stated.files import labels_config
from torchcrate.builder.sources.stated.statements import Stated, Statement, shown

if TYPE_CHECKING:
    from torchcrate.builder.sources.draft import Draft

_PLAIN = ("image_size", "mean", "std", "interpolation")
_FITS = {"center": "crop", "squash": "stretch"}


def stated_settings(draft: "Draft", settings: ModelSettings) -> dict[str, Any]:
    """By the settings' names. Statements that disagree are refused, unless the user gave that setting."""
    stated = draft.statements
    if stated is None:
        stated = Stated()
        stated.add(labels_config(settings), "LABELS")
    found = _task(stated, settings)
    # A recipe that is certain came from these statements, or from the weights' own library.
    if not (draft.is_certain and draft.recipe):
        found |= _recipe(stated, draft, settings)
    values = {name: _checked(name, statement, settings) for name, statement in found.items()}
    # These are only for a note that the user's setting goes against their own training.
    for name in _PLAIN if settings.checkpoint else ():
        if getattr(settings, name) and name in stated.facts:
            values[name] = stated.facts[name][0].value
    return values


def _text(name: str, value: Any) -> str:
    return shown(value).replace(",", "x") if name in ("image_size", "resize") else shown(value)


def _checked(name: str, statement: Statement, settings: ModelSettings) -> Any:
    text = _text(name, statement.value)
    scale = {"pixel_scale": str(settings.pixel_scale)} if settings.pixel_scale else {}
    try:
        return getattr(ModelSettings.model_validate({**scale, name: text}), name)
    except ValidationError as error:
        why = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise InputError(
            f"{statement.where} says {text}, which cannot be used for {name.upper()}. {why}",
            f"Set what is missing, or set {name.upper()} yourself.",
        ) from None


def _task(stated: Stated, settings: ModelSettings) -> dict[str, Statement]:
    statement = None if settings.task else stated.get("multi_label", "Set TASK.")
    return {"task": Statement("multilabel", statement.where)} if statement and statement.value else {}


def _recipe(stated: Stated, draft: "Draft", settings: ModelSettings) -> dict[str, Statement]:
    def get(fact: str, setting: str) -> Statement | None:
        return None if getattr(settings, setting) else stated.get(fact, f"Set {setting.upper()}.")

    found = {name: statement for name in _PLAIN if (statement := get(name, name))}
    if (count := get("in_chans", "channels")) and count.value == 1:
        found["channels"] = Statement("grey", count.where)
    elif order := get("channels", "channels"):
        found["channels"] = order
    if mode := get("crop_mode", "fit"):
        if mode.value not in _FITS:
            raise InputError(
                f"{mode.where} says {mode.value}, which only timm's own recipe reproduces.",
                "Use MODEL=timm:NAME, or set FIT=letterbox and PAD_COLOR.",
            )
        found["fit"] = Statement(_FITS[mode.value], mode.where)
    if settings.fit not in (None, "crop"):
        return found
    own = found["image_size"].value if "image_size" in found else (draft.recipe or recipes.IMAGENET).size
    size = settings.image_size or own
    if resize := get("resize", "resize"):
        # It keeps its proportion to the crop that was stated with it.
        crop = stated.facts["image_size"][0].value if "image_size" in stated.facts else size
        scaled = tuple(round(side * resize.value[axis] / crop[axis]) for axis, side in enumerate(size))
        found["resize"] = Statement(scaled, resize.where)
    elif share := get("crop_pct", "resize"):
        found["resize"] = Statement(tuple(int(side / min(share.value, 1)) for side in size), share.where)
    return found
