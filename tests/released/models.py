"""Seeded models, one of each task, that cost next to nothing."""

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, stride=4, padding=1)
        self.fc = nn.Linear(4, num_classes)

    def features(self, x):
        return self.conv(x).relu().mean((2, 3))

    def forward(self, x):
        return self.fc(self.features(x))


class TwoHeads(Classifier):
    def forward(self, x):
        features = self.features(x)
        return {"features": features, "head": self.fc(features)}


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x):
        return {"out": self.conv(x)}


class BatchedDetector(Classifier):
    """Finds two objects in any picture, each with a mask and two keypoints."""

    def find(self, x):
        rows = (self.fc(self.features(x)) / 2).sigmoid().reshape(-1, 2, 5)
        corners = torch.cat([rows[:, :, :2] / 2, 0.5 + rows[:, :, 2:4] / 2], dim=2)
        boxes = corners * min(x.shape[2], x.shape[3])
        points = boxes.reshape(-1, 2, 2, 2)
        return {
            "boxes": boxes,
            "labels": torch.ones_like(rows[:, :, 0], dtype=torch.int64).cumsum(1),
            "scores": rows[:, :, 4],
            "masks": x[:, :2].unsqueeze(2).sigmoid(),
            "keypoints": torch.cat([points, torch.ones_like(points[:, :, :, :1])], dim=3),
            "keypoints_scores": rows[:, :, :2],
        }

    def forward(self, x):
        return self.find(x)


class Detector(BatchedDetector):
    """The same in torchvision's form, one dict a picture, which only TorchScript can hold."""

    def forward(self, x):
        found = self.find(x)
        return [{name: values[at] for name, values in found.items()} for at in range(x.shape[0])]


def _seeded(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.5)
    return model.eval()


def classification(num_classes=3, seed=0):
    return _seeded(Classifier(num_classes), seed)


def detection():
    return _seeded(Detector(10))


def batched_detection():
    return _seeded(BatchedDetector(10))


def segmentation():
    return _seeded(Segmenter())


def raw():
    return _seeded(TwoHeads(3))
