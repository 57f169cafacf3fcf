"""What the runner tells others of its actions, and what it reports of theirs."""

import pytest

from safe_external_env.core.listeners import Listener
from safe_external_env.samplers.interface import handle_of
from testkit.envs import Rig, endless
from testkit.runners import report, running
from testkit.samplers import needs_runner

pytestmark = needs_runner


@pytest.mark.usefixtures("either_path")
def test_each_action_carries_the_version_of_the_weights_that_chose_it():
    versions = []

    class Versions(Listener):
        def acted(self, record, actions, chosen_by, latency, weights_version, now):
            versions.append(weights_version)

    env = Rig(endless)
    handle_of(env).lifecycle.listen(Versions())
    with running(env) as runner:
        for version in (3, 8):
            runner.set_state({"rl_module": runner.module.get_state(), "weights_seq_no": version})
            runner.sample(num_timesteps=4)
    assert versions == [3] * 4 + [8] * 4


def test_unrecorded_steps_are_reported_beside_the_other_counts():
    env = Rig()
    with running(env) as runner:
        handle_of(env).lifecycle.count("unrecorded_steps", 7)
        assert report(runner)["external_env"]["steps_unrecorded"] == 7
