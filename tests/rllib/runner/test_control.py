"""Fallbacks, applied actions and evaluation episodes, as the runners store and report them."""

import contextlib

import numpy as np
import pytest
import tree
from gymnasium import spaces

from safe_external_env.rllib.versions import HAS_RUNNER
from testkit.clock import Call
from testkit.envs import MultiRig, Rig, obs
from testkit.runners import agents, column, config_for, for_agents, play_episode, report, running
from testkit.samplers import rows

if not HAS_RUNNER:
    pytest.skip("this Ray is too old for ExternalEnvRunner", allow_module_level=True)

import torch
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig

pytestmark = pytest.mark.usefixtures("either_path")
both_rigs = pytest.mark.parametrize("rig", [Rig, MultiRig])
MOTOR = spaces.Box(0, 10, (2,))
LSTM = {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 3, "fcnet_hiddens": [8]}


def ratios(runner, chunks):
    """PPO's ratio on each row, by way of RLlib's own learner."""
    learner = runner.config.build_learner(spaces=runner.get_spaces())
    [module_id] = learner.module.keys()
    module = learner.module[module_id]
    module.set_state((runner.module[module_id] if runner.config.is_multi_agent else runner.module).get_state())
    batch = learner._learner_connector(rl_module=learner.module, episodes=chunks, batch={}, metrics=learner.metrics)
    batch = batch[module_id]
    now = module.get_train_action_dist_cls().from_logits(module.forward_train(batch)["action_dist_inputs"])
    return torch.exp(now.logp(batch["actions"]) - batch["action_logp"])[batch["loss_mask"]].detach().numpy()


@both_rigs
@pytest.mark.parametrize("model", [{"fcnet_hiddens": [8]}, LSTM], ids=["feed-forward", "lstm"])
@pytest.mark.parametrize(
    ("space", "other"), [(MOTOR, [2.5, 10]), (spaces.Discrete(3, start=4), 6)], ids=["box", "discrete"]
)
def test_ppos_ratio_is_one_on_every_row_whoever_chose_the_action(rig, model, space, other):
    env = rig(actions=space)
    given, other = {}, for_agents(env, other, "ab")

    def step(episode_id, t):
        observation = for_agents(env, [t / 10, len(episode_id), 0], "ab")
        if t % 4 == 3:
            return env.log_action(episode_id, observation, other) or other
        action = env.get_action(episode_id, observation)
        return action if t % 4 != 1 else env.log_applied(episode_id, other) or other

    def drive():
        for t in range(3, 12):
            given.update({(name, t): step(name, t) for name in ("best", "exploring")})
        for name in ("best", "exploring"):
            env.end_episode(name, for_agents(env, obs(0), "ab"))

    with running(env, config_for(env).rl_module(model_config=model)) as runner:
        for name in ("best", "exploring"):
            env.start_episode(name, explore=name != "best")
            for t in range(3):  # Nothing samples yet, so these are late.
                observation = for_agents(env, [t / 10, len(name), 0], "ab")
                given[name, t] = env.get_action(name, observation, timeout=0.001, fallback=other)
        driver, chunks = Call(drive), []
        while sum(map(len, chunks)) < 24:
            chunks += runner.sample(num_timesteps=min(5, 24 - sum(map(len, chunks))))
        driver.result()
        for own in agents(chunks):
            for row in rows([own]):
                got = given["best" if row.observation[1] == 4 else "exploring", round(10 * row.observation[0])]
                stored = np.clip(5 + 5 * np.array(row.action), 0, 10) if space is MOTOR else row.action + 4
                assert np.allclose(stored, got[own.agent_id] if rig is MultiRig else got, atol=1e-5)
        assert report(runner)["external_env"]["late_actions"] == 6
        assert ratios(runner, chunks) == pytest.approx([1] * (48 if rig is MultiRig else 24), abs=1e-4)


@both_rigs
def test_an_applied_action_has_its_log_probability_under_the_weights_that_made_the_decision(rig):
    env = rig(actions=MOTOR, realtime=True)
    with running(env) as runner, env.episode() as episode:
        episode.get_action(for_agents(env, obs(1)))
        old = runner.module.get_state()
        runner.set_state(state={"rl_module": tree.map_structure(lambda w: w + 0.1, old), "weights_seq_no": 1})
        episode.log_applied(for_agents(env, [2.5, 10]))
        episode.end(for_agents(env, obs(2)))
        chunks = runner.sample(num_timesteps=1)
        assert (rows(chunks)[0].action, column(chunks, "weights_seq_no")) == ([-0.5, 1], [0])
        runner.module.set_state(old)
        assert ratios(runner, chunks) == pytest.approx([1], abs=1e-4)


