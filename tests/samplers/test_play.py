import contextlib

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import EnvClosedError, EpisodeClosedError, InvalidStepError, play
from testkit.envs import MultiRig, Rig, endless, obs

BOX = spaces.Box(-1, 1, (1,), np.float32)


def recording(given, observation=obs(0)):  # noqa: B008
    def script(env):
        while True:
            with contextlib.suppress(EpisodeClosedError), env.episode() as episode:
                given.append(episode.get_action(observation))
                episode.end(None)

    return script


def test_it_stops_at_so_many_episodes_and_lets_no_further_one_begin(caplog):
    env = Rig(endless)
    stats = play(env, lambda observation: observation[0], episodes=3)
    assert (stats.started, stats.ended, len(env.reports)) == (3, 3, 3)
    assert (env.is_alive(), env.closing.is_set(), caplog.text) == (False, True, "")


def test_it_returns_when_run_does_and_serves_every_feature():
    def script(env):
        ids = [env.start_episode(training_enabled=False, explore=False), env.start_episode()]
        assert env.get_actions({ids[0]: obs(1), ids[1]: obs(2)}) == {ids[0]: 1, ids[1]: 2}
        env.log_applied(ids[0], 0)
        env.log_action(ids[0], obs(3), 0)
        assert env.get_action(ids[0], obs(4), timeout=60, fallback=0) == 4
        env.end_episode(ids[0], None)

    stats = play(Rig(script, realtime=True), lambda observation: observation[0])
    assert (stats.ended, stats.aborted) == (1, 1)


@pytest.mark.parametrize("episodes", [None, 1])
def test_it_raises_what_run_raised_even_after_the_last_episode(episodes):
    def script(env):
        env.end_episode(env.start_episode(), None)
        raise OSError("cable")

    with pytest.raises(OSError, match="cable"):
        play(Rig(script), lambda observation: 0, episodes=episodes)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), ZeroDivisionError()])
def test_whatever_the_policy_raises_closes_the_env(error):
    def policy(observation):
        raise error

    env = Rig(endless)
    pytest.raises(type(error), play, env, policy)
    assert ([report.error for report in env.reports], env.is_alive()) == ([error], False)


@pytest.mark.parametrize("action", [[np.nan], [0, 0], None, "left"])
def test_a_wrong_action_reaches_no_motor(action):
    given = []
    with pytest.raises(InvalidStepError, match="action from the policy"):
        play(Rig(recording(given), actions=BOX), lambda observation: action)
    assert given == []


def test_an_action_beyond_the_bounds_is_clipped_with_a_warning(caplog):
    given = []
    play(Rig(recording(given), actions=BOX), lambda observation: 40.0, episodes=2)
    assert (given, len(caplog.records)) == ([[1], [1]], 1)


def test_several_agents_go_from_dict_to_dict():
    given, seen = [], {"x": obs(1), "y": obs(2)}
    play(MultiRig(recording(given, seen)), lambda o: {agent: o[agent][0] for agent in o}, episodes=1)
    assert given == [{"x": 1, "y": 2}]
    with pytest.raises(InvalidStepError, match=r"agents \['x', 'y'\]"):
        play(MultiRig(recording(given, seen)), lambda o: {"x": 1})


@pytest.mark.parametrize(
    ("arguments", "says"),
    [({"env": Rig}, "an instance"), ({"policy": "policy.onnx"}, "load_policy"), ({"episodes": 0}, "episodes must")],
)
def test_a_wrong_argument_is_named_before_anything_runs(arguments, says):
    with Rig() as env:
        with pytest.raises((TypeError, ValueError), match=says):
            play(**{"env": env, "policy": abs, **arguments})
        assert env.ident is None


def test_an_env_cannot_be_played_twice():
    env = Rig(endless)
    play(env, lambda observation: 0, episodes=1)
    pytest.raises(EnvClosedError, play, env, lambda observation: 1).match("Build a new env")
