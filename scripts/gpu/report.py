"""Run the GPU checks that need no engine, and the GPU benchmark, into one report. See docs/gpu.md."""

# Only the standard library is imported here, since the rest may still be in --wheels.
import argparse
import os
import re
import shlex
import signal
import sys
import tempfile
import time
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from .steps import Outcome, Step, together

REPOSITORY = Path(__file__).resolve().parents[2]
TARGET_FILE = "python.txt"  # beside the wheels: the Python that they are for
_REHEARSAL = "**This was a rehearsal on the CPU. No GPU was used, and it says nothing about one.**"
_CHECKS = ("export", "portability", "speed_ups", "server", "commands", "onnx")
_PRECISIONS = ("fp16", "fp32")
_LONGEST_OUTPUT = 60_000


def stages(work: Path, rehearse: bool) -> list[list[Step]]:
    """A stage's steps run together. With their grace, the stages take 525 seconds at most."""
    python = (sys.executable, "-m")
    model, sizes = ("squeezenet1_1", ["2"]) if rehearse else ("resnet50", ["1", "8", "64"])
    pytest = [*python, "pytest", "-m", "gpu", "-v", "-rs", "--tb=short", "-p", "no:cacheprovider"]
    # Without the rest of the suite's set-up, whose packages would have to travel too.
    pytest += ["--confcutdir=tests/gpu", "-o", "addopts=--import-mode=importlib", "-p", "timeout"]
    pytest += ["-p", "no:logging"]  # it would fill the report with torch's debug records
    # A process each, since one CUDA error spoils every later call of its process.
    checks = [
        Step(name, [*pytest, f"--basetemp={work / name}", f"tests/gpu/test_{name}.py"], 180)
        for name in _CHECKS
    ]
    # The benchmark finds these in the cache.
    export = [*python, "torchcrate.builder.cli", "export", "--model", model, "--weights", "none"]
    export += ["--batch-size", sizes[-1]]
    models = [
        Step(f"model-{name}", [*export, "--precision", name, "--out-dir", str(work / name)], 180)
        for name in _PRECISIONS
    ]
    benchmark = [*python, "scripts.benchmark", "gpu", "--repeats", "1", "--out", str(work / "benchmark")]
    benchmark += ["--model", model, "--batch-sizes", *sizes, *["--on-cpu", "--seconds", "1"] * rehearse]
    return [
        [Step("machine", [*python, "scripts.gpu.machine", *["--rehearse"] * rehearse], 45)],
        [*checks, *models],
        *([Step(f"benchmark-{name}", [*benchmark, "--precisions", name], 140)] for name in _PRECISIONS),
    ]


def verdict(outcome: Outcome) -> str:
    """It starts with FAILED if the step did. pytest's counts follow, so that a skip is never a pass."""
    if outcome.status is None:
        return f"FAILED: stopped at its limit of {outcome.step.seconds:g} s"
    summary = re.search(r"^=+ (\d+ [a-z]+.*) in [\d.]+s.* =+\s*\Z", outcome.stdout, re.MULTILINE)
    counts = re.sub(r", \d+ warnings?", "", summary[1]).replace("skipped", "not run") if summary else ""
    if outcome.status:
        return f"FAILED: {counts or f'exit status {outcome.status}'}"
    return counts or "passed"


def markdown(steps: Sequence[Step], done: dict[str, Outcome], opening: str) -> str:
    rows = ["| Step | Result | Seconds |", "| --- | --- | --- |"]
    figures, logs = [], []
    for step in steps:
        if not (outcome := done.get(step.name)):
            rows.append(f"| {step.name} | did not finish | |")
            continue
        rows.append(f"| {step.name} | {verdict(outcome)} | {outcome.seconds:.0f} |")
        said = outcome.stdout + outcome.stderr
        if step.name == "machine":
            opening, said = f"{opening}\n\n{outcome.stdout.strip()}", outcome.stderr
        elif step.name.startswith("benchmark"):
            figures.append(outcome.stdout.strip().replace("## Gpu", f"## {step.name}"))
            said = outcome.stderr
        if len(said) > _LONGEST_OUTPUT:
            said = f"{said[: _LONGEST_OUTPUT // 2]}\n[...]\n{said[-_LONGEST_OUTPUT // 2 :]}"
        if said.strip():
            logs.append(f"## Output of {step.name}\n\n````\n{said.strip()}\n````")
    return "\n\n".join(filter(None, ["# GPU report", opening, "\n".join(rows), *figures, *logs])) + "\n"


