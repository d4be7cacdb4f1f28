"""The runtime's layers go up before the smoke test's verdict, and nothing else does."""

from dataclasses import replace

import pytest

from tests.registry.images import assert_reads_back, send, small_image
from tests.registry.proxy import refusal
from torchcrate.builder import cache
from torchcrate.builder.errors import StepError
from torchcrate.builder.registry import client
from torchcrate.builder.registry.head_start import HeadStart
from torchcrate.builder.registry.publish import publish
from torchcrate.builder.registry.upload import Transfer
from torchcrate.builder.settings.push import PushSettings

pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture
def begun(image):
    with client.connect(image.reference, PushSettings(), writing=True) as repository:

        def begin():
            head_start = HeadStart(repository)
            head_start.begin(image.export, image.reference, image.content)
            return repository, head_start

        yield begin


def test_it_sends_neither_the_model_nor_a_manifest(begun, image, proxy):
    begun()[1].upload(image.export, image.reference, image.content)

    assert len(proxy.layer_uploads) == 2
    assert not any(request.writes_manifest for request in proxy.requests)
    assert replace(send(image).transfer, uploaded_bytes=0) == Transfer(present=2, uploaded=2)


def test_the_push_counts_its_layers_and_keeps_no_copy(begun, image, proxy, tmp_path):
    repository, head_start = begun()
    pushed = publish(image, repository, None, head_start)

    sent = [len(request.body) for request in proxy.layer_uploads]
    assert pushed.transfer == Transfer(uploaded=4, uploaded_bytes=sum(sent)) and len(sent) == 4
    assert not (cache.root() / "uploads").exists()
    assert_reads_back(pushed, tmp_path)


def test_its_failure_fails_the_push(begun, image, proxy):
    proxy.inject(lambda request: request.uploads_layer, refusal(403, "DENIED", "quota exceeded"), times=1)
    repository, head_start = begun()
    with pytest.raises(StepError, match="quota"):
        publish(image, repository, None, head_start)
    assert not any(request.writes_manifest for request in proxy.requests)


def test_streaming_and_chunks_give_the_same_digest(image, proxy, team, tmp_path, new_machine):
    streamed = send(image)
    new_machine()
    chunked = send(small_image(tmp_path, f"{proxy.host}/{team}x/net"), upload_chunk_mb=1)

    assert chunked.transfer.uploaded == 4 and chunked.reference.digest == streamed.reference.digest
