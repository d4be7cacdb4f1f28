"""The largest relative error against the fp32 eager model, by precision and device."""

from torchcrate.serving.folder import TF32_TOLERANCE

TOLERANCES = {
    "fp32": {"cpu": 1e-4, "cuda": 5e-4},  # with TF32 off
    "fp16": {"cpu": 2e-2, "cuda": 2e-2},
    "bf16": {"cpu": 1e-1, "cuda": 1e-1},
}


def tolerances_for(precision: str, *, fixed_tf32: bool) -> dict[str, float]:
    """A trace records that its convolutions may use TF32, and no switch turns that off again."""
    stated = TOLERANCES[precision]
    return {**stated, "cuda": max(stated["cuda"], TF32_TOLERANCE)} if fixed_tf32 else dict(stated)
