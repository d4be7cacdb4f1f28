"""Settings of the accuracy gate."""

from pydantic import Field

from torchcrate.builder.settings.fields import ExistingFolder, Group


class GateSettings(Group):
    # pydantic's models have a method called `validate`.
    validate_folder: ExistingFolder | None = Field(
        None, alias="validate", description="Pictures to measure accuracy on, one subfolder a class."
    )
    min_accuracy: float | None = Field(None, description="Below this accuracy nothing is tagged or pushed.")
