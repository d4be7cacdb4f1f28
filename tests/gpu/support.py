"""Shared by the GPU checks. `scripts.gpu.report --rehearse` runs them on the CPU, to try the checks."""

import os

import pytest
import torch

from tests.support import CAT
from torchcrate.builder.export import convert
from torchcrate.builder.export.types import Sample
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.serving.folder import ModelFolder

REHEARSAL = os.environ.get("TEST_GPU_REHEARSAL") == "1"
WANTED, DEVICE = ("cpu", "cpu") if REHEARSAL else ("gpu", "cuda")
no_rehearsal = pytest.mark.skipif(REHEARSAL, reason="the CPU cannot stand in for it")

VARIANTS = [{"method": "script"}, {"method": "trace"}, {"format": "export"}]
SIDE = 64


def device_name():
    return "cpu" if REHEARSAL else torch.cuda.get_device_name()


def resnet18(**values):
    return ModelSettings(model="resnet18", weights="none", image_size=SIDE, batch_size=4, **values)


def exported(path, **values):
    report = convert.from_settings(
        resnet18(**values), {}, "resnet18", Sample(CAT.read_bytes(), ".png"), path / "model"
    )
    return ModelFolder.open(path / "model"), report
