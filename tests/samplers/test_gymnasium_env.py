import contextlib
import threading
from collections import OrderedDict
from unittest.mock import Mock

import gymnasium
import numpy as np
import pytest

from safe_external_env import DriverStoppedError, EnvClosedError, EpisodeClosedError, InvalidStepError, UnsupportedError
from safe_external_env.rllib import versions
from safe_external_env.rllib.versions import HAS_RUNNER, RAY
from safe_external_env.samplers.interface import EnvHandle
from testkit.clock import Call
from testkit.drivers import Gearbox
from testkit.envs import OBSERVATIONS, MultiRig, Rig, endless, eventually, obs
from testkit.samplers import built, configure, mean_return, needs_face, rows, sampling

pytestmark = [needs_face] if RAY else []  # With no Ray, the face still serves any other Gymnasium trainer.
RUNNER = "let the library's runner serve"
WAY_OUT = RUNNER if HAS_RUNNER or not RAY else r"config\.api_stack\("
needs_gymnasium_1 = pytest.mark.skipif(
    gymnasium.__version__.startswith("0."), reason="before 1.0, wrappers have other names and vector envs reset sooner"
)


def persistent(env):
    while True:
        try:
            endless(env)
        except EpisodeClosedError as error:
            env.last_error = error


@needs_gymnasium_1
def test_gymnasiums_wrappers_work():
    rig = Rig(persistent)
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.wrappers.TimeLimit(rig, 3))
    env = gymnasium.wrappers.FrameStackObservation(env, 2)
    for _ in range(2):
        assert env.reset()[0][:, 0].tolist() == [0, 0]
        observation, _, _, truncated, info = [env.step(0) for _ in range(3)][-1]
        assert (observation[:, 0].tolist(), truncated, info["episode"]["r"]) == ([2, 3], True, 3)
    env.close()
    assert [(report.outcome, report.steps) for report in rig.reports] == [("aborted", 3)] * 2
    assert "the trainer called reset() in mid-episode" in str(rig.last_error)


@needs_gymnasium_1
def test_a_vector_env_steps_two_rigs_and_resets_each_by_itself(monkeypatch):
    monkeypatch.setattr(gymnasium.Env, "metadata", {"render_modes": []})  # Other tests' native envs write to it.
    envs = gymnasium.vector.SyncVectorEnv([lambda n=n: Rig(lambda env: endless(env, n)) for n in (2, 3)])
    envs.reset(seed=0)
    steps = [envs.step(np.array([1, 2])) for _ in range(5)]
    envs.close()
    assert [step[0][:, 0].tolist() for step in steps] == [[1, 1], [2, 2], [0, 3], [1, 0], [2, 1]]
    assert [step[2].tolist() for step in steps] == [[0, 0], [1, 0], [0, 1], [0, 0], [1, 0]]
    assert "autoreset_mode" not in gymnasium.Env.metadata


def test_a_second_reset_before_any_action_closes_nothing():
    with Rig(endless) as env:
        assert env.reset()[0].tolist() == env.reset()[0].tolist()
        assert env.episode_stats().started == env.episode_stats().open == 1


def test_the_seed_reaches_the_driver_before_it_starts():
    def script(env):
        env.get_action(env.start_episode(), obs(env.np_random.integers(10**5)))

    with Rig(script) as one, Rig(script) as two:
        assert one.reset(seed=5)[0][0] == two.reset(seed=5)[0][0]


@pytest.mark.parametrize(("clips", "expected"), [(False, 2e6), (True, 1e6)])
def test_an_overshoot_is_clipped_only_for_a_ray_that_would_raise(monkeypatch, clips, expected):
    monkeypatch.setattr(versions, "RUNNER_CHECKS_BOUNDS", clips)
    with Rig(lambda env: env.get_action(env.start_episode(), obs(2e6))) as env:
        assert env.reset()[0][0] == expected


