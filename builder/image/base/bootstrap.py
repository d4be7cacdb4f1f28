"""A base made from the distribution's packages, for a machine that reaches no image registry."""

import json
import platform
import re
import shutil
from pathlib import Path

from torchcrate.builder import cache, process, progress
from torchcrate.builder.errors import StepError
from torchcrate.builder.image import tar
from torchcrate.builder.image.layers import layer_at
from torchcrate.builder.image.metadata import BASE_LABEL
from torchcrate.builder.image.types import Content

_UNUSED_PATHS = ("/usr/share/man/*", "/usr/share/info/*", "/usr/share/locale/*", "/usr/share/doc/*")
# The same packages then give the same bytes, and nothing of this machine or its passwords stays.
_TIDY = (
    'cd "$1" && rm -f etc/hostname etc/resolv.conf && find usr -name __pycache__ -prune -exec rm -r {} + && '
    "sed -i -E 's#://[^/@ ]*@#://#' etc/apt/sources.list"
)


def _release() -> tuple[str, str]:
    """The distribution, and a release of it whose Python the runtime supports."""
    try:
        system = platform.freedesktop_os_release()
    except OSError:
        system = {}
    if "ubuntu" in f"{system.get('ID')} {system.get('ID_LIKE')}":
        return "Ubuntu", "noble"
    return "Debian", "trixie" if system.get("VERSION_CODENAME") in ("trixie", "forky") else "bookworm"


def _mirrors(origin: str, suite: str) -> list[str]:
    """This machine's own mirrors of the release. With none, mmdebstrap takes the public ones."""
    if not shutil.which("apt-get"):
        return []
    command = ["apt-get", "indextargets", "--format", "deb $(REPO_URI) $(RELEASE) main", f"Origin: {origin}"]
    lines = process.run(command, problem="Cannot list apt's sources", check=False).stdout.splitlines()
    # A mirror holds every release, so this machine's need not be the one that is wanted.
    sources = (re.fullmatch(r"deb (\S+) [a-z]+(-updates|-security)? main", line) for line in lines)
    return sorted({f"deb {found[1]} {suite}{found[2] or ''} main" for found in sources if found})


def bootstrap(target: str, packages: tuple[str, ...] = ("python3",), refresh: bool = False) -> Content:
    origin, suite = _release()
    architecture = target.removeprefix("linux/")

    def fill(folder: Path) -> None:
        if not shutil.which("mmdebstrap"):
            raise StepError(
                "The default base cannot be pulled, and mmdebstrap, which could make one, is not installed.",
                "Set BASE_IMAGE to an image that the engine has or can pull, "
                "or run `sudo apt-get install mmdebstrap`.",
            )
        command = [
            *("mmdebstrap", "--variant=apt", "--format=tar", f"--architectures={architecture}"),
            *(f"--include={package}" for package in packages),
            *(f"--dpkgopt=path-exclude={path}" for path in _UNUSED_PATHS),
            *("--dpkgopt=path-include=/usr/share/doc/*/copyright", f"--customize-hook={_TIDY}"),
            *(suite, str(folder / "root.tar"), "-"),
        ]
        mirrors = _mirrors(origin, suite)
        with progress.step(f"Bootstrapping a base from {origin} {suite}'s packages"):
            process.run(
                command if mirrors else command[:-1],
                stdin="\n".join([*mirrors, ""]),
                # Unpacking is bound by fsync, which a throwaway tree does not need.
                env={"SOURCE_DATE_EPOCH": str(tar.EPOCH), "DPKG_FORCE": "unsafe-io"},
                problem="Cannot bootstrap a base",
                remedy="Check apt's mirrors, or set BASE_IMAGE to an image that the engine has or can pull.",
            )

    key = cache.key_of("bootstrapped", suite, architecture, packages)
    layer = layer_at("base", cache.entry("bases", key, fill, refresh=refresh) / "root.tar")
    config = {
        "architecture": architecture,
        "os": "linux",
        "config": {
            "Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
            "Cmd": ["bash"],
            "Labels": {BASE_LABEL: "bootstrapped"},
        },
        "created": tar.EPOCH_TEXT,
        "history": [{"created": tar.EPOCH_TEXT, "created_by": f"mmdebstrap {suite} {' '.join(packages)}"}],
        "rootfs": {"type": "layers", "diff_ids": [layer.diff_id]},
    }
    return Content(json.dumps(config, sort_keys=True).encode(), (layer,))
