"""Uploading an image straight from the cache: reuse what the registry has, compress and send the rest."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from multiprocessing.pool import ThreadPool

from torchcrate.builder import cache, progress
from torchcrate.builder.image.types import Content, Layer
from torchcrate.builder.registry import blobs, forecast, oci, siblings
from torchcrate.builder.registry.client import Repository
from torchcrate.builder.registry.failures import RegistryError
from torchcrate.builder.registry.oci import Blob, Manifest
from torchcrate.builder.registry.siblings import Copy

# The model file and its companions, which no other repository can hold.
_MODEL_LAYERS = 2


@dataclass
class Transfer:
    """How many layers got into the repository in each way."""

    present: int = 0
    mounted: int = 0
    uploaded: int = 0
    uploaded_bytes: int = 0


@dataclass
class _Placing:
    repository: Repository
    missing: dict[str, Layer]
    promised: Mapping[str, str]  # the digest that a forecast gave each diff ID
    blobs: dict[str, Blob] = field(default_factory=dict)
    transfer: Transfer = field(default_factory=Transfer)
    tried: set[Copy] = field(default_factory=set)

    def reuse(self, copies: Mapping[str, Copy | None]) -> None:
        for diff_id, copy in copies.items():
            if diff_id not in self.missing or copy is None or copy in self.tried:
                continue
            self.tried.add(copy)
            if self.promised.get(diff_id, copy.blob.digest) != copy.blob.digest:
                continue
            if self.repository.has(copy.blob):
                self.transfer.present += 1
            elif copy.path != self.repository.path and self.repository.mount(copy.blob, copy.path):
                self.transfer.mounted += 1
            else:
                continue
            self._placed(diff_id, copy.blob)

    def send_missing(self) -> None:
        # The largest first, so that no core is left to finish one alone.
        layers = sorted(self.missing.values(), key=lambda layer: -layer.size)
        workers = min(len(layers), self.repository.registry.settings.parallel_uploads)
        needed = sum(layer.size for layer in layers[:workers]) * 2 // 3
        cache.require_space(cache.folder("uploads"), needed, "compressing the layers")
        title = f"Uploading {len(layers)} layer{'s' * (len(layers) > 1)}"
        # Unlike an executor's, these threads do not hold up the exit after Ctrl-C or a failure.
        with progress.step(title, sum(layer.size for layer in layers)) as step, ThreadPool(workers) as pool:
            for layer, blob, uploaded in pool.imap_unordered(lambda layer: self._send(layer, step), layers):
                self.transfer.present += not uploaded
                self.transfer.uploaded += uploaded
                self.transfer.uploaded_bytes += blob.size * uploaded
                self._placed(layer.diff_id, blob)

    def _send(self, layer: Layer, step: progress.Step) -> tuple[Layer, Blob, bool]:
        shown = 0

        def sent(position: int) -> None:
            nonlocal shown
            share = layer.size * position // blob.size
            step.advance(share - shown)
            shown = share

        # The file has no name, so not even a kill leaves it behind.
        with tempfile.TemporaryFile(dir=cache.folder("uploads")) as file:
            blob = blobs.compress(layer.path, file, self.repository.registry.cancelled)
            what = f"the layer {layer.name} ({progress.human_size(blob.size)})"
            uploaded = blobs.put(self.repository, blob, file, what, sent)
        sent(blob.size)
        return layer, blob, uploaded

    def _placed(self, diff_id: str, blob: Blob) -> None:
        del self.missing[diff_id]
        self.blobs[diff_id] = blob
        siblings.remember(self.repository, diff_id, blob)


def upload(
    repository: Repository, content: Content, tag: str, earlier_tags: Iterable[str] = ()
) -> tuple[Manifest, Transfer]:
    """Put the image under `tag`, which must be derived from its content. `earlier_tags` may share layers."""
    promised = forecast.promised_layers(repository.name, content)
    placing = _Placing(repository, {layer.diff_id: layer for layer in content.layers}, promised)
    existing = repository.optional_manifest(tag)
    if existing and existing.is_image(oci.digest_of(content.config)):
        # Its manifest stays, so the digest does not depend on which machine compressed the layers.
        with repository.expecting("a manifest"):
            held = [Blob.from_descriptor(layer) for layer in existing.document["layers"]]
        if all(map(repository.has, held)):
            return existing, Transfer(present=len(placing.missing))

    host = repository.registry.host
    for earlier in earlier_tags:
        placing.reuse(siblings.layers_of(repository, earlier) or {})
    placing.reuse({diff_id: siblings.remembered(host, diff_id) for diff_id in placing.missing})
    wanted = {layer.diff_id for layer in content.layers[:-_MODEL_LAYERS]}
    images = islice(siblings.search(repository), siblings.MOST_IMAGES)
    while wanted & placing.missing.keys() and (copies := next(images, None)) is not None:
        placing.reuse(copies)
    if placing.missing:
        placing.send_missing()

    config = blobs.put_bytes(repository, content.config, "the image's configuration")
    layers = [placing.blobs[layer.diff_id] for layer in content.layers]
    manifest = _put_manifest(repository, config, layers, tag)
    siblings.announce(repository)
    return manifest, placing.transfer


def _put_manifest(repository: Repository, config: Blob, layers: Sequence[Blob], tag: str) -> Manifest:
    # SageMaker takes only Docker's media types, and some registries only OCI's.
    manifest = oci.image_manifest(oci.DOCKER_MANIFEST, config, layers)
    try:
        repository.put_manifest(manifest, tag)
    except RegistryError as error:
        if error.status != 415:
            raise
        manifest = oci.image_manifest(oci.OCI_MANIFEST, config, layers)
        repository.put_manifest(manifest, tag)
    return manifest
