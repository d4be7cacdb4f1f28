"""Tiny ONNX model folders, written by hand: a server starts on one without importing torch."""

import hashlib

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from tests.preprocessing.pictures import cat, saved
from torchcrate.preprocessing.pipeline import prepare
from torchcrate.preprocessing.recipe import Recipe
from torchcrate.serving.folder import HooksFile, ModelInfo, TensorSpec, Weights

NAME = "tiny_net"
SHA256 = "ab" * 32
LABELS = (*(f"class {index}" for index in range(9)), "<b>café</b>")
RECIPE = Recipe((32, 32), (32, 32), "bilinear", (0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
# The classifier raises an error on any batch with a value this large.
POISON = 5000.0

_WEIGHTS = np.random.default_rng(0).normal(size=(12, 10)).astype(np.float32)
_CLASSIFIER = """
classifier (float[N, 3, 32, 32] input) => (float[N, 10] logits) {
    quarters = AveragePool<kernel_shape = [16, 16], strides = [16, 16]>(input)
    features = Flatten(quarters)
    peak = ReduceMax<keepdims = 0>(input)
    thousands = Mul(peak, thousandth)
    index = Cast<to = 7>(thousands)
    weights = Gather(table, index)
    logits = MatMul(features, weights)
}"""
_SEGMENTER = "segmenter (float[N, 3, 32, 32] input) => (float[N, 3, 32, 32] out) { out = Identity(input) }"
_DETECTOR = """
detector (float[1, 3, 32, 32] input)
    => (float[1, 2, 4] boxes, int64[1, 2] labels, float[1, 2] scores, float[1, 2, 1, 32, 32] masks) {
    boxes = Identity(_boxes)
    labels = Identity(_labels)
    scores = Identity(_scores)
    masks = Identity(_masks)
}"""


def logits_of(batch):
    """The classifier in NumPy, to check the server against."""
    return batch.reshape(-1, 3, 2, 16, 2, 16).mean((3, 5)).reshape(-1, 12) @ _WEIGHTS


def scores_of(picture):
    powers = np.exp(logits_of(prepare(picture, RECIPE).array)[0])
    return powers / powers.sum()


def is_answer_to(picture, answer):
    scores = scores_of(picture)
    indices, given = zip(*((item["index"], item["score"]) for item in answer["predictions"]), strict=True)
    return list(indices) == np.argsort(-scores)[: len(indices)].tolist() and np.allclose(
        given, scores[list(indices)], atol=1e-4
    )


def classifier(path, **changes):
    constants = {"table": _WEIGHTS[None], "thousandth": np.float32(0.001)}
    return _write(path, _CLASSIFIER, constants, lambda x: {"logits": logits_of(x)[0]}, **changes)


def hooked(path, code):
    """The classifier, with the postprocess hook in `code`."""
    file = HooksFile("hooks.py", hashlib.sha256(code.encode()).hexdigest(), ("postprocess",))
    (classifier(path, hooks=file) / file.name).write_bytes(code.encode())
    return path


def at_width(width, statement):
    """A hook that runs `statement` for a picture of that width."""
    return f"""import time
from torchcrate.preprocessing.errors import PictureError
def postprocess(answer, outputs, picture):
    if picture.width == {width}:
        {statement}
    return 1
"""


def segmenter(path):
    """Each pixel's class is its strongest colour."""
    changes = {"task": "segmentation", "labels": ("red", "green", "blue"), "recipe": _whole_picture()}
    return _write(path, _SEGMENTER, {}, lambda x: {"out": x}, **changes)


def depth_estimator(path):
    """Each pixel's depth is its brightness."""
    graph = """depth (float[N, 3, 32, 32] input) => (float[N, 1, 32, 32] depth) {
        depth = ReduceMean<axes = [1]>(input)
    }"""
    changes = {"task": "image", "labels": (), "recipe": _whole_picture()}
    return _write(path, graph, {}, lambda x: {"depth": x.mean(0, keepdims=True)}, **changes)


def detector(path):
    """Finds the middle half of any picture, with its upper half as the mask, and a faint corner."""
    masks = np.zeros((2, 1, 32, 32), np.float32)
    masks[0, 0, 8:16, 8:24] = masks[1, 0, :6, :6] = 1
    found = {
        "boxes": np.array([[8, 8, 24, 24], [0, 0, 6, 6]], np.float32),
        "labels": np.array([1, 2]),
        "scores": np.array([0.9, 0.2], np.float32),
        "masks": masks,
    }
    constants = {f"_{name}": array[None] for name, array in found.items()}
    changes = {"task": "detection", "batch_size": 1, "recipe": _whole_picture()}
    return _write(path, _DETECTOR, constants, lambda x: found, **changes)


def inverter(path, channels=3, factor=1, **changes):
    """Answers with the picture's negative, `factor` times as large."""
    graph = f"""
    inverter (float[N, {channels}, 32, 32] input) => (float[N, {channels}, H, W] output) {{
        negative = Neg(input)
        output = Resize(negative, , scales)
    }}"""
    grey = {"channels": "grey", "mean": (0.5,), "std": (0.5,)} if channels == 1 else {}
    changes = {
        "task": "image",
        "labels": (),
        "recipe": Recipe(**{**vars(_whole_picture()), **grey}),
        "input": TensorSpec("input", "float32", (-1, channels, 32, 32)),
        **changes,
    }
    constants = {"scales": np.float32([1, 1, factor, factor])}
    return _write(
        path, graph, constants, lambda x: {"output": -x.repeat(factor, 1).repeat(factor, 2)}, **changes
    )


def grey_inverter(path):
    return inverter(path, channels=1)


def multilabel(path):
    return classifier(path, task="multilabel")


def embedder(path):
    return classifier(path, task="embedding", labels=())


def _whole_picture():
    return Recipe(**{**vars(RECIPE), "fit": "stretch"})


def _write(path, graph, constants, forward, **changes):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()
    )
    sample = saved(cat((60, 40)))
    expected = forward(prepare(sample, changes.get("recipe", RECIPE)).array)
    outputs = tuple(
        TensorSpec(name, str(array.dtype), (-1, *array.shape)) for name, array in expected.items()
    )
    path.mkdir(parents=True, exist_ok=True)
    (path / "model.onnx").write_bytes(model.SerializeToString())
    (path / "sample.png").write_bytes(sample)
    np.savez(path / "expected.npz", **expected)
    (path / "model.json").write_text(info(**{"outputs": outputs, **changes}).to_json())
    return path


def info(**changes):
    fields = {
        "name": NAME,
        "file": "model.onnx",
        "format": "onnx",
        "method": "export",
        "device": "cpu",
        "precision": "fp32",
        "batch_size": 4,
        "task": "classification",
        "recipe": RECIPE,
        "labels": LABELS,
        "input": TensorSpec("input", "float32", (-1, 3, 32, 32)),
        "outputs": (TensorSpec("logits", "float32", (-1, 10)),),
        "weights": Weights("none", SHA256),
        "tolerances": {"cpu": 1e-4, "cuda": 1e-3},
        "versions": {},
        "requires": ("onnxruntime",),
        "sample": "sample.png",
        "expected": "expected.npz",
    }
    return ModelInfo(**fields | changes)
