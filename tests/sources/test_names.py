import re
import subprocess
import sys
import unicodedata

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pydantic import ValidationError

from tests.sources import zoo_table
from tests.sources.support import TINY, identity, refusal
from torchcrate.builder.errors import InputError
from torchcrate.builder.settings.gate import GateSettings
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources import source_of
from torchcrate.builder.sources.from_torchvision import DEFAULT_WEIGHTS, zoo
from torchcrate.builder.sources.naming import MAX_LENGTH, model_name
from torchcrate.builder.sources.weights import Hub, Named, Random


def name_of(**settings):
    return model_name(ModelSettings(**settings))


def test_the_table_matches_torchvision():
    table = {
        name: [it.task, it.min_size, it.default, {key: [w.file, w.size] for key, w in it.weights.items()}]
        for name, it in zoo.MODELS.items()
    }
    assert table == dict(zoo_table.rows())
    tasks = [each.task for each in zoo.MODELS.values()]
    assert [tasks.count(task) for task in zoo_table.TASKS] == [80, 12, 6]


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (" ResNet50\r", "resnet50"),
        ("ResNet-50", "resnet50"),
        ("torchvision:ViT-B/16", "vit_b_16"),
        ("MNASNet0.5", "mnasnet0_5"),
        ("timm:resnet50.a1_in1k", "resnet50.a1_in1k"),
        (f"{TINY}:classifier", "classifier"),
        (f"{TINY}:build_model", "tiny"),
        ("shop.birds:create", "birds"),
    ],
)
def test_names(model, name):
    assert name_of(model=model) == name


def test_each_zoo_model_is_itself_in_any_case():
    assert [name_of(model=name.upper()) for name in zoo.MODELS] == list(zoo.MODELS)


def test_an_exported_file_keeps_its_name(tmp_path):
    (file := tmp_path / "birds_gpu_160x224_4.pt").touch()
    assert name_of(model=str(file)) == "birds"


lines = st.text(st.characters(exclude_categories=["Cc", "Cs"]), min_size=1, max_size=90).filter(str.strip)
near_lines = st.text("ab-+ é_猫", min_size=1, max_size=4).filter(str.strip)


def name_or_none(text):
    try:
        return name_of(name=text)
    except InputError:
        return None


@given(lines)
def test_any_name_is_safe_or_refused(text):
    if (name := name_or_none(text)) is not None:
        assert re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?", name)
        assert len(name) <= MAX_LENGTH and ".." not in name
        assert name_of(name=name) == name


@given(near_lines, near_lines)
def test_different_names_stay_different(one, other):
    assume(unicodedata.normalize("NFC", one.strip()) != unicodedata.normalize("NFC", other.strip()))
    assert name_or_none(one) is None or name_or_none(one) != name_or_none(other)


@given(
    st.one_of(lines, st.from_regex(r"(timm:|hf:|~|\.?/)?[\w.:/ -]{1,12}", fullmatch=True).filter(str.strip))
)
def test_any_model_text_is_understood_or_refused(text):
    try:
        assert name_of(model=text)
    except InputError as error:
        assert error.remedy


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ("resnet5O", {}, "Did you mean resnet50"),
        ("missing.pt", {}, "no such file"),
        ("missing.py:build", {}, "no such file"),
        (TINY, {}, f"MODEL={TINY}:NAME"),
        (__file__.replace("test_names.py", "../../LICENSE"), {}, "not a TorchScript file"),
        ("no_such_package.nets:build", {}, "there is no no_such_package"),
        ("resnet50", {"weights": "IMAGENET1K_V3"}, "IMAGENET1K_V1, IMAGENET1K_V2"),
        ("resnet50", {"weights": "hf:resnet50"}, "hf:OWNER/REPO"),
        ("resnet50", {"weights": "hf:a/b@../../c"}, "hf:OWNER/REPO"),
        ("resnet50", {"weights": __file__}, "CHECKPOINT="),
        ("resnet50", {"weights": "DEFAULT", "checkpoint": __file__}, "both give the weights"),
        ("resnet50", {"checkpoint": __file__}, "is not a checkpoint"),
        ("resnet50", {"checkpoint_key": "ema"}, "CHECKPOINT is not"),
        ("resnet50", {"model_args": {"pretrained": True}}, "cannot set pretrained"),
        ("resnet50", {"resize": 200}, "RESIZE=224 or more"),
        ("timm:resnet18", {"weights": "IMAGENET1K_V1"}, "part of the name"),
        ("vit_b_16", {"image_size": 160}, "Use IMAGE_SIZE=224"),
        ("vit_b_16", {"image_size": 224, "weights": "IMAGENET1K_SWAG_E2E_V1"}, "Use IMAGE_SIZE=384"),
        ("maxvit_t", {"image_size": "224x256", "weights": "none"}, "Use IMAGE_SIZE=224"),
        ("inception_v3", {"image_size": 64}, "Use IMAGE_SIZE=75 or more"),
    ],
)
def test_early_refusals(model, settings, words):
    assert words in refusal(identity, model, **settings)


@pytest.mark.parametrize(
    ("model", "weights", "meaning"),
    [
        ("resnet50", None, DEFAULT_WEIGHTS["resnet50"]),
        ("resnet50", "default", Named("IMAGENET1K_V2")),
        ("resnet50", "ResNet50_Weights.IMAGENET1K_V1", Named("IMAGENET1K_V1")),
        ("resnet50", "None", Random()),
        ("resnet34", None, Named("IMAGENET1K_V1")),
        ("resnet34", "hf:team/net.v2@refs/pr/3", Hub("team/net.v2", "refs/pr/3")),
    ],
)
def test_weights(model, weights, meaning):
    settings = ModelSettings(model=model, weights=weights)
    assert source_of(settings).weights(settings) == meaning


def test_identifying_imports_nothing_heavy():
    code = f"""
import sys
from torchcrate.builder import sources
from torchcrate.builder.export import accuracy
from torchcrate.builder.sources import naming
from torchcrate.builder.settings.model import ModelSettings
for model in ("ResNet50", "vgg16", "timm:resnet18", {f"{TINY}:classifier"!r}):
    sources.identify(ModelSettings(model=model), {{}})
print(*sorted({{"torch", "numpy", "timm", "huggingface_hub", "httpx"}} & sys.modules.keys()))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == ""


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"std": "0.2,0,0.2"}, "above zero"), ({"mean": "123.675,116.28,103.53"}, "PIXEL_SCALE=255")],
)
def test_recipes_that_cannot_be_meant(settings, words):
    assert words in refusal(ModelSettings, kind=ValidationError, **settings)


def test_minimum_accuracy(tmp_path):
    assert "no subfolders" in refusal(GateSettings, kind=ValidationError, validate=tmp_path)
    (tmp_path / "cat").mkdir()
    for text in ("0.855", "85.5%", " 85.5 % "):
        assert GateSettings(validate=tmp_path, min_accuracy=text).min_accuracy == 0.855
    for text in ("90", "-0.1", "nan", "inf", "high", "101%"):
        assert "90%" in refusal(GateSettings, kind=ValidationError, validate=tmp_path, min_accuracy=text)
    assert "Set VALIDATE" in refusal(GateSettings, kind=ValidationError, min_accuracy="0.9")
