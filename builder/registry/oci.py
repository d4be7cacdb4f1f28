"""The documents that a registry stores."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
OCI_INDEX = "application/vnd.oci.image.index.v1+json"
DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
DOCKER_LIST = "application/vnd.docker.distribution.manifest.list.v2+json"
MANIFEST_TYPES = (OCI_MANIFEST, OCI_INDEX, DOCKER_MANIFEST, DOCKER_LIST)
EMPTY_TYPE = "application/vnd.oci.empty.v1+json"
EMPTY = b"{}"

# The media types of the configuration and of a gzip layer, for each kind of manifest.
_PARTS = {
    OCI_MANIFEST: ("application/vnd.oci.image.config.v1+json", "application/vnd.oci.image.layer.v1.tar+gzip"),
    DOCKER_MANIFEST: (
        "application/vnd.docker.container.image.v1+json",
        "application/vnd.docker.image.rootfs.diff.tar.gzip",
    ),
}
GZIP_LAYER_TYPES = tuple(layer for _, layer in _PARTS.values())

# What reading a document of an unexpected shape raises.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def encode(document: object) -> bytes:
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()


@dataclass(frozen=True)
class Blob:
    digest: str
    size: int

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(digest_of(data), len(data))

    @classmethod
    def from_descriptor(cls, descriptor: dict[str, Any]) -> Self:
        # The digest becomes part of a URL.
        if not re.fullmatch("sha256:[0-9a-f]{64}", descriptor["digest"]):
            raise ValueError("not a SHA-256 digest")
        return cls(descriptor["digest"], int(descriptor["size"]))

    def descriptor(self, media_type: str) -> dict[str, Any]:
        return {"mediaType": media_type, "digest": self.digest, "size": self.size}


@dataclass(frozen=True)
class Manifest:
    """An image manifest or an index, as the exact bytes that its digest covers."""

    media_type: str
    data: bytes

    @classmethod
    def of(cls, media_type: str, **fields: object) -> Self:
        return cls(media_type, encode({"schemaVersion": 2, "mediaType": media_type, **fields}))

    @property
    def digest(self) -> str:
        return digest_of(self.data)

    @property
    def document(self) -> dict[str, Any]:
        return dict(json.loads(self.data))

    @property
    def descriptor(self) -> dict[str, Any]:
        return Blob.of(self.data).descriptor(self.media_type)

    def is_image(self, image_id: str) -> bool:
        """An engine's image ID is the configuration's digest or, on containerd's store, the manifest's."""
        config = self.document.get("config")
        return image_id == self.digest or (isinstance(config, dict) and config.get("digest") == image_id)


def image_manifest(media_type: str, config: Blob, layers: Sequence[Blob]) -> Manifest:
    config_type, layer_type = _PARTS[media_type]
    return Manifest.of(
        media_type,
        config=config.descriptor(config_type),
        layers=[layer.descriptor(layer_type) for layer in layers],
    )


def artifact_manifest(artifact_type: str, layer: dict[str, Any] | None = None, **more: object) -> Manifest:
    """A manifest of something that is not an image. Its configuration is the blob `EMPTY`."""
    empty = Blob.of(EMPTY).descriptor(EMPTY_TYPE)
    return Manifest.of(
        OCI_MANIFEST, artifactType=artifact_type, config=empty, layers=[layer or empty], **more
    )
