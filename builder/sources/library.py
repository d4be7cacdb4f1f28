"""The Library protocol: a model's own library, as the judge of torchcrate's answers."""

from typing import Any, Protocol

from PIL import Image

from torchcrate.serving.outputs import Batch, Row
from torchcrate.serving.tasks.base import Answer


class Library(Protocol):
    """Each stage is the library's own code and configuration, never torchcrate's recipe, task or labels."""

    @property
    def name(self) -> str:
        """Such as "timm 1.0.32"."""

    def preprocess(self, picture: Image.Image) -> Batch:
        """The model's input for an upright RGB picture, without the batch dimension."""

    def run(self, inputs: Batch) -> Any:
        """What the library's model returns for one such input."""

    def row(self, outputs: Any) -> Row:
        """Those of `run`'s outputs that the exported model also returns, under its names for them."""

    def postprocess(self, outputs: Any, picture: Image.Image) -> Answer:
        """The library's answer in the task's JSON form: every class, and detections from a score of 0.05."""
