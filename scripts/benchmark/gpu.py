"""Eager, plain TorchScript and the serving path on a GPU. Needs no engine and no network."""

from argparse import Namespace
from dataclasses import replace

from torchcrate.builder import worker
from torchcrate.builder.errors import InputError, StepError
from torchcrate.builder.export.cached import export_model
from torchcrate.builder.measure.bench import time_in_worker
from torchcrate.builder.measure.running import Subject
from torchcrate.builder.measure.timing import Effort
from torchcrate.builder.settings.resolve import from_keywords

from .results import Ratio, Results, note_list, ratio_table, sample_table

PLAIN, GRAPHED = "TorchScript", "torchcrate, CUDA graphs"
_SPEED_UPS = {PLAIN: (), "torchcrate": ("default",), GRAPHED: ("default", "cuda-graphs")}
_TF32_TOLERANCE = 1e-2  # all are timed as torch runs by default, with TF32 convolutions


def run(options: Namespace, results: Results) -> None:
    if not options.on_cpu and (
        problem := worker.call("torchcrate.serving.runtimes.pytorch.devices:gpu_problem")
    ):
        raise InputError(f"No GPU can be used: {problem}.", "To try the benchmark's code here, add --on-cpu.")
    results.notes["Model"] = f"{options.model}, seeded random weights"
    for precision in options.precisions:
        keywords = {"model": options.model, "weights": "none", "precision": precision}
        settings = from_keywords(keywords).model
        exported = export_model(settings).folder
        for size in options.batch_sizes:
            folder = replace(exported, info=replace(exported.info, batch_size=size))
            subjects = {"eager": Subject(folder, eager=settings)}
            subjects |= {name: Subject(folder, wanted) for name, wanted in _SPEED_UPS.items()}
            tolerance = max(_TF32_TOLERANCE, *folder.info.tolerances.values())
            for _ in range(options.repeats):
                for name, lap in time_in_worker(subjects, Effort(3, options.seconds / 4)).items():
                    if not lap.error <= tolerance:
                        raise StepError(f"{name} differs from eager by {lap.error:.1e} in {precision}.")
                    measure = f"{precision}, batch {size}, images/s"
                    results.notes["Device"] = lap.device
                    if name == GRAPHED:  # one that fails the self-check is dropped
                        results.notes[f"Speed-ups kept, {precision}, batch {size}"] = ", ".join(lap.speed_ups)
                    results.add(measure, name, lap.timing.images_per_second)


def markdown(results: Results) -> list[str]:
    on_gpu = results.notes.get("Device") != "cpu"
    ratios = [Ratio(m, (m, GRAPHED), (m, PLAIN)) for m in results.samples]
    warning = [] if on_gpu else ["**Run on the CPU, with no CUDA graph: these say nothing about a GPU.**"]
    return [*warning, note_list(results), ratio_table(r.row(results) for r in ratios), sample_table(results)]
