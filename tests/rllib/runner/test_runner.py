"""What the stock runner gives its users, on ExternalEnvRunner."""

import math
import queue
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import tree
from gymnasium import spaces

from safe_external_env import (
    DriverStoppedError,
    EpisodeClosedError,
    ExternalEnvRunner,
    ExternalMultiAgentEnvRunner,
    InvalidStepError,
    UnsupportedError,
)
from safe_external_env.rllib.versions import HAS_RUNNER
from testkit.clock import Call
from testkit.envs import MultiRig, Rig, endless, eventually, obs
from testkit.runners import running
from testkit.samplers import configure, rows, sampling

if not HAS_RUNNER:
    pytest.skip("this Ray is too old for ExternalEnvRunner", allow_module_level=True)

import torch
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter, NumpyToTensor
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule


class Nothing(ConnectorV2):
    """Its presence makes the runner use the pipelines."""

    def __call__(self, *, batch, **kwargs):
        return batch


PIPELINES = {"env_to_module_connector": lambda env, spaces, device: Nothing()}
by_connectors = pytest.mark.usefixtures("without_snapshots")


def both_paths(test):
    """The two ways in which the connector path runs the module."""
    return by_connectors(pytest.mark.parametrize("path", [{}, PIPELINES], ids=["direct", "pipelines"])(test))


class Spy(TorchRLModule):
    """Acts with the first number that it sees, and notes each batch."""

    def setup(self):
        self.calls, self.fault = [], None

    def _forward(self, batch, **kwargs):
        if self.fault:
            raise self.fault
        self.calls.append((batch["obs"].flatten(1).tolist(), kwargs.get("t")))
        return {"actions": batch["obs"].flatten(1)[:, 0].long() % 10}


def config(module=None, model=None, policies=None, **env_runners):
    made = configure("runner", policies=policies, mapping=policies and "p{}".format).env_runners(**env_runners)
    if module:
        made.rl_module(rl_module_spec=RLModuleSpec(module_class=module))
    return made.rl_module(model_config={"fcnet_hiddens": [16], **model}) if model else made


def serving(script=endless, *, rig=Rig, options=None, **settings):
    return sampling("runner", rig(script, **(options or {})), config(**settings))


def column(episodes, name):
    return np.concatenate([episode.get_extra_model_outputs(name) for episode in episodes])


@both_paths
def test_requests_that_wait_together_share_one_forward_pass(path):
    with serving(None, module=Spy, **path) as runner:
        env = runner.env.envs[0]
        calls = [Call(env.get_action, env.start_episode(), obs(number)) for number in range(3)]
        calls.append(Call(env.get_actions, {env.start_episode(name): obs(n) for n, name in ((7, "a"), (8, "b"))}))
        eventually(lambda: env.episode_stats().unread_steps == 5)
        sample = Call(runner.sample, num_episodes=1)
        assert [call.result() for call in calls] == [0, 1, 2, {"a": 7, "b": 8}]
        assert [len(observations) for observations, _ in runner.module.calls] == [5]
        env.end_episode("a", obs(0))
        assert [episode.custom_data for episode in sample.result()] == [{"external_episode_id": "a"}]


