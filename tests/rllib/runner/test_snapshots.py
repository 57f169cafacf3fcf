"""Actions from a snapshot in the driver's thread, beside those from the connectors."""

import asyncio
import contextlib
import logging
import os
import threading
import time

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env.rllib.versions import HAS_RUNNER

if not HAS_RUNNER:
    pytest.skip("this Ray is too old for snapshots", allow_module_level=True)
pytest.importorskip("onnxscript")

import psutil
import torch
import tree
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from scipy import stats

from safe_external_env import EpisodeClosedError, SafeExternalEnv
from safe_external_env.policies.network import Network
from safe_external_env.rllib.runner import snapshots
from safe_external_env.samplers.interface import handle_of
from testkit.clock import Call
from testkit.envs import MultiRig, Rig, endless, eventually, obs
from testkit.policies import MIXED, TORQUE, VECTOR, assert_same, fix_the_outputs
from testkit.runners import column, config_for, for_agents, play_episode, report, running
from testkit.samplers import built, configure

pytestmark = pytest.mark.usefixtures("with_snapshots")
slow = pytest.mark.slow
LSTM = {"fcnet_hiddens": [16], "use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4}
FILTER = {"_env_to_module_connector": lambda env, spaces, device: MeanStdFilter()}
SHIFTED = spaces.Dict({"pump": TORQUE, "gear": spaces.Discrete(3, start=-1)})
CONNECTORS = {"use_snapshots": False}


@contextlib.contextmanager
def serving(script, actions=TORQUE, observations=VECTOR, realtime=False, model=None, attributes=None, **settings):
    env = Rig(script, actions=actions, observations=observations, realtime=realtime)
    module = settings.pop("module", None)
    config = config_for(env, seed=0, **settings)
    if model:
        config.rl_module(model_config=model)
    if module:
        config.rl_module(rl_module_spec=RLModuleSpec(module))
    with running(env, config, attributes=attributes) as runner:
        yield runner


def paths(runner):
    own = report(runner)["external_env"]
    return own["actions_from_snapshot"], own["actions_from_connectors"], list(own.get("no_snapshot", ()))


def fill_weights(runner, value, version):
    weights = {name: np.full_like(own, value) for name, own in runner.module.get_state().items()}
    runner.set_state({"rl_module": weights, "weights_seq_no": version})


def logp_of_learner(runner, episode):
    """From the stored observations and state, through PyTorch."""
    module = runner.module
    batch = {"obs": torch.from_numpy(episode.get_observations(slice(0, len(episode))))}
    if module.is_stateful():
        state = module.get_initial_state()
        if episode.t_started:
            state = episode.get_extra_model_outputs("state_out", -1, neg_index_as_lookback=True)
        batch = {"obs": batch["obs"][None], "state_in": tree.map_structure(lambda s: torch.as_tensor(s)[None], state)}
    inputs = module.forward_inference(batch)["action_dist_inputs"]
    distribution = module.get_train_action_dist_cls().from_logits(inputs[0] if module.is_stateful() else inputs)
    return distribution.logp(tree.map_structure(torch.from_numpy, episode.get_actions())).numpy(force=True)


CASES = {
    "PPO": {},
    "PPO, LSTM": {"model": LSTM},
    "PPO, nested": {"observations": MIXED, "actions": SHIFTED},
    "SAC": {"algorithm": SACConfig},
    "DQN": {"algorithm": DQNConfig, "actions": spaces.Discrete(5), "epsilon": 0.4},
    "APPO": {"algorithm": APPOConfig, "actions": spaces.MultiDiscrete([2, 3])},
}
every_case = pytest.mark.parametrize(
    "case", [pytest.param(c, marks=slow) if c in ("APPO", "PPO, nested") else c for c in CASES]
)


def both_paths(case, script_for, *sizes, **settings):
    """For each path: the runner's batches, and the actions that the driver got."""
    results = []
    for attributes in ({}, CONNECTORS):
        given = []
        with serving(script_for(given), attributes=attributes, **CASES[case], **settings) as runner:
            chunks = [chunk for size in sizes for chunk in runner.sample(num_timesteps=size)]
            inline, _, reasons = paths(runner)
            assert (inline, reasons) == (0, ["turned_off"]) if attributes else inline > sum(sizes) / 2
            for chunk in chunks if case != "DQN" else ():
                assert_same(column([chunk], "action_logp"), logp_of_learner(runner, chunk), 1e-4)
        results.append((chunks, given[: sum(sizes)]))
    return results


def contents(chunk):
    columns = {name: buffer.data for name, buffer in chunk.extra_model_outputs.items()}
    data = {name: getattr(chunk, name).data for name in ("observations", "actions", "rewards")}
    return {**columns, **data, "flags": np.array([chunk.t_started, chunk.t, chunk.is_terminated, chunk.is_truncated])}


@every_case
def test_both_paths_store_the_same_rows_with_logged_and_applied_actions_among_them(case):
    def script_for(given):
        def script(env):
            observations, actions = env.observation_space, env.action_space
            observations.seed(0), actions.seed(0)
            while True:
                with env.episode(explore=False) as episode:
                    for t in range(17):
                        if t == 11:
                            episode.log_action(observations.sample(), actions.sample())
                        else:
                            given.append(episode.get_action(observations.sample()))
                        if t in (0, 5, 16):
                            episode.log_applied(actions.sample())
                        episode.log_returns(t, {"t": t})
                    episode.end(observations.sample(), truncated=True)

        return script

    (ours, got), (real, expected) = both_paths(case, script_for, 25, 10, 16, 30)
    assert len(ours) == len(real)
    assert_same(got[:70], expected[:70], 1e-4)
    for one, other in zip(ours, real):
        assert_same(contents(one), contents(other), 1e-3 if case == "SAC" else 1e-4)  # Its inverse is steep.
        assert tree.map_structure(np.result_type, contents(one)) == tree.map_structure(np.result_type, contents(other))
        assert [info.get("t") for info in one.get_infos()] == [info.get("t") for info in other.get_infos()]
        assert (one.observation_space, one.action_space) == (other.observation_space, other.action_space)


@every_case
def test_both_paths_draw_from_the_same_distribution(case):
    def script_for(given):
        def script(env):
            env.observation_space.seed(0)
            observation = env.observation_space.sample()
            while True:
                ids = [env.start_episode() for _ in range(50)]
                for _ in range(4):
                    given.extend(env.get_actions(dict.fromkeys(ids, observation)).values())
                for episode_id in ids:
                    env.end_episode(episode_id, observation)

        return script

    ours, real = (
        np.array([np.concatenate([np.ravel(leaf) for leaf in tree.flatten(action)]) for action in given])
        for _, given in both_paths(case, script_for, 1000)
    )
    for one, other in zip(ours.T, real.T):
        assert one.std() > 0
        assert stats.ks_2samp(one, other).pvalue > 1e-3


def test_the_callers_thread_computes_and_waits_for_the_next_weights_at_the_end_of_a_batch(monkeypatch):
    threads, run = [], Network.__call__
    with serving(lambda env: endless(env, 7)) as runner:
        runner.sample(num_timesteps=0)
        monkeypatch.setattr(Network, "__call__", lambda *a: threads.append(threading.current_thread()) or run(*a))
        for version, size in enumerate((30, 5, 14, 600), 1):
            fill_weights(runner, version / 100, version)
            chunks = runner.sample(num_timesteps=size)
            assert column(chunks, "weights_seq_no").tolist() == [version] * size
        assert threads.count(runner.env.envs[0]) > 640


def test_whole_episodes_are_played_by_one_version_and_a_pausing_driver_holds_up_no_batch():
    more = threading.Semaphore(0)

    def script(env):
        while more.acquire(timeout=60) and not env.closing.is_set():
            play_episode(env, 6)

    with serving(script) as runner:
        for version, episodes in ((1, 2), (2, 3), (3, 0)):
            fill_weights(runner, version / 100, version)
            more.release(episodes + (version == 1) - (version == 2) or 1)
            chunks = runner.sample(num_episodes=episodes) if episodes else runner.sample(num_timesteps=6)
            assert column(chunks, "weights_seq_no").tolist() == [version] * 6 * (episodes or 1)
        assert paths(runner)[0] >= 30
        runner.env.envs[0].closing.set()
        more.release()


def test_a_steps_weights_are_never_half_old_and_half_new():
    """With all weights at one number, a mixture of two versions gives an output that neither gives."""

    def script(env):
        with env.episode() as episode:
            while True:
                episode.get_action(obs(1))

    with serving(script, realtime=True, attributes={"max_backlog_steps": 10**6}) as runner:
        outputs, chunks = {}, []
        for version in range(1, 41):
            fill_weights(runner, version / 200, version)
            outputs[version] = runner.module.forward_inference({"obs": torch.tensor([obs(1.0)])})["action_dist_inputs"]
            chunks += runner.sample(num_timesteps=20)
        assert paths(runner)[0] > 700
    versions = column(chunks, "weights_seq_no")
    assert len(set(versions)) > 5
    assert (np.diff(versions) >= 0).all()
    assert_same(column(chunks, "action_dist_inputs"), np.concatenate([outputs[version] for version in versions]))


def test_in_real_time_actions_come_while_the_runner_is_busy():
    with serving(None, realtime=True) as runner, runner._between_steps():
        play_episode(runner.env.envs[0], 50)
        assert runner.env.episode_stats().unread_steps == 51


def test_a_late_snapshot_gives_way_to_the_fallback_and_keeps_its_state(monkeypatch):
    run, stall = Network.__call__, []
    monkeypatch.setattr(Network, "__call__", lambda *a: (stall and time.sleep(stall.pop()), run(*a))[1])
    with serving(None, realtime=True, model=LSTM) as runner:
        with runner.env.envs[0].episode() as episode:
            episode.get_action(obs(0))
            stall.append(0.25)
            assert episode.get_action(obs(1), timeout=0.2, fallback=[5, 1]).tolist() == [5, 1]
            for t in range(2, 6):  # After that, so tight a timeout is left to the sampler.
                episode.get_action(obs(t), **({"timeout": 1.0, "fallback": [0, 0]} if t == 3 else {}))
            episode.end(obs(6))
        [chunk] = runner.sample(num_timesteps=6)
        assert paths(runner)[:2] == (5, 1)
        assert (chunk.get_actions(1).tolist(), chunk.get_infos(2)["fallback"]) == ([0, 0.5], True)
        assert_same(column([chunk], "action_logp"), logp_of_learner(runner, chunk), 1e-4)


def test_a_loop_of_asyncio_never_runs_the_network(monkeypatch):
    async def drive(env):
        async with env.episode() as episode:
            for t in range(5):
                await episode.get_action(obs(t))
            await episode.end(obs(5))

    with serving(None, realtime=True) as runner:
        monkeypatch.setattr(Network, "__call__", None)
        asyncio.run(drive(runner.env.envs[0]))
        monkeypatch.undo()
        assert sum(map(len, runner.sample(num_timesteps=5))) == 5
        assert paths(runner) == (0, 5, [])


def test_the_filter_learns_as_it_does_behind_the_connectors():
    def script(env):
        random = np.random.default_rng(0)
        while True:
            with env.episode() as episode:
                for _ in range(40):
                    episode.get_action(random.normal([20, 0, -5], [3, 0.01, 1]))
                episode.end(random.normal([20, 0, -5], [3, 0.01, 1]))

    results = []
    for attributes in ({}, CONNECTORS):
        with serving(script, attributes=attributes, **FILTER) as runner:
            chunks = runner.sample(num_timesteps=30) + runner.sample(num_timesteps=100)
            assert (paths(runner)[0] > 120) == (not attributes)
            [own] = runner._env_to_module.connectors[0]._filters.values()
            results.append(([chunk.get_observations() for chunk in chunks], vars(own.running_stats)))
            for chunk in chunks:
                assert_same(column([chunk], "action_logp"), logp_of_learner(runner, chunk), 1e-4)
    (ours, our_statistics), (real, statistics) = results
    assert_same(our_statistics, statistics, 1e-8)
    assert_same(ours[:2], real[:2])
    assert_same(ours[2:], real[2:], 0.2)  # Until the next batch, the snapshot lacks each episode's last observation.


class Constant(SafeExternalEnv):
    def __init__(self, config):
        self.reading = obs(10 * config.worker_index)
        super().__init__(TORQUE, VECTOR)

    def run(self):
        with self.episode() as episode:
            while True:
                episode.get_action(self.reading)


@slow
@pytest.mark.usefixtures("ray_cluster")
def test_the_filters_of_two_runners_are_merged_and_reach_both_snapshots():
    config = configure("runner", Constant, runners=2, train_batch_size=200, **FILTER)
    config.callbacks(on_environment_created=lambda **_: os.environ.pop(snapshots.SWITCH, None))
    with built(config) as algorithm:
        assert algorithm.train()["env_runners"]["external_env"]["actions_from_snapshot"] == 200
        [own] = algorithm.env_runner._env_to_module.connectors[0]._filters.values()
        assert (own.running_stats.n, own.running_stats.mean[0]) == (202, pytest.approx(15))
        batches = algorithm.env_runner_group.foreach_env_runner(
            lambda runner: runner.sample(num_timesteps=5), local_env_runner=False
        )
    # Alone, each has seen one constant, and would give zero.
    assert_same(sorted(chunk.get_observations(2)[0] for [chunk] in batches), [-1, 1], 0.05)


def test_dqn_follows_its_schedule_within_a_batch():
    def script(env):
        with env.episode() as episode:
            while True:
                episode.get_action(obs(1))

    schedule = [(0, 1.0), (1000, 1.0), (1600, 0.0)]
    with serving(script, **{**CASES["DQN"], "epsilon": schedule}) as runner:
        runner.set_state({"num_env_steps_sampled_lifetime": 700})
        [chunk] = runner.sample(num_timesteps=1200)
        assert paths(runner)[0] == 1200
    others = (chunk.get_actions() != chunk.get_actions(-1)).reshape(4, 300).mean(axis=1)
    assert_same(others, 0.8 * np.array([1, 0.75, 0.25, 0]), 0.1)
    assert others[-1] == 0


class Plain(TorchRLModule):
    gain = 1.0

    def setup(self):
        self.layer = torch.nn.Linear(3, 4)

    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.gain * self.layer(batch["obs"]), "note": batch["obs"][:, 0]}


