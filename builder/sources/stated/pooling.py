"""Pooling has no weights, so a checkpoint loads into a model that pools in another way."""

from torch import nn

from torchcrate.builder.errors import InputError
from torchcrate.builder.sources.stated.statements import Stated

ARGUMENTS = ("global_pool", "gp", "pooling", "pool_type", "pool")
_REMEDY = "Use MODEL=timm:NAME, or a factory that pools as training did. MODEL_ARGS can set its pooling."
_LAYERS = {nn.AdaptiveAvgPool2d: "avg", nn.AdaptiveMaxPool2d: "max"}


def stated_pooling(stated: Stated) -> str | None:
    statement = stated.get("pooling", "Set the pooling in MODEL_ARGS.")
    return statement.value if statement else None


def check_pooling(module: nn.Module, stated: Stated) -> None:
    pooling = stated_pooling(stated)
    if pooling and (own := _kinds(module)) and pooling not in own:
        raise InputError(
            f"{stated.facts['pooling'][0].where} says that the model pools with {pooling}, "
            f"and this one pools with {' and '.join(sorted(own))}.",
            _REMEDY,
        )


def _kinds(module: nn.Module) -> set[str]:
    """What timm's layers say of themselves, or else the pooling layers outside the blocks."""
    said = (getattr(part, name, None) for part in module.modules() for name in ("pool_type", "global_pool"))
    if kinds := {
        kind.removeprefix("fast").strip("_") or "avg" for kind in said if kind and isinstance(kind, str)
    }:
        return kinds
    kinds = {
        kind
        for name, part in module.named_modules()
        for layer, kind in _LAYERS.items()
        if isinstance(part, layer) and name.count(".") < 2
    }
    return kinds | {"avgmax", "catavgmax"} if len(kinds) == 2 else kinds
