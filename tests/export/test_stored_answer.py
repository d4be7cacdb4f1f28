"""Model folder format 2: an edit of model.json that changes answers fails the self-check."""

import base64
import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from tests.export.making import make, verdict_of
from tests.models import tiny
from tests.serving import folders
from tests.support import REPOSITORY
from torchcrate.serving import runtimes
from torchcrate.serving.checks import selfcheck
from torchcrate.serving.errors import FolderError
from torchcrate.serving.folder import ModelFolder

FIXTURES = REPOSITORY / "tests" / "fixtures"
LABELS = tuple(f"class {index}" for index in range(40))


class TwoHeads(tiny.Classifier):
    def forward(self, x):
        scores = self.fc(self.features(x))
        return scores, -scores


class AlmostTied(tiny.Segmenter):
    def forward(self, x):
        scores = self.conv(x)
        return torch.cat([scores, scores * 1.000001], dim=1)


MODELS = {
    "classifier": lambda: (tiny.classifier(40), "classification"),
    "two heads": lambda: (TwoHeads(40), "classification"),
    "segmenter": lambda: (tiny.segmenter(40), "segmentation"),
    "tied": lambda: (AlmostTied(20), "segmentation"),
    "detector": lambda: (tiny.detector(), "detection"),
    "embedder": lambda: (tiny.embedder(), "raw"),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return {
            name: make(tmp_path_factory.mktemp("original"), *build(), class_names=LABELS).folder.path
            for name, build in MODELS.items()
        }


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda name: ModelFolder.open(shutil.copytree(originals[name], tmp_path / name))


def edited(folder, file, change):
    data = json.loads((folder.path / file).read_bytes())
    change(data)
    (folder.path / file).write_text(json.dumps(data))
    return ModelFolder.open(folder.path)


def rotate_labels(data):
    data["labels"].append(data["labels"].pop(0))


def flip_probabilities(data):
    data["probabilities"] = not data["probabilities"]


def setting(**values):
    return lambda data: data.update(values)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        *((name, rotate_labels, "labels[0]") for name in ("classifier", "segmenter", "detector")),
        ("classifier", setting(labels=None), "labels"),
        ("classifier", setting(labels=LABELS[:-1]), "labels"),
        ("classifier", flip_probabilities, "probabilities"),
        ("segmenter", flip_probabilities, "probabilities"),
        ("classifier", setting(task="raw"), "'logits'"),
        ("segmenter", setting(task="classification"), "task"),
        ("embedder", setting(task="classification"), "task"),
        ("embedder", setting(task="detection"), "task"),
        ("two heads", lambda data: data["outputs"].reverse(), "outputs[0].name"),
        ("embedder", lambda data: data["outputs"].reverse(), "outputs[0].name"),
    ],
)
def test_an_edit_that_changes_answers_fails(copy_of, name, change, named):
    folder = copy_of(name)
    assert verdict_of(folder).passed
    verdict = verdict_of(edited(folder, "model.json", change))
    assert not verdict.passed
    assert named in verdict.reason


@pytest.mark.parametrize("name", ["classifier", "segmenter", "detector"])
def test_two_labels_that_the_sample_does_not_show_cannot_be_swapped(copy_of, name):
    folder = copy_of(name)
    shown = json.dumps(verdict_of(folder).prediction)
    *_, one, other = (index for index, label in enumerate(LABELS) if f'"{label}"' not in shown)

    def swap(data):
        data["labels"][one], data["labels"][other] = LABELS[other], LABELS[one]

    verdict = verdict_of(edited(folder, "model.json", swap))
    assert not verdict.passed
    assert f"labels[{one}] is '{LABELS[other]}', not '{LABELS[one]}'" in verdict.reason


def test_a_recipe_that_differs_only_for_other_pictures_fails(copy_of):
    folder = copy_of("classifier")  # the sample has the aspect ratio of the recipe's `resize`
    verdict = verdict_of(edited(folder, "model.json", lambda data: data["recipe"].update(fit="stretch")))
    assert not verdict.passed
    assert "recipe.fit" in verdict.reason


