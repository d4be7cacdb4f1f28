"""The smoke test's inside: `python3 -m torchcrate.serving.smoke FOLDER` prints a verdict as JSON."""

import importlib
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torchcrate.serving import backends, devices, selfcheck
from torchcrate.serving.errors import ServingError
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.libraries import check_cuda_libraries


def smoke_test(path: Path) -> dict[str, Any]:
    told: dict[str, Any] = {"passed": False, "device": "none"}
    try:
        folder = ModelFolder.open(path)
        model = backends.load(folder, "auto")
        told.update(device=model.device, device_name=model.device_name)
        if folder.info.device == "gpu":
            told["libraries"] = check_cuda_libraries()
            told["no_gpu_reason"] = devices.gpu_problem() or ""
        verdict = selfcheck.check(model, folder)
        # The image is only good if its default command can start, too.
        for module in ("uvloop", "torchcrate.serving.main", "torchcrate.serving.server"):
            importlib.import_module(module)
    except (ServingError, ImportError) as error:
        return {**told, "reason": str(error)}
    return {**told, **asdict(verdict), "reason": verdict.reason or ""}


if __name__ == "__main__":
    result = smoke_test(Path(sys.argv[1]))
    print(json.dumps(result))
    sys.exit(0 if result["passed"] else 1)
