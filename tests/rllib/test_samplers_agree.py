"""What must hold on every sampler, beyond the rows of the conformance suite."""

import inspect
import re

import numpy as np
import pytest
import tree
from gymnasium import spaces

from safe_external_env.rllib.versions import RAY
from testkit import samplers
from testkit.drivers import Gearbox
from testkit.envs import MultiRig, Rig, endless, obs
from testkit.samplers import rows, sampling

STOCK = [sampler for sampler in samplers.ALL if sampler != "runner"]
GEARS = spaces.Discrete(3, start=-1)
STARTS = [(GEARS, [-1]), (spaces.Tuple([spaces.Discrete(2, start=5), GEARS]), [5, -1])]
if RAY >= (2, 3) and "start" in inspect.signature(spaces.MultiDiscrete).parameters:
    STARTS.append((spaces.MultiDiscrete([2, 3], start=[5, -1]), [5, -1]))


def flat(action):
    return np.hstack(tree.flatten(action))


@pytest.mark.parametrize(("space", "start"), STARTS, ids=lambda value: type(value).__name__)
@pytest.mark.parametrize(
    ("sampler", "multi"), [(name, False) for name in STOCK] + [(name, True) for name in samplers.BASE_ENVS]
)
def test_the_driver_gets_members_of_a_space_with_a_start_and_rllib_counts_from_zero(sampler, multi, space, start):
    given, by_agent = [], (lambda value: {"a": value}) if multi else lambda value: value

    def script(env):
        with env.episode() as episode:
            for t in range(40):
                if t % 4 == 0 and sampler != "face":
                    given.append(space.sample())
                    episode.log_action(by_agent(obs(t / 100)), by_agent(given[-1]))
                else:
                    action = episode.get_action(by_agent(obs(t / 100)))
                    given.append(action["a"] if multi else action)
            episode.end(None)
        env.closing.wait()

    env = (MultiRig if multi else Rig)(script, actions=space)
    settings = {"batch_mode": "complete_episodes", "rollout_fragment_length": 1, "policies": {"p"} if multi else None}
    with sampling(sampler, env, **settings) as worker:
        stored = [(flat(row.action) + start).tolist() for row in rows(worker.sample())]
    assert all(space.contains(action) for action in given)
    assert stored == [flat(action).tolist() for action in given]


@pytest.mark.parametrize("sampler", STOCK)
def test_log_applied_says_once_that_it_is_not_trained_on(sampler, caplog):
    def script(env):
        with env.episode() as episode:
            for t in range(3):
                episode.get_action(obs(t))
                episode.log_applied(0)
            episode.end(obs(3))
        endless(env)

    with sampling(sampler, Rig(script), rollout_fragment_length=8) as worker:
        worker.sample()
    [message] = [record.message for record in caplog.records if record.name == "safe_external_env"]
    assert re.search('(?s)"applied_action".*runner serve', message)


@pytest.mark.parametrize("sampler", samplers.ALL)
def test_a_batch_can_leave_a_worker_whatever_its_infos_held(sampler, caplog, monkeypatch):
    from ray import cloudpickle

    monkeypatch.setattr("safe_external_env.values.infos.InfoCopier.in_worker", True)
    with sampling(sampler, Gearbox({}), batch_mode="complete_episodes", rollout_fragment_length=1) as worker:
        arrived = cloudpickle.loads(cloudpickle.dumps(worker.sample()))
    assert [row.reward for row in rows(arrived)] == [1] * 5
    assert "info['rig'][0] holds a function that cannot be pickled" in caplog.text
