"""The shutdown table under a real algorithm, on each kind of sampler."""

from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM

import pytest

from testkit import samplers

from ...process.program import SAFE_STOP, Program

pytest.importorskip("torch")

DEFAULT = samplers.ALL[0]
MOVING = "realtime" if "runner" in samplers.ALL else "base_env"
pytestmark = pytest.mark.slow
long = pytest.mark.long


@pytest.mark.parametrize(
    ("place", "route", "afterwards"),
    [
        pytest.param(DEFAULT, "end", [], marks=pytest.mark.every_version),
        pytest.param(DEFAULT, "stop", ["stopped"], marks=long),
        pytest.param(f"{DEFAULT}, local", "stop", ["stopped"], marks=long),
        pytest.param("realtime", "evaluate", [], marks=[long, samplers.needs_runner]),
    ],
)
def test_the_script_ends(tmp_path, place, route, afterwards):
    with Program(tmp_path, place, route) as program:
        assert (program.finish(), program.events) == (0, [*SAFE_STOP, *afterwards])


@pytest.mark.parametrize(
    ("place", "route", "number", "target"),
    [
        (MOVING, "wait, then stop", SIGTERM, "group"),
        pytest.param(MOVING, "wait", SIGHUP, "group", marks=long),
        (MOVING, "wait", SIGINT, "group"),
    ],
)
def test_a_signal_in_the_middle_of_training(tmp_path, place, route, number, target):
    with Program(tmp_path, place, route) as program:
        program.send(number, target)
        program.assert_hooks_run_soon()


@long
def test_sigkill_in_the_middle_of_training_runs_the_hooks_unless_ray_ends_the_runner_first(tmp_path):
    with Program(tmp_path, DEFAULT, raylet_check=3600) as program:
        program.suspend_ray()
        program.send(SIGKILL)
        program.assert_hooks_run_soon()