def test_an_edit_that_changes_no_answer_passes(copy_of):
    assert verdict_of(edited(copy_of("classifier"), "model.json", setting(name="other", batch_size=2))).passed


def test_rounding_that_changes_the_live_answer_passes(copy_of):
    folder = copy_of("tied")
    model = runtimes.load(folder, "cpu")
    rounding = torch.tensor([1.00001] * 20 + [1] * 20).reshape(-1, 1, 1)
    verdict = selfcheck.check(replace(model, module=lambda x: model.module(x) * rounding), folder)
    assert verdict.passed, verdict.reason
    assert verdict.prediction["mask"] != verdict_of(folder).prediction["mask"]


@pytest.mark.parametrize("name", ["classifier", "segmenter", "detector"])
def test_a_lower_precision_passes(tmp_path, name):
    verdict = verdict_of(make(tmp_path, *MODELS[name](), precision="bf16").folder)
    assert verdict.passed, verdict.reason
    assert verdict.error > 1e-4


@pytest.mark.parametrize(("factor", "passes"), [(1.00001, True), (1.01, False)])
def test_the_answer_itself_is_compared(copy_of, factor, passes):
    def scale(data):
        data["answer"]["predictions"][0]["score"] *= factor

    assert verdict_of(edited(copy_of("classifier"), "answer.json", scale)).passed == passes


@pytest.mark.parametrize("moved", [0, 1])
def test_masks_are_compared_by_their_pixels(copy_of, moved):
    def write_again(data):
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(data["answer"]["mask"]))))
        Image.fromarray(np.roll(pixels, moved, 0)).save(buffer := io.BytesIO(), "PNG", compress_level=0)
        data["answer"]["mask"] = base64.b64encode(buffer.getvalue()).decode()

    assert verdict_of(edited(copy_of("segmenter"), "answer.json", write_again)).passed == (not moved)


@pytest.mark.parametrize("text", [None, "", "{}", "[]", "null", '{"settings": {}}'])
def test_a_lost_or_damaged_answer_fails(copy_of, text):
    folder = copy_of("embedder")
    assert folder.answer_file in folder.companions
    folder.answer_file.unlink()
    if text is not None:
        folder.answer_file.write_text(text)
    verdict = verdict_of(folder)
    assert not verdict.passed
    assert "answer.json" in verdict.reason


@pytest.mark.parametrize("empty", [None, {}])
def test_an_empty_answer_proves_nothing(copy_of, empty):
    assert not verdict_of(edited(copy_of("classifier"), "answer.json", setting(answer=empty))).passed


@pytest.mark.parametrize("change", [setting(answer=None), lambda data: data.pop("answer")])
def test_format_2_must_name_its_answer(copy_of, change):
    with pytest.raises(FolderError, match=r"damaged.*answer"):
        edited(copy_of("classifier"), "model.json", change)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_folder_of_each_version_answers(tmp_path, version):
    folder = ModelFolder.open(shutil.copytree(FIXTURES / f"format-{version}", tmp_path / "model"))
    stored = json.loads((folder.path / "model.json").read_bytes())
    assert stored["format_version"] == version
    written = json.loads(folder.info.to_json())
    assert written.pop("recipe").items() >= stored.pop("recipe").items() and written.items() >= stored.items()
    assert folder.info.provenance is None
    assert {folder.model_file, *folder.companions} == set(folder.path.iterdir())
    verdict = verdict_of(folder)
    assert verdict.passed, verdict.reason
    best = verdict.prediction["predictions"][0]["label"]
    assert best == ("red", "green", "blue")[np.load(folder.expected_file)["logits"].argmax()]
    assert verdict_of(edited(folder, "model.json", rotate_labels)).passed == (version == 1)


def test_a_description_without_an_answer_is_written_as_format_1(tmp_path):
    folder = ModelFolder.open(folders.classifier(tmp_path))
    assert json.loads(folder.info.to_json())["format_version"] == 1
    assert verdict_of(folder).passed
