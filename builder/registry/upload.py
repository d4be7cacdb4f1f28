"""Uploading an image straight from the cache: reuse what the registry has, compress and send the rest."""

import io
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from multiprocessing.pool import ThreadPool

from torchcrate.builder import cache, progress
from torchcrate.builder.image.types import Content, Layer
from torchcrate.builder.registry import blobs, compression, forecast, oci, siblings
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


class Upload:
    """One image on its way into a repository, under `tag`, which must be derived from its content."""

    def __init__(
        self, repository: Repository, content: Content, tag: str, earlier_tags: Iterable[str] = ()
    ) -> None:
        """`earlier_tags` may share layers with it."""
        self._repository, self._content, self._tag = repository, content, tag
        self._earlier_tags = tuple(earlier_tags)
        self._missing = {layer.diff_id: layer for layer in content.layers}
        # The digest that a forecast gave each diff ID.
        self._promised = forecast.promised_layers(repository.name, content)
        self._blobs: dict[str, Blob] = {}
        self._tried: set[Copy] = set()
        self._transfer = Transfer()
        self._resumed: bool | None = None  # None until the upload has begun

    def place_runtime(self) -> None:
        """Everything below the model. Without a manifest, nobody can pull it."""
        if not self._existing:
            self._place(self._content.layers[:-_MODEL_LAYERS])

    def finish(self, *, tagged: bool = True) -> tuple[Manifest, Transfer]:
        """Unless `tagged`, only its digest names the manifest."""
        if self._existing:
            return self._existing, Transfer(present=len(self._missing))
        self._place(self._content.layers)
        layers = [self._blobs[layer.diff_id] for layer in self._content.layers]
        tag = self._tag if tagged else None
        manifest = _put_manifest(self._repository, Blob.of(self._content.config), layers, tag)
        siblings.announce(self._repository)
        return manifest, self._transfer

    @cached_property
    def _existing(self) -> Manifest | None:
        """Such a manifest stays, so the digest does not depend on which machine compressed the layers."""
        existing = self._repository.optional_manifest(self._tag)
        if not (existing and existing.is_image(oci.digest_of(self._content.config))):
            return None
        with self._repository.expecting("a manifest"):
            held = [Blob.from_descriptor(layer) for layer in existing.document["layers"]]
        return existing if all(map(self._repository.has, held)) else None

    def _place(self, layers: Sequence[Layer]) -> None:
        if self._resumed is None:
            # The configuration goes first. If it is there, an earlier push of this image left layers too.
            config, what = self._content.config, "the image's configuration"
            self._resumed = not blobs.put(self._repository, Blob.of(config), io.BytesIO(config), what)
            self._search()
        wanted = {layer.diff_id for layer in layers}
        if missing := [layer for layer in self._missing.values() if layer.diff_id in wanted]:
            self._send_all(missing)

    def _search(self) -> None:
        repository = self._repository
        for earlier in self._earlier_tags:
            self._reuse(siblings.layers_of(repository, earlier) or {})
        host = repository.registry.host
        self._reuse({diff_id: siblings.remembered(host, diff_id) for diff_id in self._missing})
        wanted = {layer.diff_id for layer in self._content.layers[:-_MODEL_LAYERS]}
        images = islice(siblings.search(repository), siblings.MOST_IMAGES)
        while wanted & self._missing.keys() and (copies := next(images, None)) is not None:
            self._reuse(copies)

    def _reuse(self, copies: Mapping[str, Copy | None]) -> None:
        for diff_id, copy in copies.items():
            if diff_id not in self._missing or copy is None or copy in self._tried:
                continue
            self._tried.add(copy)
            if self._promised.get(diff_id, copy.blob.digest) != copy.blob.digest:
                continue
            if self._repository.has(copy.blob):
                self._transfer.present += 1
            elif copy.path != self._repository.path and self._repository.mount(copy.blob, copy.path):
                self._transfer.mounted += 1
            else:
                continue
            self._placed(diff_id, copy.blob)

    def _send_all(self, layers: Sequence[Layer]) -> None:
        # The largest first, so that no core is left to finish one alone.
        layers = sorted(layers, key=lambda layer: -layer.size)
        settings = self._repository.registry.settings
        workers = min(len(layers), settings.parallel_uploads)
        if settings.upload_chunk_mb:
            needed = sum(layer.size for layer in layers[:workers]) * 2 // 3
            cache.require_space(cache.folder("uploads"), needed, "compressing the layers")
        title = f"Uploading {len(layers)} layer{'s' * (len(layers) > 1)}"
        # Unlike an executor's, these threads do not hold up the exit after Ctrl-C or a failure.
        with progress.step(title, sum(layer.size for layer in layers)) as step, ThreadPool(workers) as pool:
            for layer, blob, uploaded in pool.imap_unordered(lambda layer: self._send(layer, step), layers):
                self._transfer.present += not uploaded
                self._transfer.uploaded += uploaded
                self._transfer.uploaded_bytes += blob.size * uploaded
                self._placed(layer.diff_id, blob)

    def _send(self, layer: Layer, step: progress.Step) -> tuple[Layer, Blob, bool]:
        repository, shown = self._repository, 0

        def reached(position: int) -> None:
            nonlocal shown
            repository.registry.stop_if_cancelled()
            step.advance(position - shown)
            shown = position

        what = f"the layer {layer.name} ({progress.human_size(layer.size)})"
        if repository.registry.settings.upload_chunk_mb:
            blob, uploaded = self._send_in_chunks(layer, what, reached)
        elif self._resumed and repository.has(blob := compression.blob_of(layer, lambda _: reached(0))):
            uploaded = False
        else:
            blob, uploaded = blobs.stream(repository, compression.Gzip(layer.path, reached), what), True
        reached(layer.size)
        return layer, blob, uploaded

    def _send_in_chunks(self, layer: Layer, what: str, reached: Callable[[int], None]) -> tuple[Blob, bool]:
        """Each request must know its length, and may have to be sent again, so this takes a file."""
        # The file has no name, so not even a kill leaves it behind.
        with tempfile.TemporaryFile(dir=cache.folder("uploads")) as file:
            blob = compression.Gzip(layer.path, lambda _: reached(0)).write_to(file.write)
            return blob, blobs.put(
                self._repository, blob, file, what, lambda sent: reached(layer.size * sent // blob.size)
            )

    def _placed(self, diff_id: str, blob: Blob) -> None:
        del self._missing[diff_id]
        self._blobs[diff_id] = blob
        siblings.remember(self._repository, diff_id, blob)


def _put_manifest(repository: Repository, config: Blob, layers: Sequence[Blob], tag: str | None) -> Manifest:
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
