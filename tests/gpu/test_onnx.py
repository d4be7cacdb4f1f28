"""ONNX Runtime's CUDA provider, where onnxruntime-gpu is installed."""

import pytest

from tests.gpu.answers import assert_right_answers
from tests.gpu.support import DEVICE, REHEARSAL, WANTED, device_name, exported, no_rehearsal
from tests.serving.process import started
from torchcrate.builder.installed import version_of
from torchcrate.serving import runtimes

_MISSING = [name for name in ("onnx", "onnxscript") if not version_of(name)]
_MISSING += [] if version_of("onnxruntime") or version_of("onnxruntime-gpu") else ["onnxruntime-gpu"]
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(bool(_MISSING), reason=f"not installed: {_MISSING}")]
needs_provider = pytest.mark.skipif(
    not (REHEARSAL or version_of("onnxruntime-gpu")), reason="onnxruntime-gpu is not installed"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("onnx"), format="onnx")[0]


@needs_provider
def test_the_server_answers_from_the_cuda_provider(tmp_path, folder):
    with started(folder.path, tmp_path, device=WANTED, workers=2) as server:
        ready = server.wait_for("ready")
        assert (ready["device"], ready["device_name"]) == (DEVICE, device_name())
        assert_right_answers(server)


@needs_provider
@no_rehearsal
def test_a_check_runs_without_tf32(folder):
    model = runtimes.load(folder, "gpu")

    def tf32():
        return model.model.session.get_provider_options()["CUDAExecutionProvider"]["use_tf32"]

    with model.exact():
        assert tf32() == "0"
    assert tf32() == "1" and model.healthy()


def test_the_server_does_not_fall_back_to_the_cpu(tmp_path, folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with started(folder.path, tmp_path, wait=False) as server:
        assert server.process.wait(60) == 1
    assert "No GPU can be used" in server.output()
