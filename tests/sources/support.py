"""Shared by the tests of sources, checkpoints and the commands on top of them."""

import numpy as np
import pytest
import torch

from tests.support import CAT, REPOSITORY
from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import identify
from torchcrate.builder.sources.labels.order import Classes, names_for
from torchcrate.builder.sources.loading import load
from torchcrate.preprocessing.pipeline import prepare

TINY = REPOSITORY / "tests" / "models" / "tiny.py"


def loaded(model, **settings):
    """Through the same two steps as an export."""
    parsed = ModelSettings(model=str(model), **settings)
    identify(parsed, {})
    return load(parsed, {})


def identity(model, **settings):
    return identify(ModelSettings(model=str(model), **settings), {})


def refusal(function, *arguments, kind=InputError, **keywords):
    with pytest.raises(kind) as caught:
        function(*arguments, **keywords)
    return str(caught.value)


def notes(model):
    return "\n".join(model.notes)


def cat_for(model):
    return torch.from_numpy(np.stack([prepare(CAT.read_bytes(), model.recipe).array]))


def assert_same_weights(module, state):
    torch.testing.assert_close(dict(module.state_dict()), dict(state), rtol=0, atol=0)


def read_labels(path):
    """As an export reads LABELS for a model of which nothing is known."""
    return names_for(path, Classes(None), [])
