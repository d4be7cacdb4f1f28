"""The image's own command on a GPU."""

import pytest

from tests.gpu.answers import assert_right_answers
from tests.gpu.support import DEVICE, REHEARSAL, WANTED, device_name, exported
from tests.serving.process import started
from torchcrate.serving import cpus

pytestmark = pytest.mark.gpu

FEEDING = {"device-normalise", "simd-resize"}  # a GPU has these by default


@pytest.mark.parametrize(
    ("values", "variables"),
    [
        ({}, {"workers": 1}),
        ({}, {}),
        ({"precision": "fp16"}, {"workers": 3, "speed_ups": "default,cuda-graphs"}),
        ({"format": "export"}, {"workers": 2, "instances": 2, "speed_ups": "default,cuda-graphs"}),
    ],
    ids=["one-process", "defaults", "workers-fp16-graphs", "workers-instances-graphs"],
)
def test_the_server_gives_each_client_its_own_right_answer(tmp_path, values, variables):
    folder, _ = exported(tmp_path, **values)
    wanted = FEEDING | set(variables.get("speed_ups", "").split(",")[1:])
    if REHEARSAL:
        wanted, variables = FEEDING, {**variables, "speed_ups": ",".join(["default", *FEEDING])}
    with started(folder.path, tmp_path, device=WANTED, **variables) as server:
        ready = server.wait_for("ready")
        assert (ready["device"], ready["device_name"]) == (DEVICE, device_name())
        if "workers" in variables:
            assert ready["workers"] == variables["workers"]
        elif not REHEARSAL:  # beside a GPU, the model needs only one core
            assert (ready["workers"] > 1) == (cpus.available() > 2)
        assert wanted <= set(ready["speed_ups"].split(",")), server.output()
        assert not server.events("speed-up dropped"), server.output()
        assert_right_answers(server)
    assert server.process.returncode == 0, server.output()


def test_the_server_does_not_fall_back_to_the_cpu(tmp_path, monkeypatch):
    folder, _ = exported(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with started(folder.path, tmp_path, wait=False) as server:
        assert server.process.wait(60) == 1
    assert "No GPU can be used" in server.output()
