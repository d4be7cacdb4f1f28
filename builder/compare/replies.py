"""One folder's answers, as `predict` gives them. Each folder has a worker, for its own hooks and packages."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchcrate.serving import cpus
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.predict.shard import WHOLE
from torchcrate.serving.server.config import Config


@dataclass(frozen=True)
class Reply:
    """For one file. The result travels as JSON, since the caller cannot unpickle a hook's own classes."""

    path: str
    name: dict[str, str] = field(default_factory=dict)  # as in a line of `predict`
    result: str | None = None
    error: str | None = None
    bad_file: bool = False

    @property
    def skipped(self) -> bool:
        return self.result is None and self.error is None


def of_folder(
    folder: ModelFolder, pictures: Path, config: Config, every_class: bool
) -> Iterator[str | Reply]:
    """First the name of the device, once the model has passed its start-up check."""
    config = replace(config, threads=config.threads or max(1, cpus.available() // 2))  # two run at once
    cpus.limit_libraries(config.threads or 1)

    from torchcrate.serving.predict.job import Job
    from torchcrate.serving.tasks.base import Options

    job = Job(folder, [pictures], WHOLE, config)
    model = job.load(config.device or "auto")
    yield model.device_name
    for outcome in job.outcomes(model, Options(top_k=sys.maxsize) if every_class else Options()):
        if outcome.skipped:
            yield Reply(outcome.entry.path)
            continue
        line = job.line(outcome, {})
        name = {key: value for key, value in line.items() if key in ("picture", "picture_base64")}
        if outcome.error:
            yield Reply(outcome.entry.path, name, error=line["error"], bad_file=outcome.bad_file)
        else:
            yield Reply(outcome.entry.path, name, json.dumps(outcome.result))
