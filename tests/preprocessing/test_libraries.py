"""Recipes against each library's own preprocessing."""

import json
import math
from dataclasses import asdict, replace

import numpy as np
import pytest
from PIL import Image

from tests.preprocessing.pictures import cat, saved
from torchcrate.preprocessing.pipeline import prepare
from torchcrate.preprocessing.recipe import Recipe

pytestmark = pytest.mark.slow

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALF, ZERO, ONE = (0.5,) * 3, (0,) * 3, (1,) * 3
SHAPES = [
    (500, 375),
    (333, 500),
    (224, 224),
    (97, 61),
    (45, 131),
    (641, 427),
    (259, 256),
    (256, 263),
    (448, 7),
]


def noise(size, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


@pytest.fixture(scope="module")
def pictures():
    return [Image.blend(cat(shape), noise(shape), 0.3) for shape in SHAPES[:-1]]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "false")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))


def largest_difference(recipe, library, pictures):
    recipe = Recipe.from_json(json.loads(json.dumps(asdict(recipe))))
    pairs = [(prepare(saved(p, "BMP"), recipe).array, np.asarray(library(p))) for p in pictures]
    assert all(ours.shape == theirs.shape == recipe.shape for ours, theirs in pairs)
    return max(np.abs(ours - theirs).max() for ours, theirs in pairs)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("channels", ["rgb", "grey"])
@pytest.mark.parametrize("kind", ["nearest", "bilinear", "bicubic", "lanczos"])
def test_the_torchvision_resizer_equals_its_tensor_path(kind, channels, exact):
    from torchvision.transforms import InterpolationMode
    from torchvision.transforms.v2 import functional

    mode, count = ("L", 1) if channels == "grey" else ("RGB", 3)
    cases = np.random.default_rng(0).integers(2, 150, (25, 4)).tolist()
    for width, height, *size in [*cases, (1801, 1203, 224, 224), (64, 64, 64, 128), (90, 60, 20, 30)]:
        recipe = Recipe(tuple(size), tuple(size), kind, ZERO[:count], ONE[:count], "stretch", channels, 255)
        picture = noise((width, height))
        expected = functional.resize(
            functional.pil_to_tensor(picture.convert(mode)), size, InterpolationMode(kind)
        )
        prepared = prepare(saved(picture, "BMP"), replace(recipe, resizer="torchvision"), exact=exact)
        np.testing.assert_array_equal(prepared.array, expected.numpy())


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(224, 224), (96, 161)])
@pytest.mark.parametrize("crop_pct", [0.875, 1.0, 1.15])
def test_timm(mode, size, crop_pct, pictures):
    from timm.data import create_transform

    resize = tuple(math.floor(side / crop_pct) for side in size)
    recipe = Recipe(
        size,
        resize,
        "bicubic",
        MEAN,
        STD,
        {"center": "crop", "squash": "stretch", "border": "letterbox"}[mode],
        pad_color=tuple(round(255 * value) for value in MEAN),
        rounding="timm" if mode == "border" or resize[0] != resize[1] else "torchvision",
    )
    transform = create_transform((3, *size), interpolation="bicubic", crop_pct=crop_pct, crop_mode=mode)
    assert largest_difference(recipe, transform, pictures) == 0


CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
IMAGENET = {"image_mean": MEAN, "image_std": STD, "resample": 3}
PROCESSORS = [
    ("ViT", {}, (224, 224, "bilinear", HALF, HALF, "stretch")),
    ("ConvNext", {"size": {"shortest_edge": 224}, **IMAGENET}, (224, 256, "bicubic", MEAN, STD, "crop")),
    ("ConvNext", {"size": {"shortest_edge": 384}, **IMAGENET}, (384, 384, "bicubic", MEAN, STD, "stretch")),
    ("Bit", {"size": {"shortest_edge": 256}, **IMAGENET}, (224, 256, "bicubic", MEAN, STD, "crop")),
    ("Bit", {"size": {"shortest_edge": 201}, **IMAGENET}, (224, 201, "bicubic", MEAN, STD, "crop")),
    ("CLIP", {}, (224, 224, "bicubic", *CLIP, "crop")),
    ("Siglip", {}, (224, 224, "bicubic", HALF, HALF, "stretch")),
    ("Segformer", {}, (512, 512, "bilinear", MEAN, STD, "stretch")),
    ("RTDetr", {}, (640, 640, "bilinear", ZERO, ONE, "stretch")),
    ("DPT", {}, (384, 384, "bicubic", HALF, HALF, "stretch")),
]


