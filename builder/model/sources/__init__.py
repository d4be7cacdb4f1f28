"""Where a model comes from. `identify` imports no torch; `load.load` builds the model in a worker."""

from torchcrate.builder.model.sources.identity import identify

__all__ = ["identify"]
