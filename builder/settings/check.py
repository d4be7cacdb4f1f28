"""The switch that makes `smoke` and `push` read the settings for Kubernetes, too."""

from pydantic import Field

from torchcrate.builder.settings.fields import PREFIXED, Group, Switch


class CheckSettings(Group):
    on_cluster: Switch = Field(
        False,
        description="Run the start-up check as a Job in the cluster, before TAG moves or the rollout begins.",
        json_schema_extra=PREFIXED,
    )
