"""The real server and model, with switches: files in the folder that SWITCHES names.

While `hold-load` or `hold-run` exists, that step waits, so that a test need not race it. `lose-device` stands
in for a GPU that has fallen off the bus.
"""

import os
import threading
import time
from pathlib import Path

from torchcrate.serving import main
from torchcrate.serving.runtimes import onnx_runtime

SWITCHES = Path(os.environ["SWITCHES"])


def wait_at(step):
    while (SWITCHES / f"hold-{step}").exists():
        (SWITCHES / f"held-{step}").touch()
        (SWITCHES / f"thread-{threading.get_ident()}-held-{step}").touch()
        time.sleep(0.005)


class Rigged(onnx_runtime.OnnxModel):
    def run(self, batch):
        wait_at("run")
        if not self.healthy():
            raise RuntimeError("CUDA error: unspecified launch failure")
        return super().run(batch)

    def healthy(self):
        return not (SWITCHES / "lose-device").exists()


def load(*arguments, real=onnx_runtime.OnnxRuntime.load):
    wait_at("load")
    return Rigged(**vars(real(*arguments)))


onnx_runtime.OnnxRuntime.load = load
main.main()
