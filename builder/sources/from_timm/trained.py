"""What timm's training script, or the config.json that timm saves, says of a model."""

from collections.abc import Mapping
from typing import Any

import timm
from timm.data import resolve_data_config

from torchcrate.builder.errors import InputError
from torchcrate.builder.sources.stated.pooling import stated_pooling
from torchcrate.builder.sources.stated.statements import Stated

# They act on loading or training only.
_NOT_ARCHITECTURE = ("pretrained", "checkpoint", "cache_dir", "device", "dtype", "num_classes")


def check_architecture(name: str, stated: Stated) -> None:
    """Some have the same weights' names and shapes, and differ in padding or activation."""
    said = _script_arguments(stated).get("model") or stated.section("").get("architecture")
    if isinstance(said, str) and timm.is_model(said) and said.partition(".")[0] != name.partition(".")[0]:
        raise InputError(
            f"These weights were saved from timm's {said}, not {name}.", f"Use MODEL=timm:{said}."
        )


def arguments(stated: Stated, config: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `create_model` that the user did not give. `config` is the architecture's."""
    script = _script_arguments(stated)
    found = {"bn_eps": script.get("bn_eps")}
    if "global_pool" not in given:
        found["global_pool"] = stated_pooling(stated)
    if (count := stated.facts.get("in_chans")) and count[0].value != 3:
        found["in_chans"] = count[0].value
    size = stated.facts.get("image_size")
    if size and config.get("fixed_input_size") and size[0].value != tuple(config["input_size"][1:]):
        found["img_size"] = size[0].value
    for more in (script.get("model_kwargs"), stated.section("").get("model_args")):
        found |= more if isinstance(more, dict) else {}
    return {
        key: value
        for key, value in found.items()
        if value is not None and key not in given and not str(key).startswith(_NOT_ARCHITECTURE)
    }


def data_config(stated: Stated, name: str) -> dict[str, Any]:
    """The preprocessing that the training script validated with; empty for another trainer's checkpoint."""
    if not (script := _script_arguments(stated)):
        return {}
    try:
        # The script fills in from the weights that it started from, which its name for the model tells.
        usual = timm.get_pretrained_cfg(script["model"] if timm.is_model(script["model"]) else name)
        resolved: dict[str, Any] = resolve_data_config(dict(script), usual.to_dict() if usual else {})
    except (AssertionError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"timm cannot read the training arguments in the checkpoint: {error!r}.",
            "Save only its state_dict, and set the recipe yourself.",
        ) from error
    return resolved


def _script_arguments(stated: Stated) -> Mapping[str, Any]:
    script = stated.section("args")
    return script if "gp" in script and isinstance(script.get("model"), str) else {}
