import textwrap

import pytest
from torch import nn

from torchcrate.builder.settings.resolve import from_keywords
from torchcrate.builder.workflows.export import verified_export


@pytest.fixture
def hooked(tmp_path, private_cache):
    """Exports, with the hooks in `code`, a model whose scores are the means of red, green and blue."""
    (labels := tmp_path / "labels.txt").write_text("red\ngreen\nblue")

    def hooked(code, module=None, **settings):
        (file := tmp_path / "mine.py").write_text(textwrap.dedent(code).lstrip("\n"))
        plain = {"image_size": 32, "device": "cpu", "mean": 0, "std": 1, "fit": "stretch", "labels": labels}
        given = from_keywords({**plain, "hooks": file, "out_dir": tmp_path / "out", **settings})
        return verified_export(given, module or nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()))

    return hooked
