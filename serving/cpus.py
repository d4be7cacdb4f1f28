"""How many CPUs this process may use. Libraries count the host's cores and ignore a container's quota."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def available(root: Path = Path("/")) -> int:
    """The cores that it may run on, or fewer under a quota. A fraction is dropped, to avoid throttling."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [quota for group in _cgroups(root) if (quota := _quota(group))]
    return max(1, math.floor(min([cores, *quotas])))


def limit_libraries(threads: int, light_model: bool = False) -> None:
    """Call before NumPy and torch are imported: they read these variables once."""
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, str(threads))
    # By default OpenMP's idle threads spin for milliseconds after each batch, on the cores that decode.
    # Too short a spin, and they fall asleep between a real model's layers.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "500" if light_model else "50000")


def _cgroups(root: Path) -> Iterator[Path]:
    """This process's groups and their parents, of cgroup v2 and of v1's cpu controller."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _quota(group: Path) -> float | None:
    text = _read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us") + _read(group / "cpu.cfs_period_us")
    words = text.split()
    return int(words[0]) / int(words[1]) if len(words) == 2 and words[0].isdigit() else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