def test_a_step_needs_a_reset():
    with Rig(lambda env: endless(env, 1)) as env:
        pytest.raises(gymnasium.error.ResetNeeded, env.step, 0)
        env.reset()
        assert env.step(0)[2]
        pytest.raises(gymnasium.error.ResetNeeded, env.step, 0)


def test_an_episode_that_times_out_while_the_trainer_is_away_is_truncated(clock):
    with Rig(clock=clock, action_timeout=1) as env:
        call = clock.call(env.get_action, env.start_episode(), obs(4))
        env.reset()
        eventually(lambda: call in clock._waits)
        clock._now += 1  # Not advance(), which would wait for run() to block on this clock.
        pytest.raises(TimeoutError, call.result)
        observation, *rest = env.step(0)
        assert (observation[0], rest) == (4, [0, False, True, {"observation_repeated": True, "action_applied": False}])


def test_an_action_that_the_driver_got_before_an_abort_is_not_marked():
    def script(env):
        with env.episode() as episode:
            episode.get_action(obs(0))

    with Rig(script) as env:
        env.reset()
        assert env.step(0)[3:] == (True, {"observation_repeated": True})


@needs_face
def test_any_info_passes_through_rllibs_vector_env():
    loop = OrderedDict()
    loop["again"] = loop

    def script(env):
        with env.episode() as episode:
            episode.get_action(obs(0))
            episode.log_returns(1, {"joints": {0: 1.5, 1: {None: 2**100}}, "serial": -(2**127), "loop": loop})
            episode.end(obs(1))
        env.closing.wait()

    with sampling("face", Rig(script)) as runner:
        [row] = rows(runner.sample(num_timesteps=1))
    assert row.info == {"joints": {"0": 1.5, "1": {"None": 2**100}}, "serial": -(2**127), "loop": {"again": "..."}}


@needs_face
@pytest.mark.parametrize("start", [0, 1])
def test_the_migration_pages_two_ways_to_flatten_give_rllib_an_observation_that_it_can_read(start):
    from ray.rllib.connectors.env_to_module import FlattenObservations

    def script(env):
        with env.episode() as episode:
            for _ in range(3):
                episode.get_action({"gear": start + 2, "speed": obs(7)})

    space = gymnasium.spaces.Dict(gear=gymnasium.spaces.Discrete(3, start=start), speed=OBSERVATIONS)
    config, wrap = configure("face"), gymnasium.wrappers.FlattenObservation if start else gymnasium.Wrapper
    if not start:
        config.env_runners(env_to_module_connector=lambda *args, **kwargs: FlattenObservations())
    with sampling("face", Rig(script, observations=space), config, wrap) as runner:
        assert rows(runner.sample(num_timesteps=1))[0].observation == [0, 0, 1, 7, 0, 0]


GEARS = gymnasium.spaces.Discrete(3, start=-1)


def shifting_gears(env):
    env.gears = set()
    while True:
        with contextlib.suppress(EpisodeClosedError), env.episode() as episode:
            env.gears.update(episode.get_action(obs(0)) for _ in range(10))
            episode.end(obs(0))


def test_a_trainer_other_than_rllib_passes_members_of_a_space_with_a_start():
    rig = Rig(shifting_gears, actions=GEARS)
    envs = gymnasium.vector.SyncVectorEnv([lambda: gymnasium.wrappers.RecordEpisodeStatistics(rig)])
    envs.reset()
    for gear in [-1, 1] * 5:
        envs.step(np.array([gear]))
    envs.close()
    assert rig.gears == {-1, 1}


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


