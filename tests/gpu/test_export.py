"""Export on a GPU, in each format and precision."""

import pytest

from tests.export.making import make, started
from tests.gpu.support import DEVICE, VARIANTS, WANTED, device_name, exported
from tests.models import tiny
from torchcrate.serving import runtimes
from torchcrate.serving.checks import startup

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_an_export_is_verified_on_the_gpu(tmp_path, variant, precision):
    folder, report = exported(tmp_path, precision=precision, **variant)
    assert (report["device"], report["device_name"]) == (DEVICE, device_name())
    assert started(folder, WANTED).model.device == DEVICE


def test_changed_weights_fail_on_the_gpu(tmp_path):
    folder = make(tmp_path, tiny.classifier()).folder
    model = runtimes.load(folder, WANTED)
    model.module.conv.weight.data *= 1.05
    with pytest.raises(startup.SelfCheckError, match="relative error"):
        startup.prove(model, folder, [1])
