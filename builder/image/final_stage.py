"""The final stage without a builder: add the layers and configuration to the base, and load the result."""

import json
from collections.abc import Sequence

from torchcrate.builder import progress
from torchcrate.builder.errors import StepError
from torchcrate.builder.image import tar
from torchcrate.builder.image.dockerfile import instructions, quote
from torchcrate.builder.image.engine.archive import docker_archive
from torchcrate.builder.image.engine.docker_api import Engine, EngineUnreachable, asking
from torchcrate.builder.image.layers import counted
from torchcrate.builder.image.metadata import MODEL_LABEL
from torchcrate.builder.image.plan import Plan
from torchcrate.builder.image.types import Content, Layer

_INHERITED = ("WorkingDir", "Volumes", "StopSignal", "Healthcheck", "Shell")


def applies(plan: Plan, final_stage: str) -> bool:
    """Whether the stage says exactly what `assemble` does."""
    return instructions(final_stage) == [
        "FROM base",
        *(f"COPY layers/{name}/ /" for name in plan.layers),
        *(f"ENV {name}={quote(value)}" for name, value in plan.environment.items()),
        *(f"LABEL {name}={quote(value)}" for name, value in plan.labels.items()),
        f"USER {plan.user}",
        f"EXPOSE {plan.port}",
        "ENTRYPOINT []",
        'CMD ["serve"]',
    ]


def assemble(plan: Plan, base: Content, layers: Sequence[Layer]) -> Content:
    """Only what affects a container is taken from the base, since engines add differing fields."""
    below = json.loads(base.config)
    inherited = below.get("config") or {}
    environment = dict(item.partition("=")[::2] for item in inherited.get("Env") or []) | plan.environment
    everything = (*base.layers, *layers)
    history = below.get("history") or [{} for _ in base.layers]
    config = {
        **{key: below[key] for key in ("architecture", "os", "variant") if key in below},
        "created": tar.EPOCH_TEXT,
        "config": {
            **{key: inherited[key] for key in _INHERITED if inherited.get(key)},
            "Env": [f"{name}={value}" for name, value in environment.items()],
            "Labels": (inherited.get("Labels") or {}) | plan.labels,
            "User": plan.user,
            "ExposedPorts": (inherited.get("ExposedPorts") or {}) | {f"{plan.port}/tcp": {}},
            "Cmd": ["serve"],
        },
        "history": [
            {**entry, "created": tar.EPOCH_TEXT}
            for entry in [*history, *({"created_by": f"COPY layers/{layer.name}/ /"} for layer in layers)]
        ],
        "rootfs": {"type": "layers", "diff_ids": [layer.diff_id for layer in everything]},
    }
    return Content(json.dumps(config, sort_keys=True, separators=(",", ":")).encode(), everything)


def load(engine: Engine, content: Content, base_id: str) -> str:
    """Load the image untagged, and give its ID."""
    if engine.has_containerd_store:
        # It must be sent every layer. It keeps a new one as a tar and unpacked, and drops each of the
        # others once it has read it. A pulled base's layers are new to it: it holds them compressed.
        known = _known_layers(engine, content)
        sizes = [layer.size for layer in content.layers]
        return _send(engine, content, 0, 2 * sum(sizes[known:]) + max(sizes[:known], default=0))
    if engine.has_classic_store and (known := _known_layers(engine, content, base_id)):
        try:
            return _send(engine, content, known)
        except EngineUnreachable:
            raise
        except StepError as error:
            if error.remedy:
                raise
            progress.note("The engine refused a partial archive, so all layers are sent. %s", error.problem)
    return _send(engine, content, 0)


def _send(engine: Engine, content: Content, skip: int, space: int | None = None) -> str:
    size = sum(layer.size for layer in content.layers[skip:])
    # The engine holds the archive and the unpacked layers at once.
    engine.require_space(space or 2 * size)
    title = f"Loading {len(content.layers) - skip} of {len(content.layers)} layers into the engine"
    with progress.step(title, size) as step:
        return engine.load(counted(docker_archive(content, skip=skip), step))


def _known_layers(engine: Engine, content: Content, *others: str) -> int:
    """How many of the lowest layers the engine has, in this order, in a model's image or in `others`."""
    with asking("list its images"):
        siblings = engine.client.api.images(quiet=True, filters={"label": MODEL_LABEL})
    wanted = [layer.diff_id for layer in content.layers]
    best = 0
    for image in filter(None, map(engine.find, [*others, *siblings])):
        held = image["RootFS"]["Layers"]
        while best < len(wanted) and held[: best + 1] == wanted[: best + 1]:
            best += 1
    return best
