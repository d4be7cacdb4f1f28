"""The digest that an image will have in a repository, worked out without asking the registry."""

from functools import partial
from multiprocessing.pool import ThreadPool

from torchcrate.builder import cache, progress
from torchcrate.builder.image.types import Content, Layer
from torchcrate.builder.registry import compression, oci, siblings
from torchcrate.builder.registry.oci import Blob


def pushed_digest(name: str, image_id: str) -> str | None:
    """What the last push of this image from this machine gave."""
    known = cache.recall("pushed-images", cache.key_of(name, image_id))
    return str(known) if known else None


def settle(name: str, image_id: str, content: Content | None, digest: str) -> None:
    """Record a push, and say so if it did not keep a forecast."""
    if pushed_digest(name, image_id) == digest:
        return
    cache.remember("pushed-images", cache.key_of(name, image_id), digest)
    promise = cache.recall("forecasts", _key(name, content)) if content else None
    if promise and promise["digest"] != digest:
        progress.warn(
            "The registry holds this image as %s, not as %s, which manifests written before this push name. "
            "Write them again.",
            digest,
            promise["digest"],
        )


def digest(name: str, content: Content) -> str:
    host = name.partition("/")[0]
    with progress.step("Working out the image's digest"), ThreadPool() as pool:
        layers = pool.map(partial(_blob_of, host), content.layers, chunksize=1)
    manifest = oci.image_manifest(oci.DOCKER_MANIFEST, Blob.of(content.config), layers)
    promised = {layer.diff_id: blob.digest for layer, blob in zip(content.layers, layers, strict=True)}
    cache.remember("forecasts", _key(name, content), {"digest": manifest.digest, "layers": promised})
    return manifest.digest


def promised_layers(name: str, content: Content) -> dict[str, str]:
    """The compressed digests, by diff ID, that a push must use to keep the forecast."""
    promise = cache.recall("forecasts", _key(name, content))
    return dict(promise["layers"]) if promise else {}


def _key(name: str, content: Content) -> str:
    return cache.key_of(name, oci.digest_of(content.config))


def _blob_of(host: str, layer: Layer) -> Blob:
    copy = siblings.remembered(host, layer.diff_id)
    return copy.blob if copy else compression.blob_of(layer)
