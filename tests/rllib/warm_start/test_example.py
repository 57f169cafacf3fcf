"""examples/warm_start.py, from the recording to a policy that acts as the PID does."""

import pytest

from examples.pendulum_simulation import advance
from safe_external_env import load_policy
from testkit.policies import needs
from testkit.samplers import needs_runner

from ...test_rig_examples import WITHOUT_RAY, example, output_of

pytestmark = [needs_runner, needs("mcap", "onnxscript"), pytest.mark.long, pytest.mark.timeout(600)]


def test_a_pid_recorded_without_ray_becomes_a_policy_that_holds_the_pendulum_up(tmp_path):
    folder = ("--folder", tmp_path / "runs")
    short = "import pendulum_rig; pendulum_rig.EPISODE_SECONDS = 0.7"
    with example("warm_start", "record", *folder, "--episodes", 6, before=WITHOUT_RAY, changes=short) as rig:
        output_of(rig)
    with example("warm_start", "learn", *folder, "--policy", tmp_path / "policy.onnx") as trainer:
        assert "Policy: " in output_of(trainer)

    policy, angle, velocity = load_policy(tmp_path / "policy.onnx"), 0.02, 0.0
    for _ in range(500):  # Off the wall clock, so that a busy machine cannot topple it.
        [command] = policy([angle / 0.1, 0, velocity / 0.3])
        angle, velocity = advance(angle, velocity, command, 0.01)
    assert abs(angle) < 0.02
