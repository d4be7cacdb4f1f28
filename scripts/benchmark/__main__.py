"""`make benchmark`: tables on stdout, progress on stderr, and both JSON and Markdown in --out."""

import argparse
import json
import os
import shlex
import signal
import sys
from pathlib import Path

from torchcrate.builder.cli import console
from torchcrate.builder.errors import InputError

from . import building, gpu, scaling, serving
from .contestants import PEERS
from .processes import compile_libraries, forget_settings
from .results import Results, machine

PARTS = {"building": building, "serving": serving, "scaling": scaling, "gpu": gpu}
_GROUPS = ["model", "overhead", "process", "start"]


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 up")
    return int(text)


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text).absolute()


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "make benchmark ARGS=", description="docs/performance.md has the method."
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all but gpu")
    add("--gpu", action="store_true", help="the same as the part gpu")
    add("--repeats", type=_count, default=3, help="default: 3")
    add("--baseline-repeats", type=int, default=1, help="building: of the hand-written pipeline; default: 1")
    add("--seconds", type=_count, default=3, help="of the longest load on a server; default: 3")
    add("--out", type=Path, default=Path("out/benchmark"), help="default: out/benchmark")
    add("--show", action="store_true", help="measure nothing, and print the results that --out holds")
    add("--model", default="resnet50", help="serving, scaling, gpu: a classifier; default: resnet50")
    add("--peers", nargs="*", choices=list(PEERS), default=list(PEERS), help="serving")
    add("--only", nargs="+", choices=_GROUPS, default=_GROUPS, help="serving: these groups of measures")
    add("--batch", type=_count, default=1, help="serving: also try the model at this batch size")
    add("--calibrate", type=_folder, metavar="DIR", help="serving: pictures for int8; default: Tux Paint's")
    add("--batch-sizes", nargs="+", type=_count, default=[1, 8, 64], help="gpu; default: 1 8 64")
    add("--precisions", nargs="+", choices=["fp32", "fp16", "bf16"], default=["fp32", "fp16"], help="gpu")
    add("--on-cpu", action="store_true", help="gpu: run the same code without a GPU")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(PARTS)}")
    chosen = [*options.parts, *["gpu"] * options.gpu]
    options.parts = list(dict.fromkeys(chosen)) or [part for part in PARTS if part != "gpu"]
    return options


def _part(name: str, options: argparse.Namespace) -> None:
    path = options.out / f"{name}.json"
    if options.show:
        if not path.is_file():
            raise InputError(f"There is no {path}.", f"Run `make benchmark ARGS={name}` first.")
        _show(name, Results(path, json.loads(path.read_text())))
        return
    command = f"`make benchmark ARGS={shlex.quote(shlex.join(sys.argv[1:]))}`".replace(" ARGS=''", "")
    notes = {"Command": command, "Machine": machine(), "Repeats": str(options.repeats)}
    results = Results(path, {"notes": notes})
    compile_libraries()
    try:
        PARTS[name].run(options, results)
    except BaseException:
        results.notes["Incomplete"] = "the run failed or was interrupted"
        raise
    finally:
        if results.samples:
            results.save()
            _show(name, results)


def _show(name: str, results: Results) -> None:
    text = "\n\n".join(PARTS[name].markdown(results))
    results.path.with_suffix(".md").write_text(f"{text}\n", encoding="utf-8")
    print(f"## {name.capitalize()}\n\n{text}\n", flush=True)


def main() -> int:
    options = _options()
    forget_settings()
    if options.on_cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    status = 0
    with console.showing_progress(verbose=False):
        for name in options.parts:
            try:
                _part(name, options)
            except KeyboardInterrupt:
                console.say("Interrupted.")
                return 130
            except Exception as error:
                if (failure := console.expected(error)) is None:
                    raise
                console.error(failure)
                status = failure.exit_status
    return status


if __name__ == "__main__":
    sys.exit(main())
