"""The model as every peer runs it: the file that torchcrate exported, behind torchvision's transforms."""

import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torchvision import transforms

Model = Callable[[torch.Tensor], torch.Tensor]


def _torchscript(file: Path, threads: int) -> Model:
    torch.set_num_threads(threads)
    model: Model = torch.jit.load(file).eval()
    return model


def _openvino(file: Path, threads: int) -> Model:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it would report the import
    import openvino

    torch.set_num_threads(1)  # torch only prepares pictures, and its idle threads would spin
    options = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": 1,
        "ENABLE_CPU_PINNING": False,  # or every process would take the same core
        "ENABLE_HYPER_THREADING": True,
    }
    compiled = openvino.Core().compile_model(file, "CPU", options)
    return lambda batch: torch.from_numpy(compiled(batch.numpy())[0])


def _onnxruntime(file: Path, threads: int) -> Model:
    """No peer serves on it. It gives the answers that torchcrate is held to."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session = onnxruntime.InferenceSession(file, disabled_optimizers=["WeightBiasQuantization"])
    return lambda batch: torch.from_numpy(session.run(None, {"input": batch.numpy()})[0])


_LOADERS = {"torchscript": _torchscript, "openvino": _openvino, "onnx": _onnxruntime}


class Classifier:
    def __init__(self, folder: Path, threads: int) -> None:
        info = json.loads((folder / "model.json").read_text())
        recipe = info["recipe"]
        interpolation = transforms.InterpolationMode(recipe["interpolation"])
        self._transform = transforms.Compose(
            [
                transforms.Resize(recipe["resize"][0], interpolation),
                transforms.CenterCrop(recipe["size"]),
                transforms.ToTensor(),
                transforms.Normalize(recipe["mean"], recipe["std"]),
            ]
        )
        self._labels = info["labels"]
        load = _LOADERS[info.get("runtime") or info["format"]]
        self._model = load(folder / info["file"], threads)

    @classmethod
    def from_environment(cls) -> "Classifier":
        return cls(Path(os.environ["PEER_FOLDER"]), int(os.environ["PEER_THREADS"]))

    def prepare(self, picture: bytes) -> torch.Tensor:
        image = Image.open(io.BytesIO(picture))
        tensor: torch.Tensor = self._transform(image if image.mode == "RGB" else image.convert("RGB"))
        return tensor

    def scores(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        with torch.inference_mode():
            return torch.softmax(self._model(torch.stack(list(inputs))), dim=1)

    def predict(self, inputs: Sequence[torch.Tensor]) -> list[dict[str, Any]]:
        best = self.scores(inputs).topk(5)
        return [
            {"predictions": [self._entry(*pair) for pair in zip(indices, scores, strict=True)]}
            for indices, scores in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]

    def _entry(self, index: int, score: float) -> dict[str, Any]:
        return {"index": index, "label": self._labels[index] if self._labels else str(index), "score": score}


if __name__ == "__main__":  # prints every class's score for each picture: what the answers are held to
    folder, *pictures = map(Path, sys.argv[1:])
    classifier = Classifier(folder, threads=1)
    print(json.dumps(classifier.scores([classifier.prepare(p.read_bytes()) for p in pictures]).tolist()))