@needs_face
def test_a_wrapper_that_shifts_for_rllib_and_rllibs_random_actions_are_not_shifted_again():
    class Shift(gymnasium.ActionWrapper):
        action_space = gymnasium.spaces.Discrete(3)

        def action(self, action):
            return action - 1

    for wrap, options in ((Shift, {}), (gymnasium.Wrapper, {"random_actions": True})):
        rig = Rig(shifting_gears, actions=GEARS)
        with sampling("face", rig, wrap=wrap) as runner:
            runner.sample(num_timesteps=100, **options)
        assert rig.gears == {-1, 0, 1}


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_a_remote_runner_steps_the_env_in_a_process_of_gymnasiums():
    config = configure("face", Gearbox, runners=1, sample_timeout_s=40)
    if not hasattr(config, "gym_env_vectorize_mode"):
        pytest.skip("this Ray has no choice of vector env")
    config.gym_env_vectorize_mode = gymnasium.VectorizeMode.ASYNC
    with built(config) as algorithm:
        assert mean_return(algorithm.train()) == 5


def test_ctrl_c_in_a_step_aborts_the_episode_at_once(monkeypatch):
    with Rig(persistent) as env:
        env.reset()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(EnvHandle, "take", Mock(side_effect=KeyboardInterrupt))
            env.step(0)
        eventually(lambda: env.reports)
        assert isinstance(env.reports[0].error, KeyboardInterrupt)
        assert env.reset()[0][0] == 0


def test_nan_from_the_policy_stops_the_motor_and_never_reaches_it():
    with Rig(persistent, actions=gymnasium.spaces.Box(-1, 1, (1,))) as env:
        env.reset()
        with pytest.raises(InvalidStepError, match="action from the policy"):
            env.step(np.array([np.nan], np.float32))
        env.reset()
        assert [(report.outcome, report.steps) for report in env.reports] == [("aborted", 0)]


def second_episode(env):
    env.get_action(env.start_episode(), obs(0))
    env.get_action(env.start_episode(), obs(0))


@pytest.mark.parametrize(
    "script",
    [
        second_episode,
        lambda env: env.get_actions({env.start_episode(): obs(0) for _ in range(2)}),
        lambda env: env.log_action(env.start_episode(), obs(0), 1),
        lambda env: env.start_episode(training_enabled=False),
    ],
)
def test_what_it_cannot_do_raises_in_the_driver_and_reaches_the_trainer(script):
    with Rig(script) as env, pytest.raises(DriverStoppedError, match=WAY_OUT) as stopped:
        env.reset()
        env.step(0)
        env.reset()
    assert isinstance(stopped.value.__cause__, UnsupportedError)


def test_a_driver_that_was_started_early_is_refused_and_not_left_blocked():
    env = Rig()
    calls = [Call(env.get_action, env.start_episode(), obs(0)) for _ in range(2)]
    eventually(lambda: env.episode_stats().unread_steps == 2)
    with pytest.raises(UnsupportedError, match=WAY_OUT):
        env.reset()
    for call in calls:
        pytest.raises(EnvClosedError, call.result)
    pytest.raises(EnvClosedError, env.reset)


class OwnReset(Rig):
    def reset(self):
        raise AssertionError("this would have moved the hardware")


class OwnStep(Rig):
    def step(self, action):
        raise AssertionError("this would have moved the hardware")


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (OwnReset, "a `reset` of its own"),
        (OwnStep, "a `step` of its own"),
        (MultiRig, "is multi-agent"),
        (lambda: Rig(realtime=True), "realtime=True"),
        (lambda: Rig(observations=None, actions=None), "two spaces"),
    ],
)
@needs_face
def test_what_it_cannot_serve_is_refused_when_the_runner_is_built(make, says):
    env = make()
    way_out = RUNNER if "realtime" in says else WAY_OUT  # The old API stack also makes the driver wait.
    with pytest.raises(UnsupportedError, match=f"(?s){says}.*{way_out}"), sampling("face", env):
        pass
    assert not threading.Thread.is_alive(env)


@pytest.mark.parametrize("kind", [OwnReset, OwnStep])
def test_a_vector_env_does_not_call_a_subclasses_own_helper(kind):
    envs = gymnasium.vector.SyncVectorEnv([kind])
    with pytest.raises(UnsupportedError, match=WAY_OUT):
        envs.reset()
    envs.close()
