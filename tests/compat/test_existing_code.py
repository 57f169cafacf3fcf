"""Habits of code that was written for upstream's class."""

import abc
import copy
import pickle
import random
import subprocess
import sys
import threading
from collections import Counter

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from ray import cloudpickle

from safe_external_env import ExternalEnv, ExternalEnvRunner, ExternalMultiAgentEnv, UnsupportedError
from safe_external_env.rllib.versions import HAS_RUNNER, UpstreamEnv, UpstreamMultiAgentEnv
from testkit import samplers
from testkit.clock import Call, own_threads
from testkit.envs import ACTIONS, OBSERVATIONS, MultiRig, Rig, endless, obs, waiting_steps
from testkit.samplers import configure, rows, sampling

each_sampler = pytest.mark.parametrize("sampler", samplers.ALL)
each_concurrent_sampler = pytest.mark.parametrize("sampler", samplers.CONCURRENT)
OWNED = [
    "episode",
    "episodes",
    "episode_id",
    "config",
    "env",
    "agents",
    "state",
    "steps",
    "reward",
    "info",
    "queue",
    "thread",
    "seed",
    "close",
    "_config",
    "_reset",
    "_action_space",
    "_observation_space",
    "_wait_for_action",
]


@pytest.mark.parametrize(
    ("ours", "upstream"), [(ExternalEnv, UpstreamEnv), (ExternalMultiAgentEnv, UpstreamMultiAgentEnv)]
)
def test_the_limit_may_be_passed_by_position(ours, upstream):
    with ours(ACTIONS, OBSERVATIONS, 1) as env:
        env.start_episode()
        with pytest.raises(AssertionError, match="Too many concurrent episodes"):
            env.start_episode()
        assert isinstance(env, upstream)


@each_sampler
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_subclass_may_own_common_names(sampler, when):
    mine = {name: object() for name in OWNED}

    class Owner(ExternalEnv):
        def __init__(self):
            if when == "after":
                super().__init__(ACTIONS, OBSERVATIONS)
            for name, value in mine.items():
                setattr(self, name, value)
            if when == "before":
                super().__init__(ACTIONS, OBSERVATIONS)

        def run(self):
            while True:
                episode_id = self.start_episode()
                self.get_action(episode_id, obs(0))
                self.end_episode(episode_id, obs(1))

    env = Owner()
    with sampling(sampler, env, rollout_fragment_length=4) as worker:
        assert len(rows(worker.sample())) == 4
        worker.stop()
        assert not env.is_alive()
    assert all(getattr(env, name) is value for name, value in mine.items())


def test_a_subclass_may_own_a_stop_flag_though_thread_has_a_method_of_that_name():
    before, env = own_threads(), Rig(endless)
    env._stop = threading.Event()
    env.reset()
    env.close()
    assert (own_threads() - before, env.episode_stats().aborted) == (set(), 1)
    del env._stop


def test_the_library_keeps_its_state_under_one_name():
    env = ExternalEnv(ACTIONS, OBSERVATIONS)
    added = vars(env).keys() - vars(threading.Thread()).keys()
    assert added == {"action_space", "observation_space", "metadata", "_safe_external_env"}


def test_an_episode_goes_through_overrides_that_know_only_upstreams_arguments():
    calls = []

    class Overrides(Rig):
        def start_episode(self, episode_id=None, training_enabled=True):
            calls.append("start")
            return super().start_episode(episode_id=episode_id, training_enabled=training_enabled)

        def get_action(self, episode_id, observation):
            calls.append("get")
            return super().get_action(episode_id=episode_id, observation=observation)

        def log_action(self, episode_id, observation, action):
            calls.append("log")
            super().log_action(episode_id=episode_id, observation=observation, action=action)

        def log_returns(self, episode_id, reward, info=None):
            calls.append("returns")
            super().log_returns(episode_id=episode_id, reward=reward, info=info)

        def end_episode(self, episode_id, observation):
            calls.append("end")
            super().end_episode(episode_id=episode_id, observation=observation)

    with Overrides(max_concurrent=1, on_limit="wait") as env:
        with env.episode() as episode:
            with pytest.raises(AssertionError, match="Too many"), env.episode(timeout=0):
                pass
            pytest.raises(ValueError, episode.get_action, "bad")
            episode.log_action(obs(0), 1)
            episode.log_returns(1)
            episode.end(obs(1), truncated=True)
        assert waiting_steps(env)[-1].turns["agent0"].truncated
    assert calls == ["start", "start", "get", "log", "returns", "end"]


