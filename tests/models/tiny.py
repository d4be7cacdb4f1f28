"""Models that cost next to nothing, at any size: MODEL=tests/models/tiny.py:classifier."""

import torch
from torch import nn


def _seeded(model, seed):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.5)
    return model.eval()


class Classifier(nn.Module):
    def __init__(self, num_classes=10):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, stride=8, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(8)
        self.fc = nn.Linear(8, num_classes)

    def features(self, x):
        return self.norm(self.conv(x)).relu().mean((2, 3))

    def forward(self, x):
        return self.fc(self.features(x))


class Embedder(Classifier):
    def forward(self, x):
        features = self.features(x)
        return {"embedding": nn.functional.normalize(features), "head": self.fc(features)}


class Segmenter(nn.Module):
    def __init__(self, num_classes=4):
        super().__init__()
        self.conv = nn.Conv2d(3, num_classes, 3, padding=1)

    def forward(self, x):
        return {"out": self.conv(x)}


class Detector(Classifier):
    """Finds three boxes in any picture."""

    def __init__(self):
        super().__init__(num_classes=15)

    def forward(self, x):
        found: list[dict[str, torch.Tensor]] = []
        for row in (self.fc(self.features(x)) / 4).sigmoid().reshape(-1, 3, 5):
            corners = torch.cat([row[:, :2] / 2, 0.5 + row[:, 2:4] / 2], dim=1)
            labels = torch.arange(1, 4, device=x.device)
            found.append(
                {"boxes": corners * min(x.shape[2], x.shape[3]), "labels": labels, "scores": row[:, 4]}
            )
        return found


def classifier(num_classes=10, seed=0):
    return _seeded(Classifier(num_classes), seed)


def embedder(seed=0):
    return _seeded(Embedder(), seed)


def segmenter(num_classes=4, seed=0):
    return _seeded(Segmenter(num_classes), seed)


def detector(seed=0):
    return _seeded(Detector(), seed)
