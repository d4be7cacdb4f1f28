"""Settings of the accuracy gate."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from torchcrate.builder.settings.fields import AnyPath, Group, Share

_LABEL_FILES = (".json", ".yaml", ".yml", ".csv")


def _with_labels(path: Path) -> Path:
    """Catches the plainest mistakes before the export. The task's metric reads the labels after it."""
    if not path.exists():
        raise ValueError(f"There is no such folder or file (looked for {path.absolute()}). Check the path.")
    if not path.is_dir() and not path.name.lower().endswith(_LABEL_FILES):
        raise ValueError("Give a folder, a COCO JSON file, a YOLO data.yaml or a CSV file.")
    # Pictures in a folder called `images` may have YOLO labels in one called `labels`.
    if path.is_dir() and "images" not in path.absolute().parts[-2:]:
        endings = (*_LABEL_FILES, ".txt", "_mask.png")
        if not any(child.is_dir() or child.name.lower().endswith(endings) for child in path.glob("[!.]*")):
            raise ValueError(
                "It has no subfolders and no label files. "
                "For a classifier, put each class's pictures in a subfolder with its name."
            )
    return path


class GateSettings(Group):
    # pydantic's models have a method called `validate`.
    validate_folder: Annotated[AnyPath, AfterValidator(_with_labels)] | None = Field(
        None,
        alias="validate",
        description="Labelled pictures to measure accuracy on: a folder, COCO JSON or data.yaml.",
    )
    min_accuracy: Share | None = Field(
        None, description="Such as 0.9 or 90%. Below it nothing is tagged or pushed."
    )

    @model_validator(mode="after")
    def _has_pictures_to_measure(self) -> Self:
        if self.min_accuracy is not None and self.validate_folder is None:
            raise ValueError("MIN_ACCURACY needs pictures to measure on. Set VALIDATE to a folder of them.")
        return self
