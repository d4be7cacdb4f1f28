import pytest

from tests.support import call_here
from torchcrate.builder import worker
from torchcrate.builder.export.cached import export_module
from torchcrate.builder.settings.model import ModelSettings


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Exports a model whose input is the picture's own values. The gate then runs in this process."""

    def exported(model, labels, **settings):
        (file := tmp_path_factory.mktemp("labels") / "labels.txt").write_text("\n".join(labels or ()))
        settings = {"image_size": 32, "batch_size": 2, "device": "cpu", "mean": 0, "std": 1, **settings}
        return export_module(model, ModelSettings(labels=file if labels else None, **settings))

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHCRATE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(worker, "call", call_here)
        yield exported
