"""From a loaded model to one that is fit to serve: sped up, warm, and checked on its real device."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from torchcrate.preprocessing.resize import can_speed_up
from torchcrate.serving import logs, tasks
from torchcrate.serving.checks import selfcheck, simd
from torchcrate.serving.comparison import Gap
from torchcrate.serving.errors import ServingError, last_line
from torchcrate.serving.folder import TF32_TOLERANCE, ModelFolder
from torchcrate.serving.predictor import SIMD_RESIZE
from torchcrate.serving.runtimes.base import Model, SpeedUp

_WARM_RUNS = 3


@dataclass(frozen=True)
class Proven:
    model: Model
    speed_ups: tuple[str, ...]
    verdict: selfcheck.Verdict


class SelfCheckError(ServingError):
    def __init__(self, verdict: selfcheck.Verdict) -> None:
        super().__init__(verdict)  # so that it can be pickled
        self.verdict = verdict

    def __str__(self) -> str:
        return f"The self-check failed. {self.verdict.reason}"


def prove(
    model: Model, folder: ModelFolder, sizes: Sequence[int], wanted: Sequence[str] = ("default",)
) -> Proven:
    """The start-up check: keep each `wanted` speed-up that passes the self-check; warm each size."""
    offered = list(model.speed_ups())
    if can_speed_up(folder.info.recipe):
        # A GPU waits for its pictures. On a CPU the model takes the time, so exact pixels cost little.
        offered.append(SpeedUp(SIMD_RESIZE, lambda same: same, default=model.device != "cpu"))
    chosen = _chosen(offered, wanted)
    of_model = [speed_up for speed_up in chosen if speed_up.name != SIMD_RESIZE]
    proven = _sped_up(model, of_model, folder, sizes)
    return proven if of_model == chosen else _with_simd_resize(proven, folder, min(sizes))


def _with_simd_resize(proven: Proven, folder: ModelFolder, size: int) -> Proven:
    try:
        moved = simd.difference(proven.model, folder, size)
        reason = moved and f"With it, {moved}."
    except Exception as error:
        reason = last_line(error)
    if reason:
        logs.event("speed-up dropped", logging.WARNING, speed_up=SIMD_RESIZE, reason=reason)
        return proven
    return replace(proven, speed_ups=(*proven.speed_ups, SIMD_RESIZE))


def _sped_up(model: Model, speed_ups: Sequence[SpeedUp], folder: ModelFolder, sizes: Sequence[int]) -> Proven:
    try:
        # Nearly always they all pass, and then a single check is enough.
        return _checked(model, speed_ups, folder, sizes)
    except Exception:
        if not speed_ups:
            raise
    return _one_at_a_time(model, speed_ups, folder, sizes)


def _chosen(offered: Sequence[SpeedUp], wanted: Sequence[str]) -> list[SpeedUp]:
    names = [speed_up.name for speed_up in offered]
    for name in sorted(set(wanted) - {"default", "none", *names}):
        logs.event("speed-up not offered here", logging.WARNING, speed_up=name, offered=names)
    return [item for item in offered if item.name in wanted or (item.default and "default" in wanted)]


def _checked(model: Model, speed_ups: Sequence[SpeedUp], folder: ModelFolder, sizes: Sequence[int]) -> Proven:
    for speed_up in speed_ups:
        model = speed_up.apply(model)
    verdict = selfcheck.check(model, folder, runs=_WARM_RUNS, batch_sizes=sizes)
    if not verdict.passed:
        raise SelfCheckError(verdict)
    if model.device != "cpu" and (gap := _fast_kernels_fault(model, folder, sizes)):
        if speed_ups:
            raise ServingError(f"With TF32 on, {gap}.")
        # The model itself has passed, and there is nothing to drop.
        logs.event("TF32 changes the outputs", logging.WARNING, reason=str(gap))
    return Proven(model, tuple(speed_up.name for speed_up in speed_ups), verdict)


def _one_at_a_time(
    model: Model, speed_ups: Sequence[SpeedUp], folder: ModelFolder, sizes: Sequence[int]
) -> Proven:
    proven = _checked(model, [], folder, sizes)
    kept: list[SpeedUp] = []
    for speed_up in speed_ups:
        try:
            proven = _checked(model, [*kept, speed_up], folder, sizes)
            kept.append(speed_up)
        except Exception as error:
            logs.event("speed-up dropped", logging.WARNING, speed_up=speed_up.name, reason=last_line(error))
    return proven


def _fast_kernels_fault(model: Model, folder: ModelFolder, sizes: Sequence[int]) -> Gap | None:
    """Warm and check the kernels that will serve: the self-check ran without TF32, and so on others."""
    sample, expected = selfcheck.read_proof(folder)
    tolerance = max(folder.info.tolerances[model.device], TF32_TOLERANCE)
    gaps: list[Gap] = []
    for size in sizes:
        for _run in range(_WARM_RUNS):
            rows = model.run(np.repeat(sample.array[None], size, axis=0))
            gaps += [tasks.named(folder.info.task).compare(row, expected, tolerance) for row in rows]
    return max((gap for gap in gaps if not gap.error <= tolerance), default=None)
