"""What the samplers learn by looking at their callers, on the installed Ray, and what they do when they cannot.

Two more looks are tested with what they serve: ``Algorithm.evaluate()`` in runner/test_evaluation.py, and the settings
that RLlib reads in runner/test_settings.py. Actions that need no shift are in tests/samplers/test_face.py.
"""

import contextlib

import gymnasium
import pytest

from safe_external_env import EpisodeClosedError, UnsupportedError
from safe_external_env.rllib import callers

from ..support import samplers
from ..support.envs import Rig, endless, eventually, obs
from ..support.samplers import needs_face, rows, sampling

GEARS = gymnasium.spaces.Discrete(3, start=-1)
old_stacks = pytest.mark.parametrize("sampler", samplers.BASE_ENVS)


def shifting_gears(env):
    env.gears = set()
    while True:
        with contextlib.suppress(EpisodeClosedError), env.episode() as episode:
            env.gears.update(episode.get_action(obs(0)) for _ in range(10))
            episode.end(obs(0))


@needs_face
def test_the_stock_runners_policy_actions_are_shifted_and_its_random_actions_are_not():
    env = Rig(shifting_gears, actions=GEARS)
    with sampling("face", env) as runner:
        for random_actions in (False, True):
            runner.sample(num_timesteps=100, random_actions=random_actions)
            assert env.gears == {-1, 0, 1}


@needs_face
def test_a_stock_runner_that_does_not_say_whether_its_action_is_random_moves_nothing():
    from ray.rllib.env import single_agent_env_runner

    env = Rig(shifting_gears, actions=GEARS)
    later_ray = {"__name__": single_agent_env_runner.__name__}
    exec("def sample(env, warm_up=False): env.step(1)", later_ray)
    with env:
        env.reset()
        pytest.raises(UnsupportedError, later_ray["sample"], env).match("a space with no `start`")
        eventually(lambda: env.reports)
        assert (env.reports[0].outcome, env.gears) == ("aborted", set())


@old_stacks
def test_the_resets_that_build_a_worker_take_no_observation(sampler):
    env = Rig(endless)
    with sampling(sampler, env, seed=1, rollout_fragment_length=4) as worker:
        assert env.episode_stats().started == 0
        assert [row.observation[0] for row in rows(worker.sample())] == [0, 1, 2, 3]


@old_stacks
def test_an_error_inside_rllibs_sampler_closes_the_env(sampler, monkeypatch, caplog):
    env = Rig(endless)
    with sampling(sampler, env, rollout_fragment_length=4) as worker:
        worker.sample()
        for method in ("compute_actions", "compute_actions_from_input_dict"):
            monkeypatch.setattr(worker.get_policy(), method, lambda *args, **kwargs: 1 / 0)
        pytest.raises(ZeroDivisionError, worker.sample)
        eventually(env.closing.is_set)
    assert "cannot sample again" in caplog.text
    assert "action_timeout" not in caplog.text


@old_stacks
def test_a_sampler_that_cannot_be_watched_works_and_is_warned_of(sampler, monkeypatch, caplog):
    monkeypatch.setattr(callers, "sampling_generator", lambda caller: None)
    with sampling(sampler, Rig(endless), rollout_fragment_length=4) as worker:
        assert len(rows(worker.sample())) == 4
    assert "Give the env an action_timeout" in caplog.text
