"""A transformers model that the user's own code made or wrapped, and so came without its image processor."""

import sys
from pathlib import Path
from typing import Any

from torchcrate.builder.sources.draft import Draft
from torchcrate.builder.sources.from_transformers.architectures import known_task

_MULTI_LABEL = "multi_label_classification"


def advise(draft: Draft) -> None:
    """Adds notes, and takes the task that the model's own config states."""
    if draft.library or (model := _outermost(draft)) is None:
        return
    name, origin = type(model).__name__, str(model.config.name_or_path)
    note = (
        f"This model holds transformers' {name}, and its image processor was not read. The answers differ "
        "from transformers' unless the recipe is that processor's, and nothing here compares them."
    )
    if known_task(name, None):
        # The user's code or CHECKPOINT may have changed the weights that came from `origin`.
        note += " To have both done, save the model and its processor with save_pretrained, and give that"
        note += " folder as MODEL."
        if origin and draft.statements is None:
            note += f" If it is unchanged, use MODEL={'' if Path(origin).is_dir() else 'hf:'}{origin}."
    draft.notes.append(note)
    if getattr(model.config, "problem_type", None) == _MULTI_LABEL:
        if model is draft.module:
            draft.stated["task"] = "multilabel"
        else:
            draft.notes.append(f"Its config says {_MULTI_LABEL}. For its scores, set TASK=multilabel.")


def _outermost(draft: Draft) -> Any:
    library = sys.modules.get("transformers.modeling_utils")
    parts = draft.module.modules() if library else ()
    return next((part for part in parts if library and isinstance(part, library.PreTrainedModel)), None)
