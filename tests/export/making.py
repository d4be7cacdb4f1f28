"""Model folders made in this process, from a module in memory."""

import json
import subprocess
import sys
from pathlib import Path

import torch

from tests.support import CAT
from torchcrate.builder.export import convert, formats
from torchcrate.builder.export.types import Export, Sample
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources.loaded import Loaded
from torchcrate.preprocessing.recipe import Recipe
from torchcrate.serving import runtimes
from torchcrate.serving.checks import selfcheck, startup
from torchcrate.serving.folder import ModelFolder, Weights
from torchcrate.serving.server.batcher import batch_sizes

RECIPE = Recipe((32, 48), (36, 54), "bilinear", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def make(path, module, task="classification", *, forward_args=None, class_names=None, **values):
    settings = ModelSettings(**values)
    formats.check(settings)
    module = module.eval()
    for parameter in module.parameters():
        parameter.requires_grad_(False)
    loaded = Loaded(module, task, RECIPE, class_names, Weights("test", "0" * 64), forward_args or {})
    report = convert.write_folder(loaded, settings, "tiny", Sample(CAT.read_bytes(), ".png"), path / "model")
    return Export(ModelFolder.open(path / "model"), report)


def verdict_of(folder, device="cpu", **options):
    return selfcheck.check(runtimes.load(folder, device), folder, **options)


def started(folder, device="cpu", speed_ups=("default",)):
    """As the server starts a model. Raises if its self-check fails."""
    return startup.prove(
        runtimes.load(folder, device), folder, batch_sizes(folder.info.batch_size), speed_ups
    )


def pictures(count):
    return torch.randn(count, 3, *RECIPE.size, generator=torch.Generator().manual_seed(1))


def line_of(marker, file):
    """`file:line` of the line that ends in the comment `marker`."""
    with open(file) as source:  # noqa: PTH123
        number = next(n for n, line in enumerate(source, 1) if line.rstrip().endswith(f"# {marker}"))
    return f"{file}:{number}\n"


def run_with_only_required_packages(folder):
    script = Path(__file__).with_name("bare_runtime.py")
    result = subprocess.run([sys.executable, "-P", script, folder.path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["passed"]
