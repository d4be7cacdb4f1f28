"""The rows of zoo.json, from the installed torchvision. Run this file to print them."""

import json

from torchvision import models

TASKS = {"classification": models, "detection": models.detection, "segmentation": models.segmentation}


def _side(name, weights):
    preset = weights.transforms()
    if hasattr(preset, "resize_size"):
        return getattr(preset, "crop_size", preset.resize_size)[0]
    return next((side for side in (300, 320) if str(side) in name), 800)


def rows():
    for task, package in TASKS.items():
        for name in models.list_models(package):
            weights = models.get_model_weights(name)
            # Transformers give their training size here, which is no lower limit.
            smallest = 1 if "vit" in name or "swin" in name else weights.DEFAULT.meta["min_size"][0]
            files = {each.name: [each.url.rpartition("/")[2], _side(name, each)] for each in weights}
            yield name, [task, smallest, weights.DEFAULT.name, files]


if __name__ == "__main__":
    print("{\n" + ",\n".join(f' "{name}": {json.dumps(row)}' for name, row in rows()) + "\n}")