class Annealed(Plain):
    def _forward_exploration(self, batch, t):
        return {name: value / (1 + t / 1e6) for name, value in self._forward_inference(batch).items()}


class Tempered(Plain):
    """At its first temperature, no output tells it from a module that a snapshot can serve."""

    temperature = 1.0

    def _forward_exploration(self, batch, **kwargs):
        return {"action_dist_inputs": self._forward_inference(batch)["action_dist_inputs"] / self.temperature}

    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.layer(batch["obs"] * 0 + 1)}


def test_an_override_of_exploration_is_served_by_the_module_itself():
    with serving(endless, actions=spaces.Discrete(4), module=Tempered) as runner:
        runner.sample(num_timesteps=5)
        runner.module.temperature = 1e-7
        assert len({action for chunk in runner.sample(num_timesteps=40) for action in chunk.get_actions()}) == 1
        assert paths(runner) == (0, 45, ["not_exportable"])


def test_a_dqn_module_that_overrides_exploration_still_explores_at_a_low_epsilon(caplog):
    caplog.set_level(logging.INFO, "safe_external_env")

    class Logging(DefaultDQNTorchRLModule):
        def _forward_exploration(self, batch, t):
            return super()._forward_exploration(batch, t)

    def script(env):
        ids = [env.start_episode() for _ in range(100)]
        while True:
            env.get_actions(dict.fromkeys(ids, obs(1)))

    with serving(script, **{**CASES["DQN"], "epsilon": 0.02}, module=Logging) as runner:
        actions = np.concatenate([chunk.get_actions() for chunk in runner.sample(num_timesteps=1500)])
        assert paths(runner)[2] == ["not_exportable"]
    assert 8 < len(actions) - np.bincount(actions).max() < 50  # 24 are expected.
    assert "overrides the forward pass" in caplog.text  # Not found by comparing samples, which takes luck.


