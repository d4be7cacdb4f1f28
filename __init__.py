"""Turn a PyTorch vision model into a verified CUDA image."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"
__all__ = [
    "InputError",
    "StepError",
    "TorchcrateError",
    "build_image",
    "compare",
    "deploy",
    "export",
    "push",
    "smoke",
]

# These libraries report their use unless told otherwise before they are imported. Every process of
# torchcrate's, here or in an image, runs this file first.
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ.update(NO_TELEMETRY)
# OpenVINO has no such switch. It reports through this package, and does without it if it cannot be imported.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

if TYPE_CHECKING:
    from torchcrate.builder.api import (
        InputError,
        StepError,
        TorchcrateError,
        build_image,
        compare,
        deploy,
        export,
        push,
        smoke,
    )
else:

    def __getattr__(name: str) -> Any:
        # On demand: an image holds this file, and no builder.
        if name not in __all__:
            raise AttributeError(f"module 'torchcrate' has no attribute {name!r}")
        return getattr(importlib.import_module("torchcrate.builder.api"), name)
