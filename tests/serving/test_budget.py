import asyncio
import math
import sys
import threading

import numpy as np
import psutil
import pytest

from tests.kubernetes.workloads import workload
from tests.preprocessing.pictures import plain
from tests.serving import pressure
from tests.serving.folders import NAME, info
from tests.serving.process import PATIENCE, peak_memory, started, until
from torchcrate.builder.kubernetes.resources import resources
from torchcrate.serving.server.config import MIB, Config
from torchcrate.serving.server.service import Service
from torchcrate.serving.tasks import masks
from torchcrate.serving.tasks.base import Options

RED = plain("red")
# What only a garbage collection frees is outside the budget.
CODE = "import gc; gc.disable(); from torchcrate.serving.main import main; main()"
WITHOUT_GC = [sys.executable, "-c", CODE]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """One picture's outputs take 16 MiB."""
    work = tmp_path_factory.mktemp("wide")
    folder = pressure.segmenter(work / "model", classes=64, side=256, batch_size=2)
    with started(folder, work, WITHOUT_GC, buffer_mb=80, threads=2, upload_timeout=600) as running:
        yield running


def held(server):
    return server.metric("torchcrate_memory_used_bytes")


@pytest.mark.slow
def test_a_large_form_waits_for_memory(wide):
    before = peak_memory(wide)
    pressure.assert_all_answered(
        wide.http.post("/predict", files=pressure.form(64, (320, 180))), 64, (320, 180)
    )
    assert peak_memory(wide) - before < 400 * MIB  # all of its outputs would take 1 GiB
    until(lambda: held(wide) == 0)


def test_an_answer_counts_until_it_is_read_or_its_client_leaves(wide):
    def begin():
        connection = wide.begin(bytes(2 * 3 * 256 * 256 * 4), f"/v2/models/{NAME}/infer", pressure.RAW)
        return connection, connection.getresponse()

    sent = [begin() for _ in range(3)]
    assert [response.status for _, response in sent] == [200, 200, 429]
    assert len(sent[0][1].read()) > 32 * MIB
    for connection, response in sent:
        response.close()
        connection.close()
    until(lambda: held(wide) == 0)


@pytest.mark.slow
def test_an_answer_is_freed_when_its_client_leaves(wide):
    sizes = []
    for _ in range(7):
        connection = wide.begin(bytes(2 * 3 * 256 * 256 * 4), f"/v2/models/{NAME}/infer", pressure.RAW)
        connection.getresponse().close()
        connection.close()
        until(lambda: held(wide) == 0)
        sizes.append(psutil.Process(wide.process.pid).memory_info().rss)
    assert sizes[-1] - sizes[0] < 100 * MIB  # six answers take 192 MiB


@pytest.mark.parametrize("number", ["1e-05", "1.0E-5", "0.", "0.000000e+00", "%2B.01", "-0.0"])
def test_numbers_as_programs_write_them(detector, number):
    response = detector.http.post(f"/predict?min_score={number}&top_k=5.0", content=RED)
    assert len(response.json()["detections"]) == 2


@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_the_pods_limit_holds_the_outputs_of_an_image_that_does_not_state_them(task):
    def limit(task):
        pod = workload({"task": task, "classes": 100, "batch_size": 32})
        return int(resources(pod)["limits"]["memory"][:-2]) * MIB

    assert limit(task) - limit("classification") > 32 * 100 * math.prod((224, 224)) * 4


def test_no_more_masks_are_made_for_a_client_that_left(monkeypatch):
    made, go = [], threading.Event()
    row = {
        "boxes": np.tile(np.float32([8, 8, 24, 24]), (50, 1)),
        "labels": np.ones(50, int),
        "scores": np.ones(50, np.float32),
        "masks": np.ones((50, 1, 32, 32), np.float32),
    }

    def slowly(mask, real=masks.encoded):
        made.append(mask)
        go.wait(PATIENCE)
        return real(mask)

    async def main():
        service = Service(info(task="detection"), Config(), 1)
        service.ledger.device.set("cpu")
        model = type("Model", (), {"run": lambda self, batch: [row], "healthy": lambda self: True})()
        threading.Thread(target=service.batcher.run, args=[model], daemon=True).start()
        with service.request() as claim:
            claim.add(len(RED))
            task = asyncio.create_task(service.predict(claim, RED, lambda answer: b"", Options()))
            await asyncio.to_thread(until, lambda: made)
            task.cancel()
            for _ in range(5):
                await asyncio.sleep(0)
            assert service.budget.tensors.used > 0  # the thread still has the row
            go.set()
            await asyncio.wait([task])
        service.batcher.close()
        assert [share.used for share in vars(service.budget).values()] == [0, 0, 0]

    monkeypatch.setattr(masks, "encoded", slowly)
    asyncio.run(main())
    assert len(made) == 1
