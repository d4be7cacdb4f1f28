"""The smoke test: the image's self-check, in a container with no network and a read-only root."""

import json
from dataclasses import asdict, replace

from torchcrate.builder import cache, progress
from torchcrate.builder.errors import StepError
from torchcrate.builder.image.engine import containers
from torchcrate.builder.image.engine.docker_api import Engine
from torchcrate.builder.image.types import SmokeResult
from torchcrate.serving.folder import Target

KIND = "verdicts"
_COMMAND = ["python3", "-m", "torchcrate.serving.smoke", "/model"]
_NO_GPU = "the engine offers no GPU"
_GPU_REMEDY = "Run it on a machine with a GPU (`torchcrate doctor` checks one), or leave REQUIRE_GPU out."


def recorded(image_id: str) -> SmokeResult | None:
    """The last verdict on this machine."""
    known = cache.recall(KIND, cache.key_of(image_id))
    return SmokeResult(**known) if known else None


def refuse_without_gpu(engine: Engine, device: Target) -> None:
    """For REQUIRE_GPU, before a long build."""
    if device == "gpu" and not engine.gpu_requests():
        raise StepError(f"REQUIRE_GPU is set, and {_NO_GPU}.", _GPU_REMEDY)


def smoke_test(engine: Engine, image_id: str, device: Target, reuse: bool = False) -> SmokeResult:
    """`reuse` accepts an earlier pass, unless a GPU could be exercised now and was not then."""
    gpus = engine.gpu_requests() if device == "gpu" else []
    if reuse and (known := recorded(image_id)) and known.passed and (known.device == "cuda" or not gpus):
        return known
    without_gpu = _NO_GPU if device == "gpu" and not gpus else ""
    with progress.step("Running the smoke test in a container"):
        try:
            outcome = containers.run(
                engine, image_id, _COMMAND, device_requests=gpus, **containers.LOCKED_DOWN
            )
        except containers.StartError as error:
            if not gpus:
                raise
            without_gpu = error.problem
            outcome = containers.run(engine, image_id, _COMMAND, **containers.LOCKED_DOWN)
    result = _verdict(outcome)
    result = replace(result, no_gpu_reason=without_gpu or result.no_gpu_reason)
    cache.remember(KIND, cache.key_of(image_id), asdict(result))
    return result


def _verdict(outcome: containers.Outcome) -> SmokeResult:
    try:
        result = SmokeResult.from_json(json.loads(outcome.stdout.splitlines()[-1]))
        if result.passed == (outcome.status == 0):
            return result
    except (IndexError, ValueError, TypeError, AttributeError):
        pass
    killed = " (killed, most likely for lack of memory)" if outcome.status == 137 else ""
    reason = f"The self-check ended with status {outcome.status}{killed}:\n{outcome.output_tail}"
    return SmokeResult(passed=False, device="none", reason=reason)


def require_gpu(result: SmokeResult) -> SmokeResult:
    """The verdict under REQUIRE_GPU."""
    if not result.passed or result.device == "cuda":
        return result
    why = result.no_gpu_reason or "this is a cpu image"
    return replace(
        result, passed=False, reason=f"REQUIRE_GPU is set, and no GPU was exercised: {why}. {_GPU_REMEDY}"
    )


def require_passed(result: SmokeResult) -> None:
    """For an image that exists already."""
    if not result.passed:
        raise StepError(f"The smoke test failed: {result.reason}", "Do not ship this image; build it again.")