def test_exploration_that_is_replaced_on_the_instance_takes_over_at_the_next_batch():
    with serving(endless, module=Plain) as runner:
        runner.sample(num_timesteps=5)
        runner.module._forward_exploration = lambda batch, t: runner.module._forward_inference(batch)
        runner.sample(num_timesteps=5)
        assert paths(runner)[2] == ["not_exportable"]


def test_a_module_that_changes_behind_the_snapshot_is_noticed(caplog):
    with serving(endless, module=Plain) as runner:
        chunks = runner.sample(num_timesteps=10)
        assert column(chunks, "note").tolist() == [0, 1, 2, 3, 4] * 2
        runner.module.layer.bias.data += 1  # Not through set_state.
        for chunk in runner.sample(num_timesteps=10):
            assert_same(column([chunk], "action_logp"), logp_of_learner(runner, chunk), 1e-4)
        assert paths(runner)[2] == []
        runner.module.gain = 0.5
        with caplog.at_level(logging.INFO, "safe_external_env"):
            for chunk in runner.sample(num_timesteps=10):
                assert_same(column([chunk], "action_logp"), logp_of_learner(runner, chunk), 1e-4)
        assert paths(runner)[2] == ["not_exportable"]
    assert "outputs differ" in caplog.text


def test_a_hook_that_fails_while_the_runner_traces_is_shown(capsys, monkeypatch):
    env = Rig(actions=TORQUE, observations=VECTOR, hook=lambda report: 1 / 0)

    class Traced(Plain):
        def _forward(self, batch, **kwargs):
            if torch.compiler.is_exporting() and not env.reports:
                Call(lambda: env.end_episode(env.start_episode(), obs(0))).result()
            return super()._forward(batch)

    # As in a program that has not set up logging.
    monkeypatch.setattr(logging.getLogger("safe_external_env"), "handlers", [logging.lastResort])
    with running(env, config_for(env).rl_module(rl_module_spec=RLModuleSpec(Traced))):
        assert len(env.reports) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err