def test_the_multi_agent_class_takes_upstreams_keywords():
    with MultiRig() as env:
        episode_id = env.start_episode(episode_id="a", training_enabled=True)
        env.log_action(episode_id=episode_id, observation_dict={1: obs(0)}, action_dict={1: 2})
        env.log_returns(episode_id=episode_id, reward_dict={1: 3}, info_dict={1: {}}, multiagent_done_dict={1: True})
        assert env.get_action(episode_id=episode_id, observation_dict={1: obs(1)}) == {}
        env.end_episode(episode_id=episode_id, observation_dict={})
        assert waiting_steps(env)[-1].turns[1].reward == 3


@pytest.mark.parametrize("order", [1, -1])
def test_a_single_agent_subclass_mixes_into_a_multi_agent_one(order):
    class Single(ExternalEnv):
        def __init__(self):
            ExternalEnv.__init__(self, ACTIONS, OBSERVATIONS)

    class Multi(*(Single, ExternalMultiAgentEnv)[::order]):
        def __init__(self):
            ExternalMultiAgentEnv.__init__(self, ACTIONS, OBSERVATIONS)
            Single.__init__(self)

    with Multi() as env:
        env.log_action(env.start_episode(), {"x": obs(0)}, {"x": 1})
        assert list(waiting_steps(env)[0].turns) == ["x"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_subclass_may_also_inherit_a_gymnasium_env(order):
    class Bare(*(gymnasium.Env, ExternalEnv)[::order], abc.ABC):
        def run(self):
            endless(self)

    class Simulator(gymnasium.Env):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return "the simulator's", {}

    class Mixed(*(Simulator, ExternalEnv)[::order]):
        pass

    with Bare(ACTIONS, OBSERVATIONS) as env:
        assert env.reset()[0].tolist() == obs(0)
    with Mixed(ACTIONS, OBSERVATIONS) as env:
        assert env.reset(seed=1)[0] == "the simulator's"
        assert env.ident is None


@pytest.mark.skipif(samplers.RAY < (2, 3), reason="this Ray takes no Gymnasium wrapper")
@each_sampler
def test_an_env_that_also_has_gymnasiums_methods_is_served_through_run_unless_it_is_wrapped(sampler):
    class World(gymnasium.Env):
        def reset(self, *, seed=None, options=None):
            return OBSERVATIONS.sample(), {}

        def step(self, action):
            return OBSERVATIONS.sample(), 7.0, False, False, {}

    class Both(World, ExternalEnv):
        run = endless

    def rewards(**options):
        with sampling(sampler, Both(ACTIONS, OBSERVATIONS), rollout_fragment_length=4, **options) as worker:
            return {row.reward for row in rows(worker.sample())}

    assert rewards(wrap=lambda env: gymnasium.wrappers.TimeLimit(env, 3)) == {7}
    if sampler in samplers.CONCURRENT:
        assert rewards() == {1}


@each_sampler
def test_a_driver_that_starts_itself_runs_once(sampler):
    runs = []
    env = Rig(lambda env: (runs.append(threading.current_thread()), endless(env)))
    env.start()
    env.start()
    with sampling(sampler, env, rollout_fragment_length=4) as worker:
        worker.sample()
    assert runs == [env]


@each_sampler
def test_each_call_may_come_from_another_short_lived_thread(sampler):
    def script(env):
        while True:
            episode_id = Call(env.start_episode).result()
            for t in range(3):
                Call(env.get_action, episode_id, obs(t)).result()
                Call(env.log_returns, episode_id, 1).result()
            Call(env.end_episode, episode_id, obs(3)).result()

    with sampling(sampler, Rig(script), rollout_fragment_length=3, batch_mode="complete_episodes") as worker:
        assert [(row.reward, row.terminated) for row in rows(worker.sample())] == [(1, False), (1, False), (1, True)]


@each_concurrent_sampler
def test_ten_thousand_named_episodes_are_stepped_in_random_order(sampler):
    def script(env):
        chance = random.Random(0)
        for number in range(10_000):
            env.start_episode(f"user-{number}")
        for number in chance.sample(range(10_000), 10_000):
            env.get_action(f"user-{number}", obs(number))
            env.log_returns(f"user-{number}", number)
            env.end_episode(f"user-{number}", None)

    with sampling(sampler, Rig(script), rollout_fragment_length=100) as worker:
        batch = rows(worker.sample())
    assert Counter(row.reward == row.observation[0] for row in batch) == {True: 100}


@each_concurrent_sampler
def test_both_spaces_may_be_none_when_the_config_has_them(sampler):
    declared = Rig()
    config = configure(sampler, rollout_fragment_length=4)
    config.environment(observation_space=declared.observation_space, action_space=declared.action_space)

    def script(env):
        while True:
            with env.episode() as episode:
                episode.get_action(np.zeros(3, np.float32))
                episode.end(None)

    with sampling(sampler, Rig(script, observations=None, actions=None), config) as worker:
        assert len(rows(worker.sample())) == 4


@each_sampler
def test_actions_have_the_spaces_types(sampler):
    space = spaces.Dict({"gear": spaces.Discrete(3), "wheels": spaces.Tuple([spaces.Box(0, 10, (2,), np.float32)])})
    actions = []

    def script(env):
        with env.episode() as episode:
            while True:
                actions.append(episode.get_action(obs(0)))

    with sampling(sampler, Rig(script, actions=space), rollout_fragment_length=4) as worker:
        worker.sample()
    assert (type(actions[0]["gear"]), type(actions[0]["wheels"])) == (np.int64, tuple)
    assert actions[0]["wheels"][0].dtype == np.float32
    assert all(space.contains(action) for action in actions)


@each_concurrent_sampler
def test_a_logged_action_outside_its_space_is_stored(sampler):
    def script(env):
        with env.episode() as episode:
            while True:
                episode.log_action(obs(0), [3.0])

    with sampling(sampler, Rig(script, actions=spaces.Box(-1, 1, (1,))), rollout_fragment_length=2) as worker:
        assert rows(worker.sample())[0].action == [3.0]


@each_concurrent_sampler
def test_each_agent_may_have_its_own_spaces(sampler):
    from ray.rllib.policy.policy import PolicySpec

    def script(env):
        while True:
            with env.episode() as episode:
                assert episode.get_action({0: obs(0), 1: [0.5]})[1].shape == (2,)
                episode.log_returns({0: 1, 1: 2}, None, {0: True, 1: True})
                episode.end({})

    actions = {0: ACTIONS, 1: spaces.Box(-1, 1, (2,))}
    env = MultiRig(script, actions=actions, observations={0: OBSERVATIONS, 1: spaces.Box(0, 1, (1,))})
    policies = {f"p{a}": PolicySpec(None, env.observation_space[a], env.action_space[a]) for a in (0, 1)}
    policies = set(policies) if sampler == "runner" else policies
    with sampling(sampler, env, policies=policies, mapping="p{}".format, rollout_fragment_length=1) as worker:
        batch = rows(worker.sample())
    assert sorted((row.reward, len(row.observation)) for row in batch) == [(1, 3), (2, 1)]


def test_upstreams_private_tables_give_true_answers():
    with Rig() as env:
        env.start_episode("a"), env.start_episode("b")
        env.end_episode("a", None)
        assert ("a" in env._episodes, "b" in env._episodes, len(env._episodes)) == (False, True, 1)
        assert ("a" in env._finished, "b" in env._finished) == (True, False)


@pytest.mark.parametrize(
    "init",
    [
        lambda self: UpstreamEnv.__init__(self, ACTIONS, OBSERVATIONS, max_concurrent=1),
        lambda self: UpstreamMultiAgentEnv.__init__(self, ACTIONS, OBSERVATIONS),
        lambda self: None,
        lambda self: self.start_episode(),
    ],
)
def test_a_wrong_or_missing_init_says_which_line_to_change(init):
    wrong = type(ExternalEnv)("Wrong", (ExternalMultiAgentEnv,), {"__init__": init})
    with pytest.raises(TypeError, match=r"Wrong.__init__ has not called.*from safe_external_env import ExternalEnv"):
        wrong()


@pytest.mark.parametrize("copier", [pickle.dumps, cloudpickle.dumps, copy.deepcopy])
def test_an_env_cannot_be_pickled_and_says_what_to_do(copier):
    with pytest.raises(TypeError, match="Build the env inside the creator"):
        copier(Rig())


@pytest.mark.parametrize("base", [ExternalEnv, ExternalMultiAgentEnv])
def test_a_class_in_place_of_self_says_to_pass_self(base):
    pytest.raises(TypeError, base.__init__, base, ACTIONS, OBSERVATIONS).match("Pass self")


def test_a_class_with_its_own_close_travels_to_a_worker_by_value():
    class Local(ExternalEnv):
        closes = 0

        def close(self):
            self.closes += 1

    env = pickle.loads(cloudpickle.dumps(Local))(ACTIONS, OBSERVATIONS)
    env.start_episode()
    env.close(), env.close()
    assert (env.closes, env.episode_stats().aborted) == (1, 1)


def test_importing_the_package_starts_nothing():
    check = (
        "import ray.rllib, signal, threading; state = lambda: (threading.enumerate(), signal.getsignal(15)); "
        "before = state(); import safe_external_env; assert state() == before and not ray.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", check], check=True, timeout=100)


@pytest.mark.skipif(HAS_RUNNER, reason="this Ray has what the runner needs")
def test_the_runner_says_when_ray_is_too_old():
    with pytest.raises(UnsupportedError, match=r"needs Ray 2\.\d+ or later.*drop env_runner_cls"):
        ExternalEnvRunner(config=None)
