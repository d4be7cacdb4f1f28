"""Settings for Kubernetes."""

from torchcrate.builder.settings.fields import Group


class DeploySettings(Group):
    pass
