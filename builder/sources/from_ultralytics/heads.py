"""Ends for a YOLO, which return what torchcrate's tasks read, on any device and for any batch size."""

from typing import Any

import torch
from torch import Tensor, nn

from torchcrate.builder import private_api
from torchcrate.serving.tasks.detection_nms import MAX_DETECTIONS

SMALLEST_SCORE = 1e-7


class _Head(nn.Module):
    def __init__(self, head: Any) -> None:
        super().__init__()
        self.head: Any = head
        self.f, self.i = head.f, head.i  # the layers that it reads, and its own place


class Logits(_Head):
    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.head(features)[1]
        return logits


class Boxes(_Head):
    """Ultralytics' own decoding keeps a grid between calls, made for one device and one batch size."""

    centres: Tensor
    strides: Tensor

    def __init__(self, head: Any, size: tuple[int, int]) -> None:
        super().__init__(head)
        self.is_end_to_end = bool(head.end2end)
        places = [
            (x + stride // 2, y + stride // 2, stride)
            for stride in map(int, head.stride)
            for y in range(0, size[0], stride)
            for x in range(0, size[1], stride)
        ]
        # Integers stay exact in any precision.
        grid = torch.tensor(places, dtype=torch.int32)
        self.register_buffer("centres", grid[:, :2].clone(), persistent=False)
        self.register_buffer("strides", grid[:, 2:].clone(), persistent=False)

    def forward(self, features: list[Tensor]) -> dict[str, Tensor]:
        head = self.head
        raw = head.forward_head(features, **(head.one2one if self.is_end_to_end else head.one2many))
        reach = head.dfl(raw["boxes"]).transpose(1, 2).float() * self.strides
        boxes = torch.cat((self.centres - reach[..., :2], self.centres + reach[..., 2:]), dim=2)
        logits = raw["scores"].transpose(1, 2)
        if not self.is_end_to_end:
            return {"boxes": boxes, "class_logits": logits}
        best, at = logits.flatten(1).topk(min(MAX_DETECTIONS, self.centres.shape[0]))
        places = torch.div(at, head.nc, rounding_mode="trunc")
        return {
            "boxes": boxes.gather(1, places[..., None].expand(-1, -1, 4)),
            "labels": at - places * head.nc,
            "scores": 1 / (1 + (-best.float()).exp()),  # ONNX Runtime's sigmoid is coarse near 0
        }


class ExportedCandidates(nn.Module):
    """For a file that returns [batch, centre and size and class scores, places]."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.smallest = model, SMALLEST_SCORE

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        rows = self.model(images).transpose(1, 2).float()
        centres, halves = rows[:, :, :2], rows[:, :, 2:4] / 2
        boxes = torch.cat((centres - halves, centres + halves), dim=2)
        return {"boxes": boxes, "class_logits": rows[:, :, 4:].logit(self.smallest)}


class ExportedDetections(nn.Module):
    """For a file that returns [batch, detections, corners and score and class], filled up with zeros.

    With its NMS inside, it takes `batch_size` pictures and no other number. 0 stands for any.
    """

    def __init__(self, model: nn.Module, batch_size: int) -> None:
        super().__init__()
        self.model, self.batch_size = model, batch_size

    def forward(self, images: Tensor) -> list[dict[str, Tensor]]:
        size = self.batch_size if self.batch_size > 0 else images.shape[0]
        answers: list[dict[str, Tensor]] = []
        for part in images.split(size):
            filled = torch.cat((part, part[:1].expand(size - part.shape[0], -1, -1, -1)))
            for rows in self.model(filled)[: part.shape[0]].float().unbind():
                found = rows[rows[:, 4] > 0]
                answers.append({"boxes": found[:, :4], "labels": found[:, 5].long(), "scores": found[:, 4]})
        return answers


def follow_the_input(traced: torch.jit.ScriptModule) -> None:
    """A trace names the device that it was made on. Each method is made to take its input's instead."""
    for graph in (graph for part in traced.modules() for graph in private_api.method_graphs(part)):
        tensor = next((value for value in graph.inputs() if value.type().kind() == "TensorType"), None)
        for node in graph.findAllNodes("prim::Constant"):
            if tensor is not None and node.output().type().kind() == "DeviceObjType":
                device = graph.create("prim::device", [tensor]).insertBefore(node)
                device.output().setType(node.output().type())
                node.output().replaceAllUsesWith(device.output())
                node.destroy()