@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.Box(0, 10, (2,)), spaces.MultiDiscrete([2, 3])], ids=str)
@pytest.mark.parametrize("explore", [True, False])
@by_connectors
def test_standing_in_for_the_default_connectors_gives_what_they_give(space, explore):
    def sampled(path):
        given = []

        def script(env):
            with env.episode() as episode:
                while True:
                    given.append(episode.get_action(obs(1)))

        with sampling("runner", Rig(script, actions=space), config(**path).debugging(seed=0)) as runner:
            with torch.no_grad():
                runner.module.pi.net.mlp[0].bias.copy_(torch.linspace(-1, 0, runner.module.pi.net.mlp[0].out_features))
            with mock.patch.object(NumpyToTensor, "__call__", autospec=True, side_effect=NumpyToTensor.__call__) as ran:
                runner.sample(num_timesteps=1, explore=explore)
            assert ran.called == bool(path)
            given.clear()
            [episode] = runner.sample(num_timesteps=1500, explore=explore)
            if explore:
                inputs = torch.from_numpy(column([episode], "action_dist_inputs"))
                dist = runner.module.get_exploration_action_dist_cls().from_logits(inputs)
                expected = dist.logp(torch.from_numpy(episode.get_actions()))
                assert np.allclose(column([episode], "action_logp"), expected, atol=1e-4)
        columns = {name: buffer.data for name, buffer in episode.extra_model_outputs.items()}
        return {"actions": episode.get_actions(), "given": np.array(given[:1500]), **columns}

    direct, general = sampled({}), sampled(PIPELINES)
    assert {k: (v.dtype, v.shape) for k, v in direct.items()} == {k: (v.dtype, v.shape) for k, v in general.items()}
    for name in direct:
        tolerance = 0.15 * general[name].std(axis=0).max() + 1e-5  # Four standard errors.
        assert np.allclose(direct[name].mean(axis=0), general[name].mean(axis=0), atol=tolerance), name
        assert np.allclose(direct[name].std(axis=0), general[name].std(axis=0), atol=tolerance), name


@both_paths
def test_a_logged_action_is_stored_on_the_policys_scale_with_its_own_log_probability(path):
    def script(env):
        with env.episode() as episode:
            for action in (0, 2.5, 10):
                episode.log_action(obs(0), [action])
            episode.end(obs(0))

    with serving(script, options={"actions": spaces.Box(0, 10, (1,))}, **path) as runner:
        [episode] = runner.sample(num_episodes=1)
    assert episode.get_actions().tolist() == [[-1], [-0.5], [1]]
    mean, log_std = column([episode], "action_dist_inputs")[0]
    density = [
        -0.5 * ((a - mean) / math.exp(log_std)) ** 2 - log_std - math.log(2 * math.pi) / 2 for a in (-1, -0.5, 1)
    ]
    assert column([episode], "action_logp") == pytest.approx(density, abs=1e-5)


def test_a_logged_action_of_a_nested_space_is_scaled_only_where_rllib_scales():
    space = spaces.Tuple([spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(3), spaces.Box(2, 4, (1,))])

    def script(env):
        with env.episode() as episode:
            episode.log_action(obs(0), [[7], 2, [4]])
            episode.end(obs(0))

    with serving(script, options={"actions": space}) as runner:
        [episode] = runner.sample(num_episodes=1)
    assert rows([episode])[0].action == ([7], 2, [1])
    assert np.isfinite(column([episode], "action_logp")).all()


def test_random_actions_warm_up_and_are_stored_on_the_policys_scale():
    given = []

    def script(env):
        with env.episode() as episode:
            while True:
                given.append(episode.get_action(obs(0))[0])

    with serving(script, options={"actions": spaces.Box(10, 20, (1,))}) as runner:
        [episode] = runner.sample(num_timesteps=200, random_actions=True, explore=False)
        assert len(runner.sample(num_timesteps=5, explore=False)[0]) == 5
    assert np.allclose(15 + 5 * episode.get_actions()[:, 0], given[:200], atol=1e-4)
    assert np.histogram(given[:200], bins=2, range=(10, 20))[0].min() > 60


def test_data_is_strictly_on_policy():
    with serving() as runner:
        for version in (1, 2, 3):
            runner.set_state(state={"rl_module": runner.module.get_state(), "weights_seq_no": version})
            assert column(runner.sample(num_timesteps=7), "weights_seq_no").tolist() == [version] * 7


@both_paths
def test_exploration_schedules_get_the_step_count(path):
    with serving(module=Spy, **path) as runner:
        runner.sample(num_timesteps=3)
        runner.set_state(state={"num_env_steps_sampled_lifetime": 500})
        runner.sample(num_timesteps=2)
        runner.sample(num_timesteps=1, explore=False)
        assert [t for _, t in runner.module.calls] == [0, 1, 2, 500, 501, None]


@both_paths
def test_a_seed_repeats_the_actions(path):
    def actions(seed):
        with sampling("runner", Rig(endless), config(**path).debugging(seed=seed)) as runner:
            return [row.action for row in rows(runner.sample(num_timesteps=30))], runner.env.np_random.random()

    assert actions(1) == actions(1) != actions(2)


