"""Start the server, wait until it turns ready, and stop it: `start_once.py REPORT COMMAND...`.

This text is the Job's program. It needs only the standard library and the server's log, so it runs in an
image of any release. REPORT gets the verdict as JSON after a pass, and the reason as text after a failure.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

# Kubernetes keeps 4096 bytes of a termination message.
_REASON_BYTES = 3000
_WARNINGS, _WARNING_BYTES = 5, 300


def nvidia() -> tuple[str, str]:
    """The first GPU's name and the driver's version. NVML knows them even where CUDA does not start."""
    name, driver, device = ctypes.create_string_buffer(96), ctypes.create_string_buffer(96), ctypes.c_void_p()
    with suppress(OSError, AttributeError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(driver, len(driver))
            if nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(device)) == 0:
                nvml.nvmlDeviceGetName(device, name, len(name))
    return name.value.decode(), driver.value.decode()


def _cut(text: str, size: int) -> str:
    return text.encode(errors="replace")[:size].decode(errors="ignore")


def _event(line: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(event := json.loads(line), dict):
            return event
    return {}


def _follow(server: "subprocess.Popen[str]") -> tuple[dict[str, Any] | None, str]:
    """The `ready` event, or else why there was none."""
    assert server.stdout
    last: deque[str] = deque(maxlen=10)
    warnings: list[str] = []
    reason = ""
    for line in server.stdout:
        print(line, end="", flush=True)
        last.append(line)
        event = _event(line)
        if event.get("event") == "ready" and "device" in event:
            return event | {"warnings": list(dict.fromkeys(warnings))[:_WARNINGS]}, ""
        if event.get("event") == "failed":
            reason = reason or str(event.get("reason"))
        elif event.get("level") == "warning" and "logger" not in event:
            words = (str(event[key]) for key in ("event", "speed_up", "reason") if key in event)
            warnings.append(_cut(": ".join(words), _WARNING_BYTES))
    return None, reason or "".join(last)[-_REASON_BYTES:]


def main(report: Path, command: list[str]) -> int:
    server = subprocess.Popen(
        command,
        env={**os.environ, "TORCHCRATE_LOG_FORMAT": "json"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    # Process 1 of a container would ignore it.
    signal.signal(signal.SIGTERM, lambda *_: server.terminate())
    ready, reason = _follow(server)
    gpu, driver = nvidia()
    if ready:
        report.write_text(json.dumps(ready | {"driver": driver}, ensure_ascii=False), encoding="utf-8")
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.communicate(timeout=10)
        return 0
    status = server.wait()
    if status == 0:
        reason = "The server was stopped before it turned ready, as it is when the startup probe gives up."
    where = f"\nGPU: {gpu or 'none'}; NVIDIA driver: {driver}" if driver else ""
    report.write_text(_cut(reason, _REASON_BYTES).rstrip() + where, encoding="utf-8")
    return 128 - status if status < 0 else status or 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
