"""Every setting, in groups. `resolve` reads them from flags, the environment and the file."""

from dataclasses import dataclass, field
from pathlib import Path

from torchcrate.builder.settings.check import CheckSettings
from torchcrate.builder.settings.deploy import DeploySettings
from torchcrate.builder.settings.gate import GateSettings
from torchcrate.builder.settings.image import ImageSettings, OutputSettings
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.settings.push import PushSettings


@dataclass(frozen=True)
class Settings:
    """One variant's settings; a matrix resolves to several."""

    model: ModelSettings = field(default_factory=ModelSettings)
    gate: GateSettings = field(default_factory=GateSettings)
    output: OutputSettings = field(default_factory=OutputSettings)
    image: ImageSettings = field(default_factory=ImageSettings)
    push: PushSettings = field(default_factory=PushSettings)
    deploy: DeploySettings = field(default_factory=DeploySettings)
    check: CheckSettings = field(default_factory=CheckSettings)
    # `NAME=value` for each setting that was not read from the file: what a next command must repeat.
    typed: tuple[str, ...] = ()
    # The settings file, if one was read.
    config: Path | None = None
