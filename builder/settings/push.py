"""Settings for talking to registries."""

from torchcrate.builder.settings.fields import Group


class PushSettings(Group):
    pass
