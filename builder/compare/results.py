"""Compares two results that no one task describes, such as a hook's. Their units are unknown."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchcrate.serving.tasks import masks
from torchcrate.serving.tasks.base import Change

MEASURE = "the largest relative change of a number, or the share of a picture's values that differ"
_RELATIVE, _NEAR_ZERO = 1e-3, 1e-5
_ONE_PIXEL = 0.01  # of a picture's brightest value


def change(new: Any, old: Any, slack: int) -> Change:
    """The largest change that rounding does not explain, or else the largest of all."""
    return max(
        _changes(new, old, "result", slack),
        key=lambda each: (each.finding is not None, each.amount),
        default=Change(0),
    )


def _changes(new: Any, old: Any, place: str, slack: int) -> Iterator[Change]:
    kinds = {type(new), type(old)}
    if kinds == {dict}:
        if new.keys() != old.keys():
            yield Change(math.inf, f"{place} has the keys {list(new)!r:.80} instead of {list(old)!r:.80}")
            return
        for key in old:
            yield from _changes(new[key], old[key], f"{place}[{key!r:.40}]", slack)
    elif kinds == {list}:
        if len(new) != len(old):
            yield Change(math.inf, f"{place} has {len(new)} items instead of {len(old)}")
            return
        for at, pair in enumerate(zip(new, old, strict=True)):
            yield from _changes(pair[0], pair[1], f"{place}[{at}]", slack)
    elif kinds <= {int, float}:
        if new != old:
            # Whole numbers are counts and indices, which rounding does not excuse.
            close = float in kinds and math.isclose(
                new, old, rel_tol=_RELATIVE * slack, abs_tol=_NEAR_ZERO * slack
            )
            amount = abs(new - old) / max(abs(new), abs(old), _NEAR_ZERO / _RELATIVE)
            yield Change(amount, None if close else f"{place} is {new} instead of {old}")
    elif new != old and masks.is_encoded(new) and masks.is_encoded(old):
        yield _of_pictures(new, old, place, slack)
    elif new != old or len(kinds) > 1:
        yield Change(math.inf, f"{place} is {new!r:.80} instead of {old!r:.80}")


def _of_pictures(new: str, old: str, place: str, slack: int) -> Change:
    """One level counts, because the values may be classes."""
    try:
        pictures = [masks.decoded(text) for text in (new, old)]
        got, want = (np.asarray(picture, np.int32) for picture in pictures)
    except (OSError, ValueError):
        return Change(math.inf, f"{place} is another text")
    if got.shape != want.shape or pictures[0].getpalette() != pictures[1].getpalette():
        return Change(math.inf, f"{place} is a picture of another size or palette")
    errors, brightest = np.abs(got - want), max(got.max(), want.max())
    share = float(np.mean(errors > _RELATIVE * slack * brightest))
    if share <= _RELATIVE * slack and errors.max() <= _ONE_PIXEL * slack * brightest:
        return Change(share)
    return Change(share, f"{place} differs in {share:.2%} of its values, by up to {errors.max()} levels")