def _unpack(wheels: Path, site: Path) -> None:
    """Nothing is installed on the machine. Its own torchvision stays, since that matches its torch."""
    if not (wheels / TARGET_FILE).is_file():
        sys.exit(
            f"error: {wheels} holds no gathered wheels.\nBring the folder that `make gpu-wheels` writes."
        )
    ours, theirs = "{}.{}".format(*sys.version_info), (wheels / TARGET_FILE).read_text().strip()
    if ours != theirs:
        sys.exit(
            f"error: The wheels are for Python {theirs}, and this is {ours}.\n"
            f"Gather them with `make gpu-wheels ARGS='--python {ours}'`."
        )
    for wheel in wheels.glob("*.whl"):
        if not (wheel.name.startswith("torchvision-") and find_spec("torchvision")):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)


def _environment(work: Path, rehearse: bool) -> dict[str, str]:
    dropped = ("TORCHCRATE_", "PYTEST_", "PYTHONDONTWRITEBYTECODE", "TEST_GPU_REHEARSAL")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(dropped)},
        "PYTHONPATH": os.pathsep.join(filter(None, [str(work / "site"), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the machine's own plug-ins
        "COLUMNS": "120",
        "TORCHCRATE_CACHE": str(work / "cache"),
        **({"TEST_GPU_REHEARSAL": "1", "CUDA_VISIBLE_DEVICES": ""} if rehearse else {}),
    }


def run(chosen: Sequence[Sequence[Step]], env: dict[str, str], opening: str, report: Path) -> bool:
    """Whether every step passed. The report is rewritten after each, so that a lost machine leaves one."""
    steps = [step for stage in chosen for step in stage]
    done: dict[str, Outcome] = {}
    report.parent.mkdir(parents=True, exist_ok=True)
    report.write_text(markdown(steps, done, opening), encoding="utf-8")
    spare = 0  # seconds that the earlier stages did not need
    for planned in chosen:
        stage = [replace(step, seconds=step.seconds + spare) for step in planned]
        deadline = time.monotonic() + max(step.seconds for step in stage)
        threads = str(max(1, (os.cpu_count() or 1) // len(stage)))
        shared = {"OMP_NUM_THREADS": threads} if len(stage) > 1 else {}
        for outcome in together(stage, REPOSITORY, {**shared, **env}):
            done[outcome.step.name] = outcome
            report.write_text(markdown(steps, done, opening), encoding="utf-8")
            print(f"{outcome.step.name}: {verdict(outcome)} ({outcome.seconds:.0f} s)", flush=True)
        spare = max(0, int(deadline - time.monotonic()))
    return all(outcome.status == 0 for outcome in done.values())


def main() -> int:
    names = [step.name for stage in stages(Path(), rehearse=False) for step in stage]
    parser = argparse.ArgumentParser("python3 -m scripts.gpu.report", description=__doc__)
    add = parser.add_argument
    add("--wheels", type=Path, help="the folder from `make gpu-wheels`, for a Python that has only torch")
    add("--out", type=Path, default=Path("out/gpu-report.md"), help="default: out/gpu-report.md")
    add("--only", nargs="+", choices=names, default=names, metavar="STEP", help=f"of {', '.join(names)}")
    add("--patience", type=float, default=1, help="multiplies every time limit, for a slow machine")
    add(
        "--rehearse",
        action="store_true",
        help="use the CPU and a smaller model, to try the checks themselves",
    )
    options = parser.parse_args()
    if not options.patience > 0:
        parser.error("--patience must be above 0")
    # SIGINT too: were it ignored, as in a background job, the steps would inherit that.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    command = shlex.join([*parser.prog.split(), *sys.argv[1:]])
    opening = f"{_REHEARSAL}\n\n" * options.rehearse + f"`{command}`, at {time.strftime('%F %R %Z')}"
    with tempfile.TemporaryDirectory(prefix="gpu-", ignore_cleanup_errors=True) as folder:
        work = Path(folder)
        (work / "site").mkdir()
        (work / "site" / "torchcrate").symlink_to(REPOSITORY)  # the checkout's root is the package
        if options.wheels:
            _unpack(options.wheels, work / "site")
        chosen = [
            [replace(step, seconds=step.seconds * options.patience) for step in kept]
            for stage in stages(work, options.rehearse)
            if (kept := [step for step in stage if step.name in ("machine", *options.only)])
        ]
        try:
            passed = run(chosen, _environment(work, options.rehearse), opening, options.out)
        except KeyboardInterrupt:
            print(f"Interrupted. {options.out} has the steps that finished.", file=sys.stderr)
            return 130
    where = " in this rehearsal on the CPU" * options.rehearse
    print(f"{'Nothing' if passed else 'Something'} failed{where}. The report is {options.out}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
