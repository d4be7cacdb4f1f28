"""What NVIDIA's driver says, with no library between."""

import ctypes
import re

from torchcrate.serving.errors import DeviceError

LIBRARY = "libcuda.so.1"


def absence() -> str | None:
    """A sentence if there is no driver."""
    try:
        ctypes.CDLL(LIBRARY)
    except OSError:
        return (
            f"no NVIDIA driver is visible ({LIBRARY} is missing); "
            "a container needs `--gpus all`, and a pod a limit on nvidia.com/gpu"
        )
    return None


def is_too_old(said: str) -> bool:
    """From CUDA's words."""
    return bool(
        re.search("too old|insufficient|unsupported display driver|forward compatibility", said, re.I)
    )


def gpu_name() -> str:
    """The first GPU's. Call it once CUDA has started."""
    driver, device, name = ctypes.CDLL(LIBRARY), ctypes.c_int(), ctypes.create_string_buffer(256)
    if code := driver.cuDeviceGet(ctypes.byref(device), 0) or driver.cuDeviceGetName(name, len(name), device):
        raise DeviceError(f"The NVIDIA driver does not name its GPU (error {code}).")
    return name.value.decode()
