"""Writes the sample's outputs, for the self-check."""

import io
import zipfile
from pathlib import Path

import numpy as np

from torchcrate.serving.outputs import Row


def save_row(row: Row, path: Path) -> None:
    """As `numpy.savez_compressed`, but quicker, and for outputs of any name."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in row.items():
            member = zipfile.ZipInfo(f"{name}.npy")
            data = io.BytesIO()
            np.save(data, array)
            archive.writestr(member, data.getbuffer(), zipfile.ZIP_DEFLATED, compresslevel=1)
