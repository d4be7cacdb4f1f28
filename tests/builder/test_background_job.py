import os
import signal
import subprocess
import sys

import pytest

from tests.support import REPOSITORY


def test_a_program_that_a_test_starts_gets_ctrl_c():
    code = "import signal; signal.raise_signal(signal.SIGINT)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == -signal.SIGINT


@pytest.mark.slow
def test_also_when_the_suite_is_a_background_job():
    test = f"{os.path.relpath(__file__, REPOSITORY)}::test_a_program_that_a_test_starts_gets_ctrl_c"
    command = ["sh", "-c", '"$@" & wait $!', "sh", sys.executable, "-m", "pytest", "-q", test]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