@pytest.mark.usefixtures("either_path")
def test_a_filter_sees_every_observation_once_the_last_included():
    connector = {"env_to_module_connector": lambda env, spaces, device: MeanStdFilter()}
    with serving(lambda env: [one_episode(env) for _ in range(3)], **connector) as runner:
        episodes = runner.sample(num_timesteps=4) + runner.sample(num_timesteps=5)
        [statistics] = runner._env_to_module.connectors[0]._filters.values()
        assert statistics.running_stats.n == 12
    assert all(abs(episode.get_observations()).max() < 2 for episode in episodes)


def test_a_dict_observation_is_flattened_by_its_connector():
    def script(env):
        with env.episode() as episode:
            episode.get_action({"gear": 1, "speed": [0.5]})
            episode.log_returns(1)

    space = spaces.Dict({"gear": spaces.Discrete(2), "speed": spaces.Box(0, 1, (1,))})
    connector = {"env_to_module_connector": lambda env, spaces, device: FlattenObservations()}
    with serving(script, options={"observations": space}, **connector) as runner:
        assert runner.sample(num_episodes=1)[0].get_observations().tolist() == [[0, 1, 0.5]] * 2


def test_frames_are_stacked_for_each_episode_across_cuts():
    def script(env):
        ids = [env.start_episode() for _ in range(2)]
        for t in range(1, 100):
            for number, episode_id in enumerate(ids):
                env.get_action(episode_id, [[[100 * number + t]]])

    stacking = {"env_to_module_connector": lambda env, spaces, device: FrameStackingEnvToModule(num_frames=3)}
    options = {"observations": spaces.Box(0, 1000, (1, 1, 1))}
    with serving(script, options=options, module=Spy, episode_lookback_horizon=2, **stacking) as runner:
        for _ in range(8):
            runner.sample(num_timesteps=1)
        seen = [observations[0] for observations, _ in runner.module.calls]
    assert seen[:2] + seen[6:8] == [[0, 0, 1], [0, 0, 101], [2, 3, 4], [102, 103, 104]]


