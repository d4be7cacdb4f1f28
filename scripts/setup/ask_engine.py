"""For engine.sh: exits 0 if an engine `answers`, or if it has or can pull the default `base`."""

import sys

from torchcrate.builder.errors import TorchcrateError
from torchcrate.builder.image.base import selection
from torchcrate.builder.image.engine.docker_api import connect
from torchcrate.builder.settings.image import ImageSettings

try:
    engine, settings = connect(), ImageSettings()
    if sys.argv[1] == "base" and selection.present(engine, settings.base).origin == "unresolved":
        selection.pull(engine, settings.base, settings.base.name)
except TorchcrateError as error:
    sys.exit(str(error))
