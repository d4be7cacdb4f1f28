"""The model as every peer runs it: torchcrate's TorchScript file, behind torchvision's transforms."""

import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torchvision import transforms


class Classifier:
    def __init__(self, folder: Path, optimised: bool = False) -> None:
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
        self._layout = torch.channels_last if optimised else torch.contiguous_format
        self._model = torch.jit.load(folder / info["file"]).eval()
        if optimised:
            self._model = torch.jit.freeze(self._model.to(memory_format=self._layout))

    @classmethod
    def from_environment(cls) -> "Classifier":
        torch.set_num_threads(int(os.environ["PEER_THREADS"]))
        return cls(Path(os.environ["PEER_FOLDER"]), os.environ["PEER_OPTIMISED"] == "1")

    def prepare(self, picture: bytes) -> torch.Tensor:
        image = Image.open(io.BytesIO(picture))
        tensor: torch.Tensor = self._transform(image if image.mode == "RGB" else image.convert("RGB"))
        return tensor

    def scores(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        with torch.inference_mode():
            batch = torch.stack(list(inputs)).contiguous(memory_format=self._layout)
            return torch.softmax(self._model(batch), dim=1)

    def predict(self, inputs: Sequence[torch.Tensor]) -> list[dict[str, Any]]:
        best = self.scores(inputs).topk(5)
        return [
            {"predictions": [self._entry(*pair) for pair in zip(indices, scores, strict=True)]}
            for indices, scores in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]

    def _entry(self, index: int, score: float) -> dict[str, Any]:
        return {"index": index, "label": self._labels[index] if self._labels else str(index), "score": score}


if __name__ == "__main__":  # prints every class's score for each picture: what the answers are held to
    import sys

    folder, *pictures = map(Path, sys.argv[1:])
    classifier = Classifier(folder)
    print(json.dumps(classifier.scores([classifier.prepare(p.read_bytes()) for p in pictures]).tolist()))
