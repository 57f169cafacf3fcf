import signal
import subprocess
import sys
from pathlib import Path

import pytest

from safe_external_env.rllib.versions import RAY

from ..support import samplers

ROOT = Path(__file__).parents[2]
BEST = samplers.ALL[-1] if "runner" in samplers.ALL else "base_env"
DEFAULT = samplers.ALL[0]
slow = pytest.mark.slow
idle_workers_hear_signals = pytest.mark.skipif(RAY < (2, 3), reason="an idle worker of Ray 2.2 ignores SIGTERM")


def run(tmp_path, route, sampler="none", runners=0):
    log = tmp_path / "log"
    command = [sys.executable, "-m", "tests.process.script", route, sampler, str(runners), str(log)]
    process = subprocess.run(command, cwd=ROOT, timeout=110, capture_output=True, text=True)
    assert log.exists(), process.stderr
    return process.returncode, log.read_text().splitlines()


def hooks_then_close(lines):
    return sorted(lines[:2]) == ["busy", "idle"] and lines[2:] == ["closed"]


@pytest.mark.parametrize(
    ("route", "status"),
    [
        ("end", 0),
        ("exception", 1),
        ("sigterm", -signal.SIGTERM),
        ("sigterm in a hook", -signal.SIGTERM),
        ("blocked executor", 0),
        ("fork", 0),
    ],
)
def test_each_hook_runs_once_and_the_process_exits_as_it_would_have(tmp_path, route, status):
    returncode, lines = run(tmp_path, route)
    assert hooks_then_close(lines), lines
    assert returncode == status


def test_ctrl_c(tmp_path):
    returncode, lines = run(tmp_path, "ctrl-c")
    assert hooks_then_close(lines), lines
    assert returncode in (1, -signal.SIGINT)  # Which one depends on what other exit handlers do.


def test_the_users_sigterm_handler_is_left_alone(tmp_path):
    returncode, lines = run(tmp_path, "own sigterm handler")
    assert (returncode, lines[0]) == (7, "own handler")
    assert sorted(lines[1:]) == ["busy", "closed", "closed", "idle", "second env"]


def test_a_trainer_that_outlives_the_main_thread_keeps_its_env(tmp_path):
    returncode, lines = run(tmp_path, "trainer thread")
    assert (returncode, lines[0]) == (0, "still open: 2")
    assert hooks_then_close(lines[1:]), lines


@pytest.mark.parametrize(
    ("route", "sampler", "runners", "last"),
    [
        ("end", DEFAULT, 1, []),
        pytest.param("stop", DEFAULT, 1, ["stopped"], marks=slow),
        pytest.param("ctrl-c", BEST, 1, [], marks=slow),
        pytest.param("sigterm", BEST, 0, [], marks=slow),
        pytest.param("runner ends", BEST, 1, ["runner gone"], marks=slow),
        pytest.param("runner gets sigterm", DEFAULT, 1, ["runner gone"], marks=[slow, idle_workers_hear_signals]),
    ],
)
def test_under_an_algorithm(tmp_path, route, sampler, runners, last):
    _, lines = run(tmp_path, route, sampler, runners)
    assert hooks_then_close(lines[:3]), lines
    assert lines[3:] == last
