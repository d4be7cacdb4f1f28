"""Export and verify torchvision's models with seeded random weights, and print the table of docs/zoo.md.

    python scripts/zoo.py [MODEL...] [--results FILE] [--native] [--set precision=bf16]

Results are appended to a file as they come, so a run that was stopped goes on where it was.
"""

import argparse
import gc
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from torchcrate.builder.errors import TorchcrateError
from torchcrate.builder.export import cached
from torchcrate.builder.export.types import Sample
from torchcrate.builder.settings.fields import size_text
from torchcrate.builder.settings.model import ModelSettings
from torchcrate.builder.sources.from_torchvision import zoo
from torchcrate.serving import runtimes
from torchcrate.serving.checks import startup
from torchcrate.serving.folder import ModelFolder
from torchcrate.serving.server.batcher import batch_sizes

SMALL = {"classification": 64, "segmentation": 96, "detection": 160}
FEW_BOXES = {"rpn_post_nms_top_n_test": 50, "box_detections_per_img": 10}


def small(name: str) -> dict[str, Any]:
    """Settings that make a model cheap to run, with all its layers."""
    facts = zoo.MODELS[name]
    if zoo.size_argument(name) or name.startswith("ssd"):
        return {}  # it takes only its own size
    size = {"image_size": max(SMALL[facts.task], facts.min_size)}
    return {**size, "model_args": FEW_BOXES} if "rcnn" in name else size


def try_model(settings: ModelSettings, name: str) -> dict[str, Any]:
    """The export's own verification, then the start-up that an image would run."""
    from torchcrate.builder.export import convert

    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / name
        try:
            report = convert.from_settings(settings, {}, name, Sample(cached.check(settings), ".png"), path)
        except TorchcrateError as error:
            return {"failure": error.problem}
        gc.collect()
        folder = ModelFolder.open(path)
        try:
            model = runtimes.load(folder, "auto")
            proven = startup.prove(model, folder, batch_sizes(folder.info.batch_size))
        except startup.SelfCheckError as error:
            return {"failure": error.verdict.reason}
        offered = {speed_up.name for speed_up in model.speed_ups() if speed_up.default}
    return {
        "size": size_text(folder.info.recipe.size),
        "method": folder.info.method,
        "tensors": report["tensors"],
        "error": max(report["error"], proven.verdict.error or 0),
        "speed_ups_dropped": sorted(offered - set(proven.speed_ups)),
        "portable": report["portable"],
        "failure": None,
    }


def table(results: list[dict[str, Any]]) -> str:
    lines = ["| Model | Task | Size | Method | Tensors | Largest error | Result |", "|---" * 7 + "|"]
    for result in results:
        error = f"{result['error']:.0e}" if result.get("error") else result.get("error", "")
        failure = " ".join((result["failure"] or "").replace("|", "/").split())
        cells = [f"`{result['model']}`", zoo.MODELS[result["model"]].task]
        cells += [result.get(key, "") for key in ("size", "method", "tensors")]
        cells += [str(0 if error == 0 else error), failure or "verified"]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="by default all of them")
    parser.add_argument("--results", type=Path, default=Path("out/zoo.jsonl"))
    parser.add_argument("--native", action="store_true", help="each model's own size, not a small one")
    parser.add_argument("--set", action="append", default=[], metavar="SETTING=VALUE")
    options = parser.parse_args()
    if unknown := set(options.models) - set(zoo.MODELS):
        parser.error(f"torchvision has no {', '.join(sorted(unknown))}")
    chosen = {key.lower(): value for key, _, value in (pair.partition("=") for pair in options.set)}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    earlier = [json.loads(line) for line in options.results.read_text().splitlines()]

    gc.set_threshold(200_000)  # as the export's worker does
    results = []
    for name in options.models or zoo.MODELS:
        given = {"model": name, "weights": "none", **({} if options.native else small(name)), **chosen}
        result = next((done for done in earlier if done["settings"] == given and not done["failure"]), None)
        if result is None:
            result = {
                "model": name,
                "settings": given,
                **try_model(ModelSettings.model_validate(given), name),
            }
            with options.results.open("a") as file:
                print(json.dumps(result), file=file)
            print(f"{name}: {result['failure'] or 'verified'}", file=sys.stderr)
        results.append(result)
    print(table(results))
    return any(result["failure"] for result in results)


if __name__ == "__main__":
    sys.exit(main())
