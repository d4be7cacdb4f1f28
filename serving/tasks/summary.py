"""An answer in a few words. It goes by the answer's keys, because a smoke test's result names no task."""

import json
import math
from typing import Any

_SHOWN = 3
_CHARACTERS = 100


def for_report(answer: dict[str, Any]) -> dict[str, Any]:
    """Without the PNG of an answer or a hook's result that is a picture, which can take megabytes."""
    if isinstance(result := answer.get("result"), dict):
        return {**answer, "result": {key: value for key, value in result.items() if key != "png"}}
    return {key: value for key, value in answer.items() if key != "png"}


def describe(answer: dict[str, Any] | None) -> str:
    """The best few classes or detections, a segmenter's largest classes, or else the answer's size."""
    answer = answer or {}
    if answer.keys() == {"result"}:  # a postprocess hook's
        text = json.dumps(answer["result"], ensure_ascii=False)
        return text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]}..."
    for items in answer.values():
        if isinstance(items, list) and items and isinstance(items[0], dict) and "index" in items[0]:
            return ", ".join(
                f"{item.get('label') or item['index']}" + (f" {item['score']:.4f}" if "score" in item else "")
                for item in items[:_SHOWN]
            )
    if vector := answer.get("embedding"):
        return f"a vector of {len(vector)} values, with a length of {math.hypot(*vector):.4g}"
    return _picture(answer) if "native_size" in answer else "no classes"


def _picture(answer: dict[str, Any]) -> str:
    size, native = ("{1}x{0}".format(*answer[key]) for key in ("size", "native_size"))
    parts = [f"a {size} {'grey' if 'range' in answer else 'colour'} picture"]
    if native != size:
        parts.append(f"resized from the model's {native}")
    if "range" in answer:
        parts.append("with values from {:.4g} to {:.4g}".format(*answer["range"]))
    if answer.get("clipped"):
        parts.append(f"with {answer['clipped']:.1%} of its values clipped")
    return ", ".join(parts)
