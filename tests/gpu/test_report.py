"""The GPU report's runner, with steps that need no GPU."""

import os
import sys

from scripts.gpu import report, steps
from scripts.gpu.steps import Step


def test_it_goes_on_past_a_failure_and_a_hang_and_names_both(tmp_path):
    (tmp_path / "test_it.py").write_text("import pytest\ndef test_it(): pytest.skip('no provider')")
    pytest = [sys.executable, "-m", "pytest", "-c", os.devnull, "-p", "no:cacheprovider", str(tmp_path)]
    stages = [
        [Step("fails", ["sh", "-c", "echo why >&2; exit 3"], 60), Step("hangs", ["sleep", "600"], 0.1)],
        [Step("skips", pytest, 60), Step("passes", ["true"], 60)],
    ]
    env, file = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, tmp_path / "report.md"
    assert not report.run(stages, env, "Opening", file)
    text = file.read_text()
    assert [line.split(" | ")[1] for line in text.splitlines() if line.startswith("|")][2:] == [
        "FAILED: exit status 3",
        "FAILED: stopped at its limit of 0.1 s",
        "1 not run",
        "passed",
    ]
    assert "## Output of fails\n\n````\nwhy\n" in text
    assert report.run([stages[1][1:]], env, "Opening", file)


def test_a_stage_gets_the_time_that_earlier_ones_left(tmp_path):
    stages = [[Step("early", ["true"], 60)], [Step("late", ["sleep", "0.2"], 0.01)]]
    assert report.run(stages, dict(os.environ), "Opening", tmp_path / "report.md")


def test_the_limits_add_up_to_under_nine_minutes_and_no_check_is_left_out(tmp_path):
    stages = report.stages(tmp_path, rehearse=False)
    assert sum(max(step.seconds for step in stage) + steps.GRACE_SECONDS for stage in stages) < 530
    run = {step.command[-1] for stage in stages for step in stage}
    files = {f"tests/gpu/{file.name}" for file in (report.REPOSITORY / "tests/gpu").glob("test_*.py")}
    assert files - run == {"tests/gpu/test_engine.py", "tests/gpu/test_report.py"}
