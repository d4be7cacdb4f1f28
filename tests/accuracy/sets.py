"""Writes small validation sets, and runs the gate on them."""

from dataclasses import replace

import pytest
from PIL import ExifTags, Image

from torchcrate.builder.errors import InputError
from torchcrate.builder.export.accuracy import gate
from torchcrate.builder.settings.gate import GateSettings


def write(path, content, orientation=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    else:
        exif = Image.Exif()
        if orientation:
            exif[ExifTags.Base.Orientation] = orientation
        content.save(path, exif=exif)
    return path


def measured(export, root, **settings):
    return gate(export, GateSettings(validate=root, **settings))


def refused(export, root, kind=InputError, **settings):
    with pytest.raises(kind) as caught:
        measured(export, root, **settings)
    return str(caught.value)


def by_class(result):
    return {each["label"]: each["accuracy"] for each in result["classes"]}


def with_labels(export, labels):
    return replace(export, folder=replace(export.folder, info=replace(export.folder.info, labels=labels)))
