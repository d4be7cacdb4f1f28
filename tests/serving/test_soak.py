import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from scripts import soak
from tests.serving import folders
from tests.support import REPOSITORY

GOOD = {"outcomes": {"200": 5, "400": 1, "429": 50}, "memory_mib": [90, 100, 101, 100, 102], "exit_status": 0}


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["1", "3"])
def test_a_short_soak(tmp_path, workers):
    # Scaling each picture up keeps the capacity so low that ten times as much is easy to send.
    recipe = replace(folders.RECIPE, resize=(1500, 1500), interpolation="lanczos")
    folder = folders.classifier(tmp_path, recipe=recipe)
    result = subprocess.run(
        [sys.executable, REPOSITORY / "scripts" / "soak.py", folder, "--seconds=6"],
        env={
            **os.environ,
            "TORCHCRATE_THREADS": "1",
            "TORCHCRATE_MAX_QUEUE": "32",
            "TORCHCRATE_WORKERS": workers,
        },
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads(result.stdout)["outcomes"].keys() == {"200", "400", "422", "429"}


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"outcomes": {"429": 1, "wrong answer": 1}}, "wrong answer"),
        ({"outcomes": {"200": 9}}, "never overloaded"),
        ({"memory_mib": [90, 100, 110, 120, 130]}, "Memory grew"),
        ({"exit_status": -9}, "status -9"),
    ],
)
def test_the_soak_can_fail(change, problem):
    assert soak.problems_in(GOOD) == []
    assert problem in " ".join(soak.problems_in(GOOD | change))


def test_another_pictures_answer_is_wrong():
    def answer(index, score):
        return {"predictions": [{"index": index, "score": score}]}

    assert soak.is_close(answer(1, 0.5001), answer(1, 0.5))
    assert not soak.is_close(answer(2, 0.5), answer(1, 0.5))
    assert not soak.is_close(answer(1, 0.51), answer(1, 0.5))
