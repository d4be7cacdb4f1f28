"""The smoke test in the image: `python3 -m torchcrate.serving.smoke FOLDER` prints a verdict as JSON."""

import importlib
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torchcrate.serving import cpus, logs, runtimes
from torchcrate.serving.checks import startup
from torchcrate.serving.checks.libraries import check_cuda_libraries
from torchcrate.serving.errors import ServingError
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.server.batcher import batch_sizes
from torchcrate.serving.server.config import Config


def smoke_test(path: Path) -> dict[str, Any]:
    """Start the model as the server does, with the settings of this environment, on a GPU if there is one."""
    report: dict[str, Any] = {"passed": False, "device": "none"}
    try:
        config = Config.read(os.environ)
        folder = ModelFolder.open(path)
        threads = config.threads_per_instance(config.threads or cpus.available())
        model = runtimes.load(folder, "auto", threads)
        report.update(device=model.device, device_name=model.device_name, speed_ups="")
        if folder.info.device == "gpu":
            runtime = runtimes.for_format(folder.info.format, folder.info.runtime)
            report["libraries"] = check_cuda_libraries(runtime)
            report["no_gpu_reason"] = runtime.gpu_problem() or ""
        proven = startup.prove(model, folder, batch_sizes(folder.info.batch_size), config.speed_ups)
        verdict, report["speed_ups"] = proven.verdict, ",".join(proven.speed_ups)
        # The image is only good if its default command can start, too.
        for module in ("uvloop", ".main", ".server.lifecycle", ".server.http.uvicorn_server"):
            importlib.import_module(module, __package__)
    except startup.SelfCheckError as error:
        verdict = error.verdict
    except (ServingError, ImportError) as error:
        return {**report, "reason": str(error)}
    return {**report, **asdict(verdict), "reason": verdict.reason or ""}


if __name__ == "__main__":
    logs.configure(style="text")
    result = smoke_test(Path(sys.argv[1]))
    print(json.dumps(result))
    sys.exit(0 if result["passed"] else 1)