@pytest.mark.parametrize(("suffix", "resizer"), [("", "torchvision"), ("Pil", "pillow")])
@pytest.mark.parametrize(("name", "options", "values"), PROCESSORS, ids=[row[0] for row in PROCESSORS])
def test_transformers(name, options, values, suffix, resizer, pictures):
    processor = getattr(pytest.importorskip("transformers"), f"{name}ImageProcessor{suffix}")(**options)
    size, resize, *rest = values
    recipe = Recipe((size, size), (resize, resize), *rest, resizer=resizer, rounding="transformers")
    # It scales and normalises in another order, which moves a float's last bit.
    assert largest_difference(recipe, lambda p: processor(p)["pixel_values"][0], pictures) < 1e-6


@pytest.mark.parametrize("size", [(640, 640), (96, 160)])
def test_ultralytics_letterbox(size, pictures):
    from tests.sources.yolos import augment

    letterbox = augment.LetterBox(size, auto=False)

    def library(picture):
        bgr = letterbox(image=np.asarray(picture)[..., ::-1].copy())
        return bgr[..., ::-1].transpose(2, 0, 1).astype(np.float32) / 255

    recipe = Recipe(size, size, "bilinear", ZERO, ONE, "letterbox", pad_color=(114,) * 3, resizer="opencv")
    assert largest_difference(recipe, library, [*pictures, noise(SHAPES[-1])]) == 0


@pytest.mark.parametrize(("size", "fit"), [((224, 224), "crop"), ((96, 160), "stretch")])
def test_ultralytics_classification(size, fit, pictures):
    from tests.sources.yolos import augment

    transform = augment.classify_transforms(size)
    assert largest_difference(Recipe(size, size, "bilinear", ZERO, ONE, fit), transform, pictures) == 0


@pytest.mark.parametrize(
    ("kind", "flag"),
    [("nearest", "NEAREST"), ("bilinear", "LINEAR"), ("bicubic", "CUBIC"), ("lanczos", "LANCZOS4")],
)
def test_a_caffe_model_read_by_opencv(kind, flag, pictures):
    cv2 = pytest.importorskip("cv2")

    def library(picture):
        bgr = cv2.imdecode(np.frombuffer(saved(picture, "BMP"), np.uint8), cv2.IMREAD_COLOR)
        scaled = cv2.resize(bgr, (120, 90), interpolation=getattr(cv2, f"INTER_{flag}"))
        return (scaled - np.float32([104, 117, 123])).transpose(2, 0, 1)

    recipe = Recipe((90, 120), (90, 120), kind, (104, 117, 123), ONE, "stretch", "bgr", 255, resizer="opencv")
    assert recipe.requires == ("opencv-python-headless",)
    assert largest_difference(recipe, library, pictures) == 0


def test_a_grey_model(pictures):
    from torchvision import transforms as t

    transform = t.Compose(
        [t.Grayscale(), t.Resize(32), t.CenterCrop(28), t.ToTensor(), t.Normalize(0.13, 0.31)]
    )
    recipe = Recipe((28, 28), (32, 32), "bilinear", (0.13,), (0.31,), channels="grey")
    assert largest_difference(recipe, transform, pictures) == 0


@pytest.mark.parametrize("compression", [1, 5, 8], ids=["raw", "lzw", "deflate"])
@pytest.mark.parametrize("bands", [1, 3, 4])
def test_the_white_level_of_a_tiff(compression, bands):
    cv2 = pytest.importorskip("cv2")
    stored = np.random.default_rng(0).integers(0, 4096, (70, 90, bands), np.uint16)
    stored[..., 3:] = 65535
    data = cv2.imencode(".tiff", stored, [cv2.IMWRITE_TIFF_COMPRESSION, compression])[1].tobytes()
    recipe = Recipe((70, 90), (70, 90), "bilinear", ZERO, ONE, "stretch", "bgr", 255, white_level=4095)
    assert np.abs(prepare(data, recipe).array - stored.transpose(2, 0, 1)[:3] / 4095 * 255).max() < 0.501
