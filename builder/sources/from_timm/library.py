"""timm's own transforms, model and class names."""

from collections.abc import Mapping, Sequence
from typing import Any

import timm
from PIL import Image
from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset, resolve_data_config
from torch import Tensor, nn

from torchcrate.builder.sources.from_torchvision.build import imagenet_labels
from torchcrate.builder.sources.from_torchvision.library import Classifier
from torchcrate.serving.tasks.base import Answer


class Features(Classifier):
    def postprocess(self, outputs: Any, picture: Image.Image) -> Answer:
        return {"outputs": {name: values.tolist() for name, values in self.row(outputs).items()}}


def of(
    module: nn.Module,
    config: Mapping[str, Any],
    size: tuple[int, int] | None,
    names: Sequence[str],
    is_classifier: bool,
) -> Classifier:
    """`config` is a `pretrained_cfg`, and `size` replaces the one in it."""
    data = resolve_data_config(pretrained_cfg=dict(config), model=module)
    if size:
        data["input_size"] = (data["input_size"][0], *size)

    def transform(picture: Image.Image) -> Tensor:
        tensor: Tensor = create_transform(**data)(picture.convert("L" if len(data["mean"]) == 1 else "RGB"))
        return tensor

    return (Classifier if is_classifier else Features)(module, transform, names, f"timm {timm.__version__}")


def names_in(config: Mapping[str, Any]) -> Sequence[str]:
    """timm gives an ImageNet class several names. torchvision's stands for them if it holds one of them."""
    if names := config.get("label_names"):
        return list(names)
    if (subset := infer_imagenet_subset(dict(config))) is None:
        return ()
    info = ImageNetInfo(subset)
    lemmas = [info.index_to_description(index).split(", ") for index in range(info.num_classes())]
    if subset != "imagenet-1k":
        return [each[0].partition(",")[0] for each in lemmas]
    pairs = zip(imagenet_labels(), lemmas, strict=True)
    return [short if any(name in short for name in each) else each[0] for short, each in pairs]
