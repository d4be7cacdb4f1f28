"""Settings of the accuracy gate."""

from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from torchcrate.builder.settings.fields import ExistingFolder, Group


def _share(value: object) -> float:
    text = str(value).strip()
    try:
        share = float(Decimal(text.removesuffix("%")) / (100 if text.endswith("%") else 1))
    except (InvalidOperation, ArithmeticError):
        share = -1
    if not 0 <= share <= 1:
        raise ValueError("Give a number from 0 to 1, such as 0.9, or a percentage, such as 90%.")
    return share


def _with_subfolders(folder: Path) -> Path:
    if not any(child.is_dir() for child in folder.glob("[!.]*")):
        raise ValueError("It has no subfolders. Put each class's pictures in a subfolder with its name.")
    return folder


class GateSettings(Group):
    # pydantic's models have a method called `validate`.
    validate_folder: Annotated[ExistingFolder, AfterValidator(_with_subfolders)] | None = Field(
        None, alias="validate", description="Pictures to measure accuracy on, one subfolder a class."
    )
    min_accuracy: Annotated[float, BeforeValidator(_share)] | None = Field(
        None, description="Such as 0.9 or 90%. Below it nothing is tagged or pushed."
    )

    @model_validator(mode="after")
    def _has_pictures_to_measure(self) -> Self:
        if self.min_accuracy is not None and self.validate_folder is None:
            raise ValueError("MIN_ACCURACY needs pictures to measure on. Set VALIDATE to a folder of them.")
        return self
