"""Which of transformers' architectures are served, and as which task."""

from collections.abc import Mapping
from typing import Any

from torchcrate.builder.errors import InputError

# How each detector's processor reads the logits: a softmax whose last class is "no object", or the best
# pairs of query and class under a sigmoid.
SOFTMAX_DETECTORS = ("DetrForObjectDetection", "TableTransformerForObjectDetection")
SIGMOID_DETECTORS = (
    "ConditionalDetrForObjectDetection",
    "RTDetrForObjectDetection",
    "RTDetrV2ForObjectDetection",
)
# These read a pixel mask, which tells the picture from its padding.
MASKED_DETECTORS = (*SOFTMAX_DETECTORS, "ConditionalDetrForObjectDetection")
_TASKS = {
    "detection": (*SOFTMAX_DETECTORS, *SIGMOID_DETECTORS),
    "embedding": (
        "BeitModel",
        "BitModel",
        "CLIPModel",
        "CLIPVisionModel",
        "CLIPVisionModelWithProjection",
        "ConvNextModel",
        "ConvNextV2Model",
        "DINOv3ConvNextModel",
        "DINOv3ViTModel",
        "DeiTModel",
        "Dinov2Model",
        "Dinov2WithRegistersModel",
        "MobileNetV2Model",
        "RegNetModel",
        "ResNetModel",
        "SiglipModel",
        "SiglipVisionModel",
        "SwinModel",
        "Swinv2Model",
        "ViTModel",
    ),
    "segmentation": ("SegformerForSemanticSegmentation",),
    "image": ("DepthAnythingForDepthEstimation", "DPTForDepthEstimation"),
}
_CLASSIFIERS = ("ForImageClassification", "ForImageClassificationWithTeacher")
_PROBLEMS = {"multi_label_classification": "multilabel", "regression": "raw"}


def architecture_of(config: Mapping[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def known_task(architecture: str, problem_type: object) -> str | None:
    if architecture.endswith(_CLASSIFIERS):
        return _PROBLEMS.get(str(problem_type), "classification")
    return next((task for task, names in _TASKS.items() if architecture in names), None)


def task_of(config: Mapping[str, Any], title: str) -> str:
    if not (architecture := architecture_of(config)):
        raise InputError(
            f"config.json of {title} names no architecture, so its task is unknown.",
            "Load it with the class that it was trained with, and save it again with save_pretrained.",
        )
    if task := known_task(architecture, config.get("problem_type")):
        return task
    raise InputError(
        f"{title} is a {architecture}, which torchcrate cannot serve with transformers' own answers.",
        "docs/transformers.md lists the architectures that it can. For another, write a function that "
        "returns the model, use MODEL=file.py:factory, and set the recipe and TASK.",
    )