class Custom(MeanStdFilter):
    pass


@pytest.mark.parametrize(
    ("settings", "reason", "words"),
    [
        ({}, None, "from a snapshot of the policy"),
        ({"attributes": CONNECTORS}, "turned_off", "use_snapshots"),
        ({"callbacks_on_episode_step": lambda **_: None}, "step_callback", "on_episode_step"),
        ({"_env_to_module_connector": lambda *_: Custom()}, "not_exportable", "the connector Custom"),
        ({"module": Annealed}, "not_exportable", "Annealed explores in a way of its own"),
        ({}, "no_extra", "safe_external_env[onnx]"),
        ({}, "random_actions", "random actions"),
        ({}, "one_step_batches", "each batch is one step"),
    ],
)
def test_a_log_line_and_a_metric_say_which_path_serves_and_why(settings, reason, words, caplog, monkeypatch):
    if reason == "no_extra":
        monkeypatch.setattr(snapshots, "missing_packages", lambda: "onnxscript")
    size = 1 if reason == "one_step_batches" else 4
    with caplog.at_level(logging.INFO, "safe_external_env"), serving(endless, **settings) as runner:
        for _ in range(2):
            runner.sample(num_timesteps=size, random_actions=reason == "random_actions")
        assert paths(runner) == ((0, 2 * size, [reason]) if reason else (7, 1, []))
    assert [words in message for message in caplog.messages if "Actions come" in message] == [True]


