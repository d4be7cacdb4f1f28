"""transformers' models as modules that take one batch, and return what a task reads."""

from typing import Any

import torch
from torch import Tensor, nn


class OneOutput(nn.Module):
    def __init__(self, model: Any, name: str) -> None:
        super().__init__()
        self.model, self.name = model, name

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return {self.name: self.model(pixel_values=images, return_dict=True)[self.name]}


class Embedding(nn.Module):
    """Of a model with a text side, only the picture side is kept."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = getattr(model, "vision_model", model)
        self.projection = getattr(model, "visual_projection", nn.Identity())

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        pooled = self.model(pixel_values=images, return_dict=True).pooler_output
        return {"embedding": self.projection(pooled.flatten(1))}


class Detections(nn.Module):
    """Every query's box in the input's pixels, with a class and a score."""

    def __init__(self, model: Any, by_sigmoid: bool, most: int | None) -> None:
        """Under a sigmoid, the best `most` pairs of query and class are kept, or one for each query."""
        super().__init__()
        self.model, self.by_sigmoid, self.most = model, by_sigmoid, most

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        outputs = self.model(pixel_values=images, return_dict=True)
        return self.decoded(outputs, images.shape[2], images.shape[3])

    def decoded(self, outputs: Any, height: Tensor | int, width: Tensor | int) -> dict[str, Tensor]:
        logits, boxes = outputs.logits.float(), outputs.pred_boxes.float()
        if self.by_sigmoid:
            _, queries, classes = logits.shape
            scores, pairs = logits.sigmoid().flatten(1).topk(min(self.most or queries, queries * classes))
            labels, boxes = pairs % classes, boxes.gather(1, (pairs // classes)[..., None].expand(-1, -1, 4))
        else:
            scores, labels = logits.softmax(-1)[..., :-1].max(-1)
        x, y, across, down = boxes.unbind(-1)
        corners = (
            (x - across / 2) * width,
            (y - down / 2) * height,
            (x + across / 2) * width,
            (y + down / 2) * height,
        )
        return {"boxes": torch.stack(corners, -1), "labels": labels, "scores": scores}
