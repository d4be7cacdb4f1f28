"""Those of the server's settings that `predict` has a use for."""

from collections.abc import Mapping

from torchcrate.serving.server.config import Config

_NAMES = (
    *("DEVICE", "THREADS", "SPEED_UPS"),
    *("MAX_PIXELS", "MAX_ASPECT_RATIO", "DECODE_MEMORY_MB", "INFERENCE_TIMEOUT"),
)
VARIABLES = tuple(f"TORCHCRATE_{name}" for name in _NAMES)


def read_config(environment: Mapping[str, str]) -> Config:
    return Config.read({name: environment.get(name, "") for name in VARIABLES})