@pytest.mark.parametrize("multi", [False, True])
@by_connectors
def test_recurrent_state_follows_each_episode_and_agent_across_cuts(multi):
    """Two streams see the same observations in turn, so their states must be equal step for step."""

    def script(env):
        ids = [env.start_episode() for _ in range(2)]
        for t in range(100):
            for stream in (0, 1):
                env.get_action(ids[0], {2 * stream: obs(t)}) if multi else env.get_action(ids[stream], obs(t))

    def states(fragment):
        made = config(model={"use_lstm": True, "lstm_cell_size": 4}, policies={"p"} if multi else None)
        made.multi_agent(policy_mapping_fn=lambda *_, **__: "p") if multi else None
        streams = {}
        with sampling("runner", (MultiRig if multi else Rig)(script), made.debugging(seed=0)) as runner:
            for _ in range(24 // fragment):
                for chunk in runner.sample(num_timesteps=fragment):
                    for own in chunk.agent_episodes.values() if multi else [chunk]:
                        state = tree.flatten(own.get_extra_model_outputs("state_out"))[0]
                        streams.setdefault(own.id_, []).extend(state.tolist())
        return [stream[:8] for stream in streams.values()]

    uncut = states(24)
    assert np.allclose(uncut[0], uncut[1])
    assert not np.allclose(uncut[0][1], uncut[0][2])
    assert np.allclose(states(1), uncut)


def test_callbacks_come_in_order_with_the_stock_arguments():
    events = []

    class Listener(RLlibCallback):
        def on_environment_created(self, *, env, env_context, **kwargs):
            events.append(("env", type(env.envs[0]).__name__, env_context.worker_index))

        def on_episode_created(self, *, episode, **kwargs):
            events.append(("created", episode.is_reset))

        def on_episode_start(self, *, episode, env_index, **kwargs):
            events.append(("start", len(episode), env_index))

        def on_episode_end(self, *, episode, prev_episode_chunks, metrics_logger, **kwargs):
            events.append(("end", len(episode), [len(chunk) for chunk in prev_episode_chunks]))
            metrics_logger.log_value("mine", 5, reduce="sum")

        def on_sample_end(self, *, samples, **kwargs):
            events.append(("sample", len(samples)))

    made = config().callbacks(Listener, on_episode_step=lambda episode, **_: events.append(("step", episode.t)))
    with sampling("runner", Rig(lambda env: (one_episode(env), env.closing.wait())), made) as runner:
        runner.sample(num_timesteps=2)
        runner.sample(num_timesteps=1)
        assert runner.get_metrics()["mine"].peek() == 5
    assert events == [
        *[("env", "Rig", 0), ("created", False), ("start", 0, 0), ("step", 1), ("step", 2), ("sample", 1)],
        *[("step", 3), ("end", 1, [2]), ("sample", 1)],
    ]


def one_episode(env):
    with env.episode() as episode:
        for t in range(3):
            episode.get_action(obs(t))
        episode.end(obs(3))


def test_num_episodes_gives_that_many_whole_episodes_and_keeps_the_rest():
    def script(env):
        while True:
            ids = [env.start_episode() for _ in range(3)]
            env.get_actions(dict.fromkeys(ids, obs(0)))
            for episode_id in ids:
                env.end_episode(episode_id, obs(1))

    with serving(script) as runner:
        episodes = [episode for _ in range(3) for episode in runner.sample(num_episodes=2)]
    assert Counter((len(episode), episode.is_done) for episode in episodes) == {(1, True): 6}
    assert len({episode.id_ for episode in episodes}) == 6


def test_an_endless_untrained_episode_is_not_kept():
    def script(env):
        live = env.start_episode("untrained", training_enabled=False)
        for _ in range(1050):
            env.get_action(live, obs(-1))
        endless(env)

    lengths, earlier = [], []
    made = config().callbacks(
        on_episode_step=lambda episode, **_: lengths.append(len(episode)),
        on_episode_end=lambda prev_episode_chunks, **_: earlier.append(len(prev_episode_chunks)),
    )
    with sampling("runner", Rig(script), made) as runner:
        assert [row.observation[0] for row in rows(runner.sample(num_timesteps=3))] == [0, 1, 2]
        assert (max(lengths), lengths[1048]) == (100, 49)
        runner.env.end_episode("untrained", None)
        runner.sample(num_timesteps=1)
    assert earlier == [0]


def test_sample_returns_what_it_has_before_the_timeout_and_silence_is_no_error(clock):
    env = Rig(lambda env: clock.wait(closed, None), clock=clock)
    closed = queue.SimpleQueue()
    with running(env, sample_timeout_s=60) as runner:
        sample = clock.call(runner.sample, num_timesteps=4000)
        clock.advance(59)
        assert sample.result() == []
        sample = clock.call(runner.sample, num_timesteps=4000)
        env.start_episode("slow")
        for t in range(3):
            clock.call(env.get_action, "slow", obs(t)).result()
        clock.advance(59)
        assert [row.observation[0] for row in rows(sample.result())] == [0, 1]
        sample = clock.call(runner.sample, num_timesteps=1)
        env.end_episode("slow", obs(3))
        assert [row.observation[0] for row in rows(sample.result())] == [2]
        closed.put(None)
        env.join()


def test_steps_are_delivered_before_the_drivers_error():
    def script(env):
        one_episode(env)
        raise OSError("cable")

    with serving(script) as runner:
        assert len(rows(runner.sample(num_timesteps=100))) == 3
        with pytest.raises(DriverStoppedError, match="OSError: cable"):
            runner.sample()


@pytest.mark.parametrize("realtime", [False, True])
@by_connectors
def test_a_policy_that_raises_makes_the_device_safe_and_loses_no_step(realtime):
    with serving(None, options={"realtime": realtime}, module=Spy) as runner:
        env = runner.env.envs[0]
        sample = Call(runner.sample, num_timesteps=100)
        env.start_episode("bystander")
        env.get_action(env.start_episode("a"), obs(1))
        runner.module.fault = FloatingPointError("diverged")
        with pytest.raises(EpisodeClosedError, match="FloatingPointError: diverged"):
            env.get_action("a", obs(2))
        pytest.raises(FloatingPointError, sample.result)
        eventually(lambda: env.outcomes == {"bystander": "aborted", "a": "aborted"})
        assert [row[:6] for row in rows(runner.sample(num_episodes=1))] == [(obs(1), 1, 0, obs(2), False, True)]


@both_paths
@pytest.mark.parametrize("space", [spaces.Discrete(2), spaces.Box(-1, 1, (1,))], ids=str)
def test_nan_weights_give_the_motor_no_action(path, space):
    with serving(options={"actions": space}, **path) as runner:
        runner.module.set_state({name: value * np.nan for name, value in runner.module.get_state().items()})
        with pytest.raises((ValueError, RuntimeError, InvalidStepError)):
            runner.sample()
        env = runner.env.envs[0]
    assert [(report.outcome, report.steps) for report in env.reports] == [("aborted", 0)]


def test_the_standard_metrics():
    with serving(lambda env: endless(env, 5, reward=2)) as runner:
        runner.sample(num_timesteps=7)
        runner.sample(num_timesteps=5)
        metrics = runner.get_metrics()
    names = ("num_env_steps_sampled", "num_episodes", "episode_return_mean", "episode_len_mean")
    assert [metrics[name].peek() for name in names] == [12, 2, 10, 5]


def turns(env):
    while True:
        with env.episode() as episode:
            for agent in (0, 1, 0):
                episode.get_action({agent: obs(agent)})
            episode.log_returns({0: 1, 1: -3})
            episode.end({})


def test_multi_agent_metrics_and_counting_by_agent_steps():
    made = config(policies={"p0", "p1"}).multi_agent(count_steps_by="agent_steps")
    with sampling("runner", MultiRig(turns), made) as runner:
        assert sum(episode.agent_steps() for episode in runner.sample(num_timesteps=6)) == 6
        metrics = runner.get_metrics()
    assert metrics["episode_return_mean"].peek() == -2
    assert {name: stat.peek() for name, stat in metrics["module_episode_returns_mean"].items()} == {"p0": 1, "p1": -3}
    assert {name: stat.peek() for name, stat in metrics["num_agent_steps_sampled"].items()} == {"0": 4, "1": 2}


def test_a_multi_agent_callback_can_read_the_last_action_after_a_cut():
    seen = []
    made = config(policies={"p0", "p1"}).callbacks(
        on_episode_step=lambda episode, **_: seen.append((list(episode.get_actions(-1)), episode.get_agents_to_act()))
    )
    with sampling("runner", MultiRig(turns), made) as runner:
        for _ in range(2):
            runner.sample(num_timesteps=1)
    assert seen[:3] == [([0], {1}), ([1], {0}), ([0], set())]


def test_a_connector_that_needs_the_agents_in_advance_says_so_and_then_works():
    connector = {"env_to_module_connector": lambda env, spaces, device: MeanStdFilter(multi_agent=True)}
    failing = serving(turns, rig=MultiRig, policies={"p0", "p1"}, **connector)
    with failing as runner, pytest.raises(UnsupportedError, match="possible_agents"):
        runner.sample()
    env = MultiRig(turns)
    env.possible_agents = [0, 1]
    with sampling("runner", env, config(policies={"p0", "p1"}, **connector)) as runner:
        assert len(rows(runner.sample(num_episodes=2))) == 6


@pytest.mark.parametrize(
    ("runner", "env", "made", "says"),
    [
        (ExternalEnvRunner, MultiRig, config, r"config\.multi_agent\(policies="),
        (ExternalEnvRunner, MultiRig, lambda: config(policies={"p"}), "multi-agent. Drop env_runner_cls"),
        (ExternalMultiAgentEnvRunner, Rig, lambda: config(policies={"p"}), r"Drop config\.multi_agent"),
        (ExternalEnvRunner, Rig, lambda: config(num_envs_per_env_runner=2), "num_envs_per_env_runner is not 1"),
        (ExternalEnvRunner, object, config, "serves a SafeExternalEnv"),
        (ExternalEnvRunner, lambda: Rig(actions=None), config, "action_space is None"),
    ],
)
def test_a_wrong_config_says_what_to_set(runner, env, made, says):
    with pytest.raises((UnsupportedError, ValueError), match=says):
        runner(config=made().environment(lambda context: env()))
