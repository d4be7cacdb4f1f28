"""Expected failures. The CLI prints these as a sentence; anything else is a bug and gets a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class TorchcrateError(Exception):
    """What went wrong, and what to do about it."""

    exit_status = 1

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(problem, remedy)
        self.problem = problem
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.problem}\n{self.remedy}" if self.remedy else self.problem


class InputError(TorchcrateError):
    """A setting, argument or file that the user gave cannot be used."""

    exit_status = 2


class StepError(TorchcrateError):
    """A step or a check failed."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence with the near matches, ending in a space, or nothing."""
    matches = get_close_matches(word, list(known), n=3)
    return f"Did you mean {' or '.join(matches)}? " if matches else ""