def test_several_agents_are_served_by_the_connectors():
    with running(MultiRig(lambda env: play_episode(env, 3))) as runner:
        runner.sample(num_episodes=1)
        assert paths(runner) == (0, 3, ["several_agents"])


@pytest.mark.parametrize("realtime", [False, True])
def test_a_diverged_snapshot_moves_no_motor_and_fails_the_batch(realtime):
    outcomes = []

    def script(env):
        with pytest.raises(EpisodeClosedError):
            outcomes.append(env.get_action(env.start_episode(), obs(0)))
        outcomes.append("aborted")
        env.closing.wait()

    with serving(script, realtime=realtime) as runner:
        fill_weights(runner, np.nan, 1)
        pytest.raises(ValueError, runner.sample, num_timesteps=10).match("NaN")
        eventually(lambda: outcomes)
    assert outcomes == ["aborted"]


def test_a_subscriber_hears_of_each_snapshot_once_and_of_each_pause():
    heard = []
    with serving(endless) as runner:
        handle_of(runner.env.envs[0]).snapshots.subscribe(lambda *news: heard.append(news))
        for version in (1, 1, 2):
            fill_weights(runner, version / 100, version)
            runner.sample(num_timesteps=1)
    # Once the runner has sampled, new weights are published as they come, so clients have them during the pause.
    assert [sampling for _, sampling in heard] == [False, True, False, *[False, True, False] * 2]
    assert [snapshot.version for snapshot in dict.fromkeys(s for s, _ in heard[1:])] == [1, 2]


@pytest.mark.long
def test_memory_stays_flat_over_a_thousand_swaps():
    with serving(endless, hidden=(256, 256)) as runner:  # Each copy of the weights is 0.27 MB.
        sizes = []
        for version in range(1, 1101):
            fill_weights(runner, version / 1e5, version)
            runner.sample(num_timesteps=5)
            if version % 100 == 0:
                assert paths(runner)[0] >= 400
                sizes.append(psutil.Process().memory_info().rss / 1e6)
    assert sizes[-1] - sizes[0] < 5, sizes


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("rig", [Rig, MultiRig])
def test_sacs_best_action_passes_through_the_tanh_as_its_draws_do(rig):
    given = []

    def script(env):
        for explore in (False, True):
            with env.episode(explore=explore) as episode:
                for _ in range(3):
                    given.extend(tree.flatten(episode.get_action(for_agents(env, obs(0)))))
                episode.end(for_agents(env, obs(0)))

    with running(rig(script, actions=spaces.Box(0, 10, (1,))), algorithm=SACConfig) as runner:
        fix_the_outputs(runner.module["p"] if rig is MultiRig else runner.module, [1.0, -5.0])
        runner.sample(num_episodes=1)
        runner.sample(num_episodes=1, explore=False)
    np.testing.assert_allclose(given, [[5 + 5 * np.tanh(1)]] * 6, atol=0.05)
