"""Whole algorithms whose config names no runner."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest
import ray
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.wrappers import TimeLimit

from safe_external_env import DriverStoppedError, EpisodeClosedError, UnsupportedError
from safe_external_env.samplers.interface import handle_of
from testkit import samplers
from testkit.envs import ACTIONS, OBSERVATIONS, MultiRig, Rig, endless, eventually, obs
from testkit.samplers import built, configure, mean_return, needs_runner, steps_sampled

pytestmark = [pytest.mark.usefixtures("ray_cluster"), pytest.mark.timeout(400)]
slow, long = pytest.mark.slow, pytest.mark.long


def ours(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "safe_external_env" and r.levelname == "WARNING"]


def on_runners(algorithm, function):
    return algorithm.env_runner_group.foreach_env_runner(function, local_env_runner=False)


def class_name(runner):
    return type(runner).__name__


@needs_runner
@slow
def test_other_envs_give_the_same_samples_and_metrics_and_are_built_as_often(tmp_path):
    # RLlib orders agents by a set, so the hash seed decides which of them gets which random draw.
    variables = {**os.environ, "RAY_ADDRESS": ray.get_runtime_context().gcs_address, "PYTHONHASHSEED": "0"}
    for mode in ("without", "with"):
        command = [sys.executable, Path(__file__).with_name("ordinary_envs.py"), mode, tmp_path / mode]
        subprocess.run(command, env=variables, check=True, timeout=190)
    without, with_ours = (json.loads((tmp_path / mode / "seen").read_text()) for mode in ("without", "with"))
    assert (without.pop("wrapped"), with_ours.pop("wrapped")) == (False, True)
    assert with_ours == without
    assert [(seen["built"], len(seen["actions"]) > 30) for seen in without.values()] == [(1, True), (2, True)]
    assert not any(b"safe_external_env" in path.read_bytes() for path in tmp_path.rglob("*.pkl"))


NESTED = Dict(level=Box(0, 1, (2,)), gear=Tuple([Discrete(3, start=1)]))


def duels(env):
    seen = {"left": NESTED.sample(), "right": 1}
    while True:
        with env.episode() as episode:
            episode.get_action(seen)
            episode.log_returns({"left": 1, "right": 2})
            episode.end(seen)


class Duel(MultiRig):
    def __init__(self, context):
        super().__init__(duels, observations={"left": NESTED, "right": Discrete(2)})


@needs_runner
@slow
@pytest.mark.parametrize("runners", [pytest.param(0, marks=long), 1])
def test_policies_may_repeat_the_envs_spaces_and_their_checkpoint_trains_on(runners, tmp_path):
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.core.rl_module import MultiRLModuleSpec, RLModuleSpec
    from ray.rllib.policy.policy import PolicySpec

    policies = {"left": (None, NESTED, ACTIONS, {}), "right": PolicySpec(observation_space=Discrete(2))}
    config = configure("runner", Duel, policies=policies, mapping=lambda agent: agent, runners=runners)
    if runners:
        specs = {"left": RLModuleSpec(observation_space=NESTED), "right": RLModuleSpec()}
        config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))
    with built(config) as algorithm:
        assert mean_return(algorithm.train()) == 3
        algorithm.save_to_path(tmp_path)
    assert config.policies["right"].observation_space == Discrete(2)
    assert not any(b"safe_external_env." in path.read_bytes() for path in tmp_path.rglob("*.pkl"))
    restored = Algorithm.from_checkpoint(str(tmp_path))
    try:
        assert restored.train()["training_iteration"] == 2
    finally:
        restored.stop()


@needs_runner
@slow
def test_a_remote_runners_refusal_reaches_the_script():
    with pytest.raises(UnsupportedError, match=r"config\.multi_agent\("), built(configure("runner", Duel, runners=1)):
        pass


@needs_runner
@slow
def test_an_ordinary_evaluation_env_beside_ours_and_a_runner_that_is_restarted(caplog):
    config = configure("runner", lambda context: Rig(endless), runners=1, delay_between_env_runner_restarts_s=0)
    config.evaluation(evaluation_interval=1, evaluation_duration=1, evaluation_config={"env": Simulation})
    with built(config) as algorithm:
        result = algorithm.train()
        assert (mean_return(result), mean_return(result["evaluation"])) == (5, 7)
        assert class_name(algorithm.eval_env_runner) == "SingleAgentEnvRunner"
        assert class_name(algorithm.env_runner) == "ExternalEnvRunner"
        [first] = on_runners(algorithm, lambda runner: os.getpid())
        on_runners(algorithm, lambda runner: runner.env.close())
        eventually(lambda: steps_sampled(algorithm.train()) > 128, patience=200)
        assert on_runners(algorithm, lambda r: (class_name(r), os.getpid() != first)) == [("ExternalEnvRunner", True)]
    assert ours(caplog) == []


class Simulation(gymnasium.Env):
    observation_space, action_space = OBSERVATIONS, ACTIONS

    def __init__(self, context):
        pass

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 7.0, True, False, {}


@needs_runner
@slow
def test_under_tune_a_registered_name_gets_our_runner(tmp_path):
    from ray import tune

    tune.register_env("under-tune", lambda context: Rig(endless, realtime=True))
    options = tune.RunConfig(storage_path=str(tmp_path), stop={"training_iteration": 1}, verbose=0)
    [result] = tune.Tuner("PPO", param_space=configure("runner", "under-tune"), run_config=options).fit()
    assert result.metrics["env_runners"]["external_env"]["episodes_ended"] > 0


@needs_runner
@slow
@pytest.mark.parametrize(
    ("settings", "lines"),
    [
        ({"num_envs_per_env_runner": 2}, ["because num_envs_per_env_runner is not 1", "2 copies"]),
        ({"evaluation_interval": 1}, ["2 copies of the env's run() will run. If it drives one device, drop"]),
        pytest.param(
            {"runners": 2}, ["2 copies of the env's run() will run. If it drives one device, set"], marks=long
        ),
    ],
)
def test_the_log_says_why_rllibs_runner_serves_and_when_there_are_several_drivers(settings, lines, caplog):
    with built(configure("runner", lambda context: Rig(endless), **settings)):
        assert len(ours(caplog)) == len(lines)
        assert all(part in line for part, line in zip(lines, ours(caplog)))


@slow
@pytest.mark.every_version
@pytest.mark.skipif(samplers.RAY < (2, 38), reason="this Ray waits for a batch however long it takes")
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_driver_whose_batch_outlasts_the_sample_timeout_is_trained_on(wrapped):
    def creator(context):
        env = Rig(endless, hook=lambda report: env.closing.wait(0.2))
        return TimeLimit(env, 100) if wrapped else env

    sampler = "runner" if samplers.HAS_NEW_STACK_BY_DEFAULT else "base_env"  # It names no class.
    with built(configure(sampler, creator, runners=1, sample_timeout_s=1)) as algorithm:
        eventually(lambda: algorithm.train().get("num_env_steps_sampled_lifetime", 0) >= 64, patience=60)


def no_device(env):
    raise OSError("no such device")


@needs_runner
@slow
@pytest.mark.parametrize("name", ["PPO", pytest.param("DQN", marks=long), pytest.param("APPO", marks=long)])
def test_train_raises_the_error_of_a_driver_that_cannot_start(name):
    from ray.rllib.algorithms.registry import ALGORITHMS

    algorithm = type(ALGORITHMS[name]()[1])
    with built(configure("runner", lambda context: Rig(no_device), algorithm, runners=1)) as algorithm:
        if name == "APPO":  # It does not wait for samples, so an iteration may end before the driver has begun.
            pytest.raises(DriverStoppedError, lambda: [algorithm.train() for _ in range(8)])
        for _ in range(2):
            pytest.raises(DriverStoppedError, algorithm.train).match("no such device")


@slow
@pytest.mark.every_version
@pytest.mark.skipif(samplers.RAY < (2, 38), reason="this Ray restarts no runner by default")
def test_so_it_does_on_rllibs_own_runner():
    sampler = "face" if samplers.HAS_NEW_STACK_BY_DEFAULT else "base_env"
    config = configure(sampler, lambda context: Rig(no_device), runners=1, delay_between_env_runner_restarts_s=0)
    config.fault_tolerance(**{f"{'restart' if samplers.RAY > (2, 38) else 'recreate'}_failed_env_runners": True})
    with built(config) as algorithm:
        pytest.raises(DriverStoppedError, algorithm.train).match("no such device")


@needs_runner
@slow
def test_a_driver_that_worked_before_is_restarted_until_it_starts_again(tmp_path):
    def script(env):
        (tmp_path / str(os.getpid())).touch()
        number = len(list(tmp_path.iterdir()))
        for _ in range({1: 70, 2: 0}.get(number, 10**6)):
            with env.episode() as episode:
                episode.get_action(obs(0))
                episode.end(obs(1))
        no_device(env)

    config = configure("runner", lambda context: Rig(script), runners=1, delay_between_env_runner_restarts_s=0)
    with built(config) as algorithm:
        eventually(lambda: algorithm.train().get("num_env_steps_sampled_lifetime", 0) > 140, patience=300)
    assert len(list(tmp_path.iterdir())) == 3


def persistent(env):
    while True:
        with contextlib.suppress(EpisodeClosedError):
            endless(env, length=10**9)


def state_of(runner):
    handle = handle_of(runner.env.envs[0])
    return handle.lifecycle.starts_held, handle.lifecycle.stats().open, handle.lifecycle.stats().started


@needs_runner
@slow
@pytest.mark.parametrize("runners", [0, pytest.param(1, marks=long)])
def test_after_ctrl_c_a_realtime_env_starts_nothing_until_the_next_train(runners):
    strikes = [KeyboardInterrupt]

    def ctrl_c(*args, **kwargs):
        if strikes:
            raise strikes.pop()
        return update(*args, **kwargs)

    def state():
        return on_runners(algorithm, state_of)[0] if runners else state_of(algorithm.env_runner)

    with built(configure("runner", lambda context: Rig(persistent, realtime=True), runners=runners)) as algorithm:
        update, algorithm.learner_group.update = algorithm.learner_group.update, ctrl_c
        pytest.raises(KeyboardInterrupt, algorithm.train)
        eventually(lambda: state() == (True, 0, 1))
        algorithm.train()
        eventually(lambda: state() == (False, 1, 2))
