"""The names, signatures and results of the Python API."""

import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import pytest

import torchcrate
from tests.released.support import FOLDERS, PICTURE, SCRIPTED, as_released, attributes_as_released, recorded

NAMES = {
    "torchcrate": "InputError StepError TorchcrateError build_image compare export push",
    "torchcrate.serving.folder": "FORMAT_VERSION INFO_FILE TF32_TOLERANCE Task Precision Target "
    "TensorSpec Weights ModelInfo ModelFolder",
    "torchcrate.preprocessing.colour": "to_rgb",
    "torchcrate.preprocessing.decode": "decode",
    "torchcrate.preprocessing.errors": "PictureError LimitError",
    "torchcrate.preprocessing.formats": "OPENED ADVICE is_listed why_unopened",
    "torchcrate.preprocessing.geometry": "Layout lay_out",
    "torchcrate.preprocessing.limits": "Limits DEFAULT_LIMITS",
    "torchcrate.preprocessing.metadata": "stripped",
    "torchcrate.preprocessing.pipeline": "Prepared prepare",
    "torchcrate.preprocessing.recipe": "Interpolation Fit Recipe Placement",
    "torchcrate.preprocessing.resize": "resized",
}


def callables():
    for module, names in NAMES.items():
        for name in names.split():
            value = getattr(importlib.import_module(module), name)
            if inspect.isfunction(value):
                yield f"{module}.{name}", value
            elif inspect.isclass(value) and dataclasses.is_dataclass(value):
                yield f"{module}.{name}", value
                for method, member in inspect.getmembers(value, inspect.isroutine):
                    if not method.startswith("_"):
                        yield f"{module}.{name}.{method}", member


def described(function):
    found = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = position if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else None
        plain = isinstance(parameter.default, str | int | float | tuple)
        found["**" if parameter.kind is parameter.VAR_KEYWORD else parameter.name] = {
            "position": place,
            "optional": parameter.default is not parameter.empty or None,
            "default": parameter.default if plain else None,
        }
    return found


def test_names_and_signatures():
    assert set(NAMES["torchcrate"].split()) <= set(torchcrate.__all__)
    assert isinstance(torchcrate.__version__, str)
    found = {name: described(function) for name, function in callables()}
    as_released("signatures", found)
    for name, released in recorded("signatures").items():
        added = found[name].keys() - released.keys() - {"**"}
        assert all(found[name][parameter]["optional"] for parameter in added), name


def test_errors():
    for kind, status in ((torchcrate.InputError, 2), (torchcrate.StepError, 1)):
        error = kind("It broke.", remedy="Mend it.")
        assert isinstance(error, torchcrate.TorchcrateError)
        assert (error.problem, error.remedy, error.exit_status) == ("It broke.", "Mend it.", status)
    with pytest.raises(torchcrate.InputError, match="batch_sise"):
        torchcrate.export("resnet50", batch_sise=1)


@pytest.mark.parametrize("fit", ["crop", "stretch", "pad"])
def test_preprocessing(fit):
    from torchcrate.preprocessing.geometry import lay_out
    from torchcrate.preprocessing.pipeline import prepare
    from torchcrate.preprocessing.recipe import Recipe

    found = {}
    for kind in ("nearest", "bilinear", "bicubic", "lanczos"):
        recipe = Recipe((3, 3), (4, 4), kind, (0.4, 0.5, 0.6), (0.2, 0.3, 0.4), fit)
        prepared = prepare(PICTURE.read_bytes(), recipe)
        assert (prepared.array.shape, prepared.array.dtype) == ((3, 3, 3), "float32")
        found[kind] = prepared.array[:, 1:, 1].astype(float).round(5).ravel().tolist()
    layout = lay_out((24, 36), recipe)
    assert layout.placement == prepared.placement
    found |= {"layout": dataclasses.asdict(layout), "placement": dataclasses.asdict(prepared.placement)}
    as_released(f"preprocessing-{fit}", found)


def test_decoding():
    from torchcrate.preprocessing.decode import decode
    from torchcrate.preprocessing.errors import LimitError, PictureError
    from torchcrate.preprocessing.limits import Limits

    picture = decode(PICTURE.read_bytes())
    assert (picture.mode, picture.size) == ("RGB", (36, 24))
    assert issubclass(LimitError, PictureError)
    with pytest.raises(LimitError):
        decode(PICTURE.read_bytes(), Limits(pixels=10))
    with pytest.raises(PictureError):
        decode(b"no picture")


def test_model_info_goes_through_json():
    from torchcrate.serving.folder import ModelFolder, ModelInfo

    info = ModelFolder.open(FOLDERS / "detection-onnx").info
    assert ModelInfo.from_json(json.loads(info.to_json())) == info


@pytest.mark.slow
def test_export_and_compare():
    from tests.released import models

    exported = torchcrate.export(models.classification(seed=1), name="pets", image_size=16)
    assert exported.artifact.absolute() == Path("out/pets_gpu_16_1/pets_gpu_16_1.pt").absolute()
    attributes_as_released("python-export", exported)
    differences = torchcrate.compare(SCRIPTED, exported.artifact, ignore=["conv", "*.bias"])
    as_released("python-compare", [dataclasses.asdict(difference) for difference in differences])
