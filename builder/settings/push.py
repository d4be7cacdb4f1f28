"""Settings for talking to registries."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from torchcrate.builder.reference import Reference
from torchcrate.builder.settings.fields import PREFIXED, ExistingFile, Group, Switch, choice, matching, whole


def _repositories(value: object) -> tuple[str, ...]:
    parts = value if isinstance(value, tuple | list) else str(value).split(",")
    return tuple(Reference.parse(str(part).strip()).name for part in parts if str(part).strip())


class PushSettings(Group):
    push_with: Annotated[str, choice("auto", "engine", docker="engine", podman="engine")] = Field(
        "auto", description="engine lets Docker or Podman upload the layers."
    )
    replace: Switch = Field(
        False,
        description="Go on although the local image was built from other weights or another recipe.",
        json_schema_extra=PREFIXED,
    )
    registry_ca: ExistingFile | None = Field(None, description="A private certificate authority, as PEM.")
    plain_http: Switch = Field(False, description="Allow a registry without TLS that is not on loopback.")
    parallel_uploads: Annotated[int, whole(1, 32)] = Field(4, description="Layers in flight at once.")
    upload_chunk_mb: Annotated[int, whole(1, 10_000)] | None = Field(
        None, description="Send layers in requests of this size, for a proxy that limits them."
    )
    registry_retries: Annotated[int, whole(0, 100)] = Field(
        6, description="Further tries after a 429, a 5xx or a dropped connection."
    )
    mount_from: Annotated[tuple[str, ...], BeforeValidator(_repositories)] = Field(
        (), description="Further repositories in the registry that may hold the runtime's layers."
    )
    sibling_index: Switch = Field(
        False, description="Where the registry has no catalog, list the model in REGISTRY/torchcrate-index."
    )
    referrers: Switch = Field(True, description="Publish the SBOM and the verification report.")
    cosign_key: Annotated[str, matching(r"[^\x00]+", "Give a key's file or URI.")] | None = Field(
        None, description="Sign with this key: a file, its text, env://NAME or a KMS URI.", repr=False
    )
    transparency_log: Switch = Field(False, description="Record the signature in Sigstore's public log.")
