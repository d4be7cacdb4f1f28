"""Photographs to calibrate int8 with, from a Debian package: Tux Paint's stamps, under the GPL.

Each shows another animal or object, so the held-out ones share nothing with the calibration's.
"""

import shutil
from pathlib import Path

from PIL import Image, ImageOps

from torchcrate.builder import progress
from torchcrate.builder.errors import InputError

from .processes import HOME, run, scratch

PACKAGE = "tuxpaint-stamps-default"
_SUBJECTS = ("animals", "clothes", "food", "hobbies", "household", "military", "plants", "sports", "vehicles")
_SIDE, _SUBJECT_SIDE = 320, 280  # the usual centre crop leaves the subject whole


def folder() -> Path:
    """The package is downloaded once, and not installed."""
    if (photos := HOME / PACKAGE).is_dir():
        return photos
    if not shutil.which("apt-get"):
        raise InputError(
            f"The photographs for int8 come from Debian's {PACKAGE}, and there is no apt-get here.",
            "Give a folder of your own with --calibrate.",
        )
    with progress.step(f"Taking photographs from {PACKAGE}"), scratch() as work:
        run(["apt-get", "download", PACKAGE], work)
        run(["dpkg-deb", "--extract", *work.glob("*.deb"), "unpacked"], work)
        _flatten(work / "unpacked/usr/share/tuxpaint/stamps", work / "photos")
        return (work / "photos").rename(photos)


def _flatten(stamps: Path, photos: Path) -> None:
    """A stamp is cut out, so it is laid on grey. Drawings and mirror images are left out."""
    photos.mkdir()
    for file in (file for subject in _SUBJECTS for file in (stamps / subject).rglob("*.png")):
        name = "-".join(file.relative_to(stamps).with_suffix(".jpg").parts)
        if "cartoon" in name or "mirror" in name:
            continue
        with Image.open(file) as stamp:
            subject = ImageOps.contain(stamp.convert("RGBA"), (_SUBJECT_SIDE, _SUBJECT_SIDE))
        photo = Image.new("RGB", (_SIDE, _SIDE), "grey")
        photo.paste(subject, ((_SIDE - subject.width) // 2, (_SIDE - subject.height) // 2), subject)
        photo.save(photos / name, quality=95)
