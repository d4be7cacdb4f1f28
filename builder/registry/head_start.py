"""Uploading the runtime's layers while the engine still loads and tests the image."""

from concurrent.futures import Future
from threading import Thread

from torchcrate.builder.export.types import Export, default_tag
from torchcrate.builder.image.types import Content
from torchcrate.builder.reference import Reference
from torchcrate.builder.registry import oci
from torchcrate.builder.registry.client import Repository
from torchcrate.builder.registry.upload import Upload


def content_tag(exported: Export, image_id: str) -> str:
    """The variant, and the start of the image's ID."""
    return f"{default_tag(exported.folder.info)}-{image_id.removeprefix('sha256:')[:12]}"


class HeadStart:
    """It sends neither the model nor a manifest, and ends with the repository's connection."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._started: dict[Content, Future[Upload]] = {}

    def begin(self, exported: Export, reference: Reference, content: Content) -> None:
        if self._repository.registry.settings.push_with == "engine":
            return
        self._started[content] = future = Future[Upload]()

        def run() -> None:
            try:
                (upload := self._new(exported, reference, content)).place_runtime()
                future.set_result(upload)
            except BaseException as error:
                future.set_exception(error)

        # Unlike an executor's, this thread does not hold up the exit after Ctrl-C or a failed smoke test.
        Thread(target=run, daemon=True).start()

    def upload(self, exported: Export, reference: Reference, content: Content) -> Upload:
        """Waits for the one that was begun, and raises its failure."""
        started = self._started.pop(content, None)
        return started.result() if started else self._new(exported, reference, content)

    def _new(self, exported: Export, reference: Reference, content: Content) -> Upload:
        tag = content_tag(exported, oci.digest_of(content.config))
        return Upload(self._repository, content, tag, [reference.tag or tag])