def test_in_a_game_of_turns_an_applied_action_waits_for_its_agents_next_observation():
    def script(env):
        with env.episode() as episode:
            for t in range(6):
                episode.get_action({t % 3: obs(t)})
                episode.log_applied({t % 3: t})
            episode.end({agent: obs(9) for agent in range(3)})

    with running(MultiRig(script)) as runner:
        chunks = [chunk for _ in range(4) for chunk in runner.sample(num_timesteps=1)]
    assert sorted((row.observation[0], row.action) for row in rows(chunks)) == [(t, t) for t in range(6)]


@pytest.mark.parametrize("algorithm", [None, DQNConfig, SACConfig], ids=["PPO", "DQN", "SAC"])
@pytest.mark.parametrize("warm_up", [False, True])
def test_episodes_that_ask_together_get_the_best_action_or_explore_as_each_chose(algorithm, warm_up):
    env = Rig(actions=MOTOR if algorithm is SACConfig else spaces.Discrete(10))

    def drive():
        for name in ("best", "exploring", "best too"):
            env.start_episode(name, explore=name == "exploring")
        return [env.get_actions(dict.fromkeys(["best", "exploring", "best too"], obs(1))) for _ in range(20)]

    with running(env, **({"algorithm": algorithm} if algorithm else {})) as runner:
        driver = Call(drive)
        runner.sample(num_timesteps=57, random_actions=warm_up)
        sample = Call(runner.sample, num_timesteps=1, random_actions=warm_up)
        given = driver.result()
        env.end_episode("best", obs(0))
        sample.result()
    best = [actions[name] for actions in given for name in ("best", "best too")]
    assert np.ptp(best, axis=0).max() < 1e-5  # A batch of another size may round its last digit otherwise.
    assert len({str(np.round(actions["exploring"], 2)) for actions in given}) > 2


@both_rigs
def test_evaluation_episodes_and_the_drivers_own_have_returns_of_their_own(rig):
    def script(env):
        for reward in (10, 20):
            play_episode(env, 2, reward, training_enabled=False, explore=False)
        with env.episode() as episode:
            episode.log_action(for_agents(env, obs(0)), for_agents(env, 1))
            episode.log_returns(for_agents(env, 1000))
            episode.end(for_agents(env, obs(1)))
        play_episode(env, 1, 1, training_enabled=False)
        play_episode(env, 1, 2, explore=False)
        with env.episode() as episode:  # A takeover within an episode leaves it the policy's.
            episode.log_action(for_agents(env, obs(0)), for_agents(env, 1))
            episode.get_action(for_agents(env, obs(1)))
            episode.log_applied(for_agents(env, 1))
            episode.log_returns(for_agents(env, 3))
            episode.end(for_agents(env, obs(2)))

    with running(rig(script)) as runner:
        assert [chunk.get_return() for chunk in runner.sample(num_episodes=3)] == [1000, 2, 3]
        metrics = report(runner)
    assert [metrics[f"episode_return_{name}"] for name in ("min", "mean", "max")] == [1, 2, 3]
    evaluation, driver = (metrics["external_env"][f"{kind}_episodes"] for kind in ("evaluation", "driver"))
    by_module = {"module_returns_mean": {"p": 30}} if rig is MultiRig else {}
    assert evaluation == {"count": 2, "return_latest": 40, "return_mean": 30, "length_mean": 2, **by_module}
    assert (driver["count"], driver["return_mean"]) == (1, 1000)


def test_an_episode_of_nothing_but_fallbacks_is_not_the_policys():
    env = Rig()
    with running(env) as runner:
        with env.episode() as episode:
            episode.get_action(obs(0), timeout=0.001, fallback=1)
            episode.log_returns(5)
            episode.end(obs(1))
        runner.sample(num_episodes=1)
        metrics = report(runner)
    assert ("episode_return_mean" in metrics, metrics["external_env"]["driver_episodes"]["return_mean"]) == (False, 5)


def test_steps_that_were_queued_behind_a_failed_forward_pass_are_not_paired_with_the_wrong_actions(monkeypatch):
    env = Rig()
    with running(env) as runner:
        env.start_episode("a")
        for t in range(6):
            env.log_action("a", obs(t), t)
        chunks = runner.sample(num_timesteps=1)
        with monkeypatch.context() as patch, contextlib.suppress(ZeroDivisionError):
            patch.setattr(runner.module, "_forward_exploration", lambda *args, **kwargs: 1 / 0)
            runner.sample(num_timesteps=1)
        driver = Call(play_episode, env, 1)
        chunks += runner.sample(num_episodes=1)
        driver.result()
        assert report(runner)["external_env"]["steps_dropped"] == 4
    assert [(row.observation[0], row.next_observation[0]) for row in rows(chunks)] == [(0, 1), (0, 1)]
