"""Seeded YOLOs that find something, and Ultralytics' own answers for them."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

_SETTINGS = tempfile.TemporaryDirectory()
os.environ.update(
    YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=_SETTINGS.name
)
# Importing it changes the environment and two functions, which other tests use.
with (
    mock.patch.dict(os.environ),
    mock.patch.object(Image, "open", Image.open),
    mock.patch.object(torch, "save", torch.save),
):
    from ultralytics import ASSETS, YOLO
    from ultralytics.data import augment
    from ultralytics.nn import tasks

NAMES = {0: "zebra", 1: "apple", 2: "traffic light", 3: "moth"}
PHOTOGRAPHS = [ASSETS / "bus.jpg", ASSETS / "zidane.jpg"]  # upright and wide


def tiny(head, *, end2end=False):
    """Two scales of plain convolutions under one of Ultralytics' heads."""
    backbone = [[-1, 1, "Conv", [width, 3, 2]] for width in (8, 16, 16, 32, 32)]
    ends = {
        "Classify": [-1, 1, "Classify", ["nc"]],
        "Segment": [[3, 4], 1, "Segment", ["nc", 8, 16]],
        "Pose": [[3, 4], 1, "Pose", ["nc", [2, 2]]],
        "OBB": [[3, 4], 1, "OBB", ["nc", 1]],
    }
    layers = {"backbone": backbone, "head": [ends.get(head, [[3, 4], 1, head, ["nc"]])]}
    return {"nc": len(NAMES), "kpt_shape": [2, 2], "end2end": end2end, **layers}


def seeded(architecture, size, kind="DetectionModel"):
    """Its batch norms have seen the photographs, and a few places in them score above a half."""
    torch.manual_seed(0)
    model = getattr(tasks, kind)(architecture, nc=len(NAMES), verbose=False)
    model.names = NAMES
    boxed = [augment.LetterBox((size, size))(image=np.asarray(Image.open(path))) for path in PHOTOGRAPHS]
    batch = torch.from_numpy(np.stack(boxed)).permute(0, 3, 1, 2) / 255
    for part in model.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.momentum = 1.0
    head = model.model[-1]
    with torch.no_grad():
        if kind == "ClassificationModel":
            head.linear.weight *= 30
        for name in ("cv3", "one2one_cv3"):
            for branch in getattr(head, name, ()):
                branch[-1].weight *= 4
                branch[-1].bias[:] = -4
        # Untrained boxes are larger than the picture, and would all be cut to it.
        for name in ("cv2", "one2one_cv2"):
            for branch in getattr(head, name, ()):
                branch[-1].bias[:] = 1 - torch.arange(head.reg_max).repeat(4)
        model.train()(batch)
    return model.eval()


def saved(model, path, size):
    """As training leaves its best.pt."""
    arguments = {"imgsz": size, "task": tasks.guess_model_task(model)}
    torch.save({"model": model.half(), "ema": None, "train_args": arguments}, path)
    return path


def exported(checkpoint, **options):
    return Path(YOLO(checkpoint).export(format="torchscript", device="cpu", **options))


def predicted(path, photograph, **options):
    return YOLO(path).predict(photograph, rect=False, device="cpu", **options)[0]


def assert_same_answer(answer, result):
    """Within 0.01 and 2 pixels. `result` has the default threshold, 0.25."""
    if result.probs is not None:
        scores = {item["label"]: item["score"] for item in answer["predictions"]}
        assert scores.keys() == set(NAMES.values())
        np.testing.assert_allclose([scores[name] for name in NAMES.values()], result.probs.data, atol=0.01)
        return
    rows = result.boxes.data.tolist()
    theirs = [
        (result.names[int(row[5])], row[4], row[:4]) for row in rows if row[2] > row[0] and row[3] > row[1]
    ]
    ours = [
        (item["label"], item["score"], item["box"]) for item in answer["detections"] if item["score"] > 0.25
    ]
    assert len(ours) == len(theirs) > 0
    assert any(box[0] > 0 or box[1] > 0 for _, _, box in theirs)
    for label, score, box in theirs:
        assert any(
            label == other[0]
            and abs(score - other[1]) <= 0.01
            and np.abs(np.subtract(box, other[2])).max() <= 2
            for other in ours
        ), (label, score, box)
