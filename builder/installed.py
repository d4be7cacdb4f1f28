"""The versions of the builder's own packages, which an image's packages are pinned to."""

from contextlib import suppress
from importlib import metadata

# These builds all provide `cv2`, under the same version numbers. Ultralytics installs the first.
_OTHER_BUILDS = {
    "opencv-python-headless": ("opencv-python", "opencv-contrib-python-headless", "opencv-contrib-python")
}


def version_of(package: str) -> str | None:
    for name in (package, *_OTHER_BUILDS.get(package, ())):
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None
