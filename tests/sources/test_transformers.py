"""Small seeded transformers models, against transformers itself."""

import json
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as t
from safetensors.torch import load_file, save_file

import torchcrate
from tests.sources import transformers_models as models
from tests.sources.support import identity, loaded, notes, refusal
from tests.sources.transformers_models import MODELS, opened
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources.loading import from_module
from torchcrate.preprocessing.geometry import lay_out
from torchcrate.preprocessing.pipeline import prepare
from torchcrate.serving import runtimes, tasks
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.predictor import Predictor
from torchcrate.serving.tasks import image, masks
from torchcrate.serving.tasks.base import Options

pytestmark = pytest.mark.slow
PHOTOGRAPHS = models.photographs()
OPTIONS = Options(top_k=100)


@pytest.fixture
def save(tmp_path):
    return lambda make: models.saved(MODELS.get(make, make), tmp_path / "saved")


def edit(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@torch.no_grad()
def assert_as_transformers(answers, folder, **processor_options):
    config = t.AutoConfig.from_pretrained(folder)
    model = getattr(t, config.architectures[0]).from_pretrained(folder)
    processor = t.AutoImageProcessor.from_pretrained(folder, **processor_options)
    for answer, picture in zip(answers, map(opened, PHOTOGRAPHS), strict=True):
        inputs, sizes = processor(picture, return_tensors="pt"), [picture.size[::-1]]
        if "predictions" in answer:
            pipeline = t.ImageClassificationPipeline(model=model, image_processor=processor, device="cpu")
            models.assert_same_scores(answer["predictions"], pipeline(picture, top_k=100), 1e-4)
        elif "detections" in answer:
            expected = models.detected(model, processor, picture, OPTIONS.min_score)
            models.assert_same_objects(answer["detections"], expected, 1e-4, 0.1)
        elif "embedding" in answer:
            outputs = getattr(model, "get_image_features", model)(**inputs)
            expected = outputs.get("image_embeds", outputs.get("pooler_output"))
            np.testing.assert_allclose(answer["embedding"], expected.flatten(), rtol=1e-3, atol=1e-4)
        elif "mask" in answer:
            (expected,) = processor.post_process_semantic_segmentation(model(**inputs), sizes)
            assert len(expected.unique()) > 1
            assert np.mean(np.asarray(masks.decoded(answer["mask"])) != expected.numpy()) < 1e-4
        elif "png" in answer:
            expected = processor.post_process_depth_estimation(model(**inputs), sizes)[0]["predicted_depth"]
            assert expected.max() > 0
            np.testing.assert_allclose(image.values_of(answer), expected, atol=1e-3 * expected.max().item())
        else:
            np.testing.assert_allclose(answer["outputs"]["logits"], model(**inputs).logits[0], atol=1e-4)


def answers_of(model):
    """From the loaded module, in one batch, without the time that an export takes."""
    batch = [prepare(data, model.recipe) for data in PHOTOGRAPHS]
    outputs = model.module(torch.from_numpy(np.stack([each.array for each in batch])))
    specs = [SimpleNamespace(name=name) for name in outputs]
    info = SimpleNamespace(recipe=model.recipe, labels=model.labels, outputs=specs, probabilities=False)
    task = tasks.named(model.task)
    rows = task.rows(outputs, len(batch), torch.Tensor.numpy)
    return [task.answer(row, info, each.placement, OPTIONS) for row, each in zip(rows, batch, strict=True)]


@pytest.mark.parametrize("name", [name for name in MODELS if name != "depth anything"])
def test_each_architecture_answers_as_transformers(name, save):
    folder = save(name)
    assert_as_transformers(answers_of(loaded(folder)), folder)


@pytest.mark.parametrize(
    ("name", "settings", "task", "form"),
    [
        ("vit", {}, "classification", "torchscript"),
        ("multilabel", {}, "multilabel", "torchscript"),
        ("clip", {}, "embedding", "torchscript"),
        ("siglip", {}, "embedding", "torchscript"),
        ("segformer", {}, "segmentation", "torchscript"),
        ("dpt", {}, "image", "torchscript"),
        ("detr", {}, "detection", "export"),
        ("rt-detr", {"format": "export", "batch_size": 3}, "detection", "export"),
    ],
)
def test_an_export_answers_as_transformers(name, settings, task, form, save, tmp_path, workers_here):
    folder = save(name)
    exported = torchcrate.export(folder, out_dir=tmp_path / "out", **settings)
    assert (exported.info.task, exported.info.format) == (task, form)
    assert set(exported.info.provenance.values()) == {"checked"}
    assert "transformers" not in exported.info.requires
    predictor, model = (
        Predictor(exported.info),
        runtimes.load(ModelFolder.open(exported.artifact.parent), "cpu"),
    )
    answers = [predictor.predict(model, [predictor.preprocess(data)], OPTIONS)[0] for data in PHOTOGRAPHS]
    assert_as_transformers(answers, folder)


def test_a_padded_detector_is_proved_at_another_size(save, tmp_path, workers_here):
    exported = torchcrate.export(save("detr"), out_dir=tmp_path / "out", image_size="90x120", device="cpu")
    assert exported.info.provenance == {"recipe": "given", "task": "checked", "labels": "checked"}


FRAMED = {
    "size": {"max_height": 64, "max_width": 96},
    "do_pad": True,
    "pad_size": {"height": 64, "width": 96},
}


@pytest.mark.parametrize(
    "make", [models.detr, models.rt_detr, partial(models.detr, t.ConditionalDetrForObjectDetection)]
)
@torch.no_grad()
def test_a_detector_with_a_pad_size_gives_boxes_as_it_learned_them(make, save):
    folder = save(lambda: make(**FRAMED))
    assert "add FIT=pad" in refusal(loaded, folder)
    model = t.AutoModelForObjectDetection.from_pretrained(folder)
    processor = t.AutoImageProcessor.from_pretrained(folder)
    for answer, picture in zip(answers_of(loaded(folder, fit="pad")), map(opened, PHOTOGRAPHS), strict=True):
        # The share of the input that training would give a box around the whole picture.
        whole = {"bbox": [0, 0, *picture.size], "category_id": 0, "area": 1}
        inputs = processor(picture, annotations={"image_id": 0, "annotations": [whole]}, return_tensors="pt")
        frame = torch.tensor(picture.size) / inputs.pop("labels")[0]["boxes"][0, 2:]
        (found,) = processor.post_process_object_detection(model(**inputs), 0.05, [frame.tolist()[::-1]])
        boxes = found["boxes"].clamp(torch.zeros(4), torch.tensor(picture.size * 2)).tolist()
        columns = zip(found["labels"].tolist(), found["scores"].tolist(), boxes, strict=True)
        expected = [(models.NAMES[i], score, b) for i, score, b in columns if b[2] > b[0] and b[3] > b[1]]
        models.assert_same_objects(answer["detections"], expected, 1e-4, 0.1)


def test_a_model_from_the_users_code_points_to_its_source(save):
    folder, settings = save("multilabel"), ModelSettings(image_size=32)
    bare = from_module(t.ViTForImageClassification.from_pretrained(folder), settings)
    assert (bare.task, bare.origins.provenance["recipe"]) == ("multilabel", "assumed")
    wrapped = from_module(torch.nn.Sequential(bare.module), settings)
    assert f"use MODEL={folder}." in notes(wrapped) and "set TASK=multilabel" in notes(wrapped)


def test_a_processor_that_keeps_the_shape_needs_consent_to_stretch(save):
    folder = save("depth anything")
    assert "Add FIT=stretch" in refusal(loaded, folder)
    model = loaded(folder, fit="stretch")
    assert "keep_aspect_ratio=False" in notes(model)
    assert_as_transformers(answers_of(model), folder, keep_aspect_ratio=False)


def test_a_factorys_model_that_adds_hooks_in_its_first_run_keeps_its_answer(save):
    folder, batch = save("segformer"), torch.randn(1, 3, 64, 64)
    ours, theirs = (t.SegformerForSemanticSegmentation.from_pretrained(folder) for _ in range(2))
    module = from_module(ours, ModelSettings(image_size=64)).module
    torch.testing.assert_close(module(batch).logits, theirs(batch).logits)


def test_the_short_side_is_rounded_as_in_transformers(save):
    from transformers.image_transforms import get_size_with_aspect_ratio

    recipe = replace(loaded(save("detr")).recipe, size=(1333, 1333), short_side=800)
    for shape in [*np.random.default_rng(0).integers(20, 5000, (3000, 2)).tolist(), (800, 800), (500, 1332)]:
        expected = np.minimum(get_size_with_aspect_ratio(shape, 800, 1333), 1333)
        assert lay_out(tuple(shape), recipe).scaled == tuple(expected)


def test_the_text_side_is_left_behind(save):
    folder = save("clip")
    assert not [key for key in loaded(folder).module.state_dict() if "text" in key]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: (models.vit()[0], t.CLIPImageProcessor(do_center_crop=False)), "keeps each picture's shape"),
        (lambda: (models.vit()[0], t.ViTImageProcessor(do_resize=False)), "does not resize"),
        (lambda: (models.vit()[0], t.ViTImageProcessor(resample=5)), "the filter"),
        (lambda: (models.vit()[0], t.EfficientNetImageProcessor(rescale_offset=True)), "a step of its own"),
        (lambda: models.detr(pad_size={"height": 200, "width": 200}), "take the padding off"),
        (lambda: models.detr(do_normalize=False), "marks padding"),
        (lambda: models.segformer({0: "road"}), "has one class"),
        (lambda: (t.ViTForMaskedImageModeling(t.ViTConfig(**models.VIT)), models.vit()[1]), "cannot serve"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(make, cause, save):
    assert cause in refusal(loaded, save(make))


def test_a_head_without_weights_is_refused(save):
    folder = save("vit features")
    edit(folder / "config.json", architectures=["ViTForImageClassification"])
    assert "classifier.bias, classifier.weight" in refusal(loaded, folder, ignore_weights="*")


def test_a_head_of_another_size_is_refused(save):
    folder = save("vit")
    edit(folder / "config.json", id2label={"0": "a", "1": "b"})
    assert "would be random" in refusal(loaded, folder)


def test_unused_weights_are_refused_unless_they_are_named(save):
    file = save("vit") / "model.safetensors"
    save_file({**load_file(file), "neck.weight": torch.ones(2, 2)}, file, {"format": "pt"})
    assert "does not use neck.weight" in refusal(loaded, file.parent)
    assert loaded(file.parent, ignore_weights="other, neck").labels == tuple(models.NAMES.values())


def test_labels_that_count_from_one_are_refused(save):
    folder = save("vit")
    edit(folder / "config.json", id2label={str(index + 1): name for index, name in models.NAMES.items()})
    assert "from 0" in refusal(loaded, folder)


def test_placeholders_are_not_names(save):
    assert loaded(save(lambda: models.vit(id2label={0: "LABEL_0", 1: "LABEL_1"}))).labels is None


@pytest.mark.parametrize(
    ("file", "cause"),
    [("preprocessor_config.json", "how its pictures"), ("model.safetensors", "has no model")],
)
def test_a_missing_file_is_named(file, cause, save):
    folder = save("vit")
    (folder / file).unlink()
    assert cause in refusal(identity, folder)


def test_damaged_weights_are_refused(save):
    file = save("vit") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    assert "cannot load" in refusal(loaded, file.parent)


def test_each_file_that_is_read_changes_the_cache_key(save):
    folder = save("vit")
    seen = [identity(folder)]
    (folder / "notes.txt").write_text("not read")
    assert identity(folder) == seen[0]
    for change in (
        lambda: edit(folder / "config.json", problem_type="regression"),
        lambda: edit(folder / "preprocessor_config.json", image_mean=[0.4] * 3),
        lambda: models.vit()[0].save_pretrained(folder),
    ):
        change()
        assert identity(folder) not in seen
        seen.append(identity(folder))


CODE = """
from transformers import ViTForImageClassification

class OwnForImageClassification(ViTForImageClassification):
    def forward(self, pixel_values, **options):
        outputs = super().forward(pixel_values, **options)
        outputs.logits = outputs.logits * {factor}
        return outputs
"""


def test_a_models_own_code_runs_only_when_trusted_and_is_never_cached(
    save, tmp_path, workers_here, monkeypatch
):
    monkeypatch.setattr(t.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = save("regression")
    auto_map = {"AutoModelForImageClassification": "own.OwnForImageClassification"}
    edit(folder / "config.json", architectures=["OwnForImageClassification"], auto_map=auto_map)
    (folder / "own.py").write_text("raise SystemExit")
    assert "TRUST_REMOTE_CODE=1" in refusal(loaded, folder)
    logits = []
    for factor in (1, -20):
        (folder / "own.py").write_text(CODE.format(factor=factor))
        exported = torchcrate.export(folder, out_dir=tmp_path / "out", trust_remote_code=True)
        logits.append(np.array(exported.report["prediction"]["outputs"]["logits"]))
    np.testing.assert_allclose(logits[1], -20 * logits[0], rtol=1e-4)
    edit(folder / "config.json", auto_map={"AutoModel": "other/repo--own.Own"})
    assert "another repository" in refusal(loaded, folder, trust_remote_code=True)


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        ("hf:resnet", {}, "names no Hugging Face repository"),
        ("hf:timm/resnet18.a1_in1k", {}, "MODEL=timm:resnet18.a1_in1k"),
        ("hf:microsoft/resnet-50", {"weights": "none"}, "brings its own weights"),
    ],
)
def test_a_mistake_is_refused_before_any_download(model, settings, cause):
    assert cause in refusal(identity, model, **settings)
