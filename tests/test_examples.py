import re
import subprocess
import sys
from pathlib import Path

import pytest

from testkit.samplers import needs_ray, needs_runner

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.timeout(300)


def run(name, *arguments, succeeds=True):
    command = [sys.executable, EXAMPLES / name, *arguments]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=280)
    assert (process.returncode == 0) == succeeds, process.stdout
    return process.stdout


@pytest.mark.slow
@pytest.mark.every_version
@needs_ray
def test_after_the_swap_the_driver_trains():
    assert "Iteration 3: mean return -" in run("before_and_after.py")


@pytest.mark.slow
def test_before_the_swap_it_does_not():
    output = run("before_and_after.py", "--before", succeeds=False)
    assert re.search("Too many concurrent episodes|`max_concurrent` argument has been deprecated", output)


@needs_runner
@pytest.mark.long
def test_self_play():
    assert re.search(r"2: \d+ games, \d+% lost by an illegal move", run("self_play.py", "--iterations", "2"))
