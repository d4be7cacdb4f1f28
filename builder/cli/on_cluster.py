"""Telling of a check that passed in the cluster."""

from collections.abc import Mapping
from typing import Any

from torchcrate.builder.cli import console


def describe_device(proof: Mapping[str, Any]) -> str:
    if proof["device"] != "cuda":
        return "cpu; no GPU was exercised"
    return f"{proof['device_name']}, NVIDIA driver {proof['driver'] or 'unknown'}"


def show(proof: Mapping[str, Any] | None) -> None:
    if not proof:
        return
    error = "" if proof["error"] is None else f", relative error {proof['error']:.1e}"
    rows = [
        ("on cluster", f"passed at batch sizes {', '.join(map(str, proof['batch_sizes']))}{error}"),
        ("device", describe_device(proof)),
        ("speed-ups", proof["speed_ups"] or "none"),
        ("node", f"{proof['node']}, in namespace {proof['namespace']} of context {proof['context']}"),
    ]
    console.say(f"\n{console.table(rows)}\n")
