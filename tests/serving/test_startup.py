import logging
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from torchcrate.serving import runtimes
from torchcrate.serving.checks import startup
from torchcrate.serving.errors import ServingError
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.runtimes.base import SpeedUp
from torchcrate.serving.runtimes.onnx_runtime import OnnxModel


def broken(model):
    raise RuntimeError("no such kernel")


@dataclass(frozen=True)
class Tunable(OnnxModel):
    """The real model, with speed-ups that can be made to go wrong."""

    applied: tuple[str, ...] = ()
    runs: list = field(default_factory=list)

    def run(self, batch):
        self.runs.append((self.applied, len(batch)))
        wrong = "wrong" in self.applied or ("wrong-at-2" in self.applied and len(batch) == 2)
        return super().run(batch * np.float32(1.05 if wrong else 1))

    def speed_ups(self):
        def named(name, default=False):
            return SpeedUp(name, lambda model: replace(model, applied=(*model.applied, name)), default)

        optional = [named("wrong"), SpeedUp("broken", broken, False), named("wrong-at-2"), named("opt-in")]
        return [named("first", True), *optional, named("last", True)]


@pytest.fixture
def opened(folder):
    return ModelFolder.open(folder)


@pytest.fixture
def model(opened):
    return Tunable(**vars(runtimes.load(opened, "cpu", 1)))


@pytest.mark.parametrize(
    ("wanted", "kept"),
    [(["default"], ("first", "last")), (["none"], ()), (["default", "opt-in"], ("first", "opt-in", "last"))],
)
def test_the_model_that_serves_is_warm_at_every_size(model, opened, wanted, kept):
    proven = startup.prove(model, opened, [1, 2, 4], wanted)
    assert proven.speed_ups == proven.model.applied == kept
    assert model.runs == [(kept, size) for size in (1, 2, 4) for _ in range(3)]


@pytest.mark.parametrize("name", ["wrong", "broken", "wrong-at-2", "misspelt"])
def test_a_failing_speed_up_is_logged_and_dropped_alone(model, opened, caplog, name):
    with caplog.at_level(logging.WARNING):
        proven = startup.prove(model, opened, [1, 2, 4], ["default", name])
    assert proven.speed_ups == proven.model.applied == ("first", "last")
    assert [record.fields["speed_up"] for record in caplog.records] == [name]


@dataclass(frozen=True)
class WithTf32(Tunable):
    """As on a GPU, other kernels serve than those of the self-check, and `faulty` goes wrong only there."""

    faulty: str = "opt-in"
    checking: list = field(default_factory=list)

    @contextmanager
    def exact(self):
        self.checking.append(True)
        yield
        self.checking.pop()

    def run(self, batch):
        factor = 1 if self.checking else 1.05 if self.faulty in ("plain", *self.applied) else 1.003
        return super().run(batch * np.float32(factor))


@pytest.mark.parametrize(("faulty", "kept"), [("opt-in", ("first", "last")), ("plain", ())])
def test_the_kernels_that_serve_are_checked_too(model, opened, caplog, faulty, kept):
    on_gpu = WithTf32(**vars(model) | {"device": "cuda", "faulty": faulty})
    with caplog.at_level(logging.WARNING):
        assert startup.prove(on_gpu, opened, [1, 2], ["first", "opt-in", "last"]).speed_ups == kept
    assert any("TF32" in record.fields["reason"] for record in caplog.records)


def test_a_wrong_model_is_not_blamed_on_its_speed_ups(model, opened):
    with pytest.raises(ServingError, match="self-check failed"):
        startup.prove(replace(model, applied=("wrong",)), opened, [1])
