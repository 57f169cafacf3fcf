"""An exported policy acts as RLlib's own runner does, or the export says what stands in its way."""

import copy
import os
import subprocess
import sys
import threading
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env.rllib.versions import HAS_RUNNER

if not HAS_RUNNER:
    pytest.skip("this Ray is too old for exports", allow_module_level=True)
pytest.importorskip("onnxscript")

import msgpack
import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.core.distribution.torch.torch_distribution import (
    TorchDeterministic,
    TorchDiagGaussian,
    TorchSquashedGaussian,
)
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from safe_external_env import InvalidPolicyError, UnsupportedError, export_policy, load_policy
from safe_external_env.policies.preprocessing import Moments
from testkit.envs import Rig
from testkit.policies import COMMANDS, MIXED, TORQUE, VECTOR, assert_same, fix_the_outputs
from testkit.samplers import built, configure

LENGTH = 12
slow = pytest.mark.slow
pytestmark = pytest.mark.usefixtures("ray_cluster")


class Tape(gymnasium.Env):
    """Keeps each episode's observations, with the actions that they got."""

    def __init__(self, config):
        self.observation_space, self.action_space = copy.deepcopy(config["spaces"])
        self.observation_space.seed(1)
        self.episodes = []

    def reset(self, *, seed=None, options=None):
        self.episodes.append([])
        self.last = self.observation_space.sample()
        return self.last, {}

    def step(self, action):
        self.episodes[-1].append((self.last, copy.deepcopy(action)))
        self.last = self.observation_space.sample()
        return self.last, 1.0, len(self.episodes[-1]) == LENGTH, False, {}


class Table(MultiAgentEnv):
    """Three agents, whose observations have different means."""

    def __init__(self, config):
        super().__init__()
        self.agents = self.possible_agents = ["a", "b", "c"]
        self.observation_spaces = dict.fromkeys(self.agents, VECTOR)
        self.action_spaces = dict.fromkeys(self.agents, TORQUE)
        self.random, self.episodes = np.random.default_rng(0), []

    def observe(self):
        self.last = {a: self.random.normal(10 * i, 1, 3).astype(np.float32) for i, a in enumerate(self.agents)}
        return dict(self.last)

    def reset(self, *, seed=None, options=None):
        self.episodes.append([])
        return self.observe(), {}

    def step(self, actions):
        self.episodes[-1].append((self.last, copy.deepcopy(actions)))
        done = {"__all__": len(self.episodes[-1]) == LENGTH}
        return self.observe(), dict.fromkeys(actions, 1.0), done, {"__all__": False}, {}


class Own(TorchRLModule, ValueFunctionAPI):
    """Reads a Dict by itself, and masks an action."""

    def setup(self):
        self.body = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.LayerNorm(8), torch.nn.Dropout(0.5))
        self.gears, self.head = torch.nn.Embedding(3, 8), torch.nn.Linear(8, 4)

    def _forward(self, batch, **kwargs):
        logits = self.head(self.body(batch["obs"]["x"]) + self.gears(batch["obs"]["gear"]))
        return {"action_dist_inputs": logits.masked_fill(torch.arange(4) == batch["obs"]["gear"][:, None], -1e30)}

    def compute_values(self, batch, embeddings=None):
        return batch["obs"]["x"][:, 0]


class Bent(TorchDiagGaussian):
    def to_deterministic(self):
        return TorchDeterministic(self.loc.sin())


class Linear(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.layer = torch.nn.Linear(3, 4)

    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.layer(batch["obs"] / 50)}

    def compute_values(self, batch, embeddings=None):
        return batch["obs"][:, 0]


class OwnDistribution(Linear):
    def get_inference_action_dist_cls(self):
        return Bent


class OneRow(Linear):
    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": torch.stack([self.layer(row / 50) for row in batch["obs"]])}


class Branching(Linear):
    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.layer(batch["obs"]) * (1 if batch["obs"].sum() > 0 else 2)}


class Noisy(Linear):
    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.layer(batch["obs"] + torch.randn(3))}


def pipeline(*makers):
    return {"_env_to_module_connector": lambda env, spaces, device: [make() for make in makers]}


def config_for(observations=VECTOR, actions=TORQUE, algorithm=PPOConfig, model=None, module=None, **settings):
    config = configure("face", Tape, algorithm, env_config={"spaces": (observations, actions)}, seed=0, **settings)
    if model:
        config.rl_module(model_config={"fcnet_hiddens": [16], **model})
    if module:
        config.rl_module(rl_module_spec=RLModuleSpec(module))
    return config


def squashing(distribution):
    if distribution is not TorchSquashedGaussian:
        return distribution
    return type("Squashing", (distribution,), {"to_deterministic": lambda self: TorchDeterministic(self.loc.tanh())})


def played(algorithm):
    """Whole episodes, as RLlib's runner plays them with weights that are not a new module's."""
    runner, random = algorithm.env_runner, np.random.default_rng(0)
    runner.sample(num_timesteps=2 * LENGTH)
    weights = {
        module_id: {name: (w + random.normal(0, 0.05, w.shape)).astype(w.dtype) for name, w in own.items()}
        for module_id, own in algorithm.learner_group.get_weights().items()
    }
    algorithm.learner_group.set_weights(weights)
    runner.set_state({"rl_module": weights})
    if isinstance(algorithm.config, SACConfig):  # RLlib's own best action lacks the tanh of its draws.
        runner.module.get_inference_action_dist_cls = lambda: squashing(runner.module.action_dist_cls)
    for connector in runner._env_to_module.connectors:
        connector._update_stats = False
    episodes = runner.env.unwrapped.envs[0].unwrapped.episodes
    episodes.clear()
    runner.sample(num_episodes=3, explore=False)
    whole = [episode for episode in episodes if len(episode) == LENGTH]
    assert len(whole) == 3
    return whole


def assert_plays(policy, episodes):
    for episode in episodes:
        policy.reset()
        for observation, real in episode:
            action = policy(observation)
            assert_same(action, real)
            assert action in policy.action_space
    assert len({repr(action) for episode in episodes for _, action in episode}) > 1


LSTM = {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4}
CNN = {"conv_filters": [[4, 4, 2], [4, 3, 2]], "head_fcnet_hiddens": [8]}
IMAGE = spaces.Box(0, 1, (12, 12, 3), np.float32)
DICT = spaces.Dict({"x": VECTOR, "gear": spaces.Discrete(3)})
# RLlib's own runner does not count these from zero.
SIGNED = spaces.Dict(x=VECTOR, gear=spaces.Discrete(3, start=-1), levers=spaces.MultiDiscrete([2, 3], start=[0, -2]))
CASES = {
    "PPO, starts": lambda: config_for(SIGNED, **pipeline(FlattenObservations, MeanStdFilter)),
    "PPO, nested": lambda: config_for(MIXED, COMMANDS, **pipeline(FlattenObservations, MeanStdFilter)),
    "PPO, LSTM": lambda: config_for(model=LSTM, **pipeline(MeanStdFilter)),
    "SAC": lambda: config_for(algorithm=SACConfig, **pipeline(MeanStdFilter)),
    "DQN": lambda: config_for(actions=spaces.Discrete(5), algorithm=DQNConfig),
}
SLOW_CASES = {
    "APPO": lambda: config_for(actions=spaces.MultiDiscrete([3, 4]), algorithm=APPOConfig),
    "IMPALA, LSTM": lambda: config_for(actions=spaces.MultiDiscrete([3, 4]), algorithm=IMPALAConfig, model=LSTM),
    "PPO, CNN": lambda: config_for(IMAGE, model=CNN),
    "PPO, clipped": lambda: config_for(normalize_actions=False, clip_actions=True),
    "PPO, filter first": lambda: config_for(MIXED["arm"][1], **pipeline(MeanStdFilter, FlattenObservations)),
    "SAC, discrete": lambda: config_for(actions=spaces.Discrete(5), algorithm=SACConfig),
    "DQN, atoms": lambda: config_for(actions=spaces.Discrete(5), algorithm=DQNConfig, num_atoms=5),
    "DQN, LSTM": lambda: config_for(actions=spaces.Discrete(5), algorithm=DQNConfig, model=LSTM),
    "own module, starts": lambda: config_for(
        spaces.Dict(x=VECTOR, gear=spaces.Discrete(2, start=1)), spaces.Discrete(4), module=Own
    ),
    "own module": lambda: config_for(DICT, spaces.Discrete(4), module=Own),
    "own distribution": lambda: config_for(module=OwnDistribution),
    "one row at a time": lambda: config_for(module=OneRow),
}


@pytest.mark.parametrize("case", [*CASES, *(pytest.param(case, marks=slow) for case in SLOW_CASES)])
def test_a_loaded_policy_gives_the_real_actions_over_whole_episodes(case, tmp_path):
    with built({**CASES, **SLOW_CASES}[case]()) as algorithm:
        episodes = played(algorithm)
        export_policy(algorithm, tmp_path / "live.onnx")
        algorithm.save_to_path(tmp_path / "checkpoint")
    export_policy(tmp_path / "checkpoint", tmp_path / "saved.onnx")
    for name in ("live.onnx", "saved.onnx"):
        assert_plays(load_policy(tmp_path / name), episodes)


@pytest.mark.parametrize(
    ("settings", "bounds", "expected"),
    [
        ({"algorithm": SACConfig}, (0, 10), 5 + 5 * np.tanh([1.5, -0.5])),
        ({"algorithm": SACConfig, "normalize_actions": False}, (-0.5, 0.5), [0.5, np.tanh(-0.5)]),
        ({"normalize_actions": False}, (-1, 1), [1, -0.5]),
        ({}, (0, np.inf), [1.5, 0]),
    ],
    ids=["SAC", "SAC, not normalised", "PPO, not normalised", "PPO, one bound"],
)
def test_a_files_action_is_squashed_as_sacs_draws_are_and_never_leaves_its_box(settings, bounds, expected, tmp_path):
    with built(config_for(actions=spaces.Box(*bounds, (2,)), **settings)) as algorithm:
        fix_the_outputs(algorithm.learner_group._learner.module["default_policy"], [1.5, -0.5, -5, -5])
        export_policy(algorithm, tmp_path / "policy")
    assert_same(load_policy(tmp_path / "policy")([0, 0, 0]), np.array(expected))
    assert b"format\x12\x012" in (tmp_path / "policy").read_bytes()[:50]  # Release 0.3.0 would act otherwise.


@pytest.fixture
def msgpack_restored():
    """RLlib patches msgpack for such a checkpoint. Ray would then send arrays that no other process can read."""
    before = dict(vars(msgpack))
    yield
    vars(msgpack).update(before)


@pytest.mark.usefixtures("msgpack_restored")
@pytest.mark.parametrize("use_msgpack", [False, True])
def test_a_file_carries_the_version_of_its_weights(use_msgpack, tmp_path):
    with built(config_for()) as algorithm:
        algorithm.train()
        algorithm.train()
        export_policy(algorithm, tmp_path / "live")
        algorithm.save_to_path(tmp_path / "checkpoint", use_msgpack=use_msgpack)
    export_policy(tmp_path / "checkpoint", tmp_path / "saved")
    assert [load_policy(tmp_path / name).snapshot.version for name in ("live", "saved")] == [2, 2]


def test_one_module_of_several_keeps_the_filter_of_each_of_its_agents(tmp_path):
    mapping = {"a": "pair", "b": "single", "c": "pair"}
    filters = pipeline(lambda: MeanStdFilter(multi_agent=True))
    with built(configure("default", Table, policies={"pair", "single"}, mapping=mapping.get, **filters)) as algorithm:
        episodes = played(algorithm)
        with pytest.raises(ValueError, match=r"one of \[.*'single'.*\] as module_id"):
            export_policy(algorithm, tmp_path / "pair")
        export_policy(algorithm, tmp_path / "pair", module_id="pair")
        algorithm.save_to_path(tmp_path / "checkpoint")
    export_policy(tmp_path / "checkpoint", tmp_path / "single", module_id="single")
    pair, single = load_policy(tmp_path / "pair"), load_policy(tmp_path / "single")
    for observations, actions in episodes[0]:
        assert_same(single(observations["b"]), actions["b"])
        assert_same({agent: pair(observations[agent], agent) for agent in "ac"}, {a: actions[a] for a in "ac"})
    with pytest.raises(InvalidPolicyError, match=r"each of the agents \['a', 'c'\]"):
        pair(observations["a"])


@pytest.mark.parametrize("spaces_in_config", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("settings", [{}, pytest.param({"runners": 1, "create_local_env_runner": False}, marks=slow)])
def test_a_checkpoint_exports_with_no_device_and_keeps_the_starts(settings, spaces_in_config, tmp_path, monkeypatch):
    observations, actions = spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3], start=[5, -7])
    if spaces_in_config:
        settings = {**settings, "observation_space": observations, "action_space": actions}
    with built(configure("runner", lambda _: Rig(actions=actions, observations=observations), **settings)) as algorithm:
        module = algorithm.get_module()
        logits = module.forward_inference({"obs": torch.eye(3)})["action_dist_inputs"].numpy()
        saved = algorithm.save(str(tmp_path / "checkpoint"))
        export_policy(algorithm, tmp_path / "live.onnx")
    monkeypatch.setattr(Rig, "__init__", lambda *_, **__: pytest.fail("the env was built"))
    export_policy(saved, tmp_path / "policy.onnx")
    policy = load_policy(tmp_path / "policy.onnx")
    assert (policy.observation_space, policy.action_space) == (observations, actions)
    for number, row in zip((-1, 0, 1), logits):
        assert policy(number).tolist() == [row[:2].argmax() + 5, row[2:].argmax() - 7]
    assert b"site-packages" not in (tmp_path / "policy.onnx").read_bytes()
    assert not any(b"keeps_starts" in file.read_bytes() for file in tmp_path.glob("*.onnx"))  # Ours counts from 0.


@slow
def test_a_checkpoint_exports_with_no_cluster(tmp_path):
    with built(CASES["SAC"]()) as algorithm:
        episodes = played(algorithm)
        algorithm.save_to_path(tmp_path / "checkpoint")
    script = (
        "import sys, ray, safe_external_env; safe_external_env.export_policy(*sys.argv[1:]); "
        "assert not ray.is_initialized()"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "checkpoint", tmp_path / "policy"], check=True, timeout=110
    )
    assert_plays(load_policy(tmp_path / "policy"), episodes)


class Doubled(MeanStdFilter):
    pass


class Limiter(ConnectorV2):
    def __call__(self, *, batch, **kwargs):
        return batch


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"_module_to_env_connector": lambda env, spaces: Limiter()}, "the connector Limiter is code"),
        (pipeline(Doubled), "the connector Doubled is code"),
        ({"module": Noisy}, "Noisy gives other outputs each time"),
        pytest.param({"module": Branching}, "Branching cannot be traced.*data-dependent", marks=slow),
    ],
)
def test_what_cannot_be_exported_is_named_and_the_old_file_stays(settings, words, tmp_path):
    (tmp_path / "policy").write_bytes(b"old")
    with built(config_for(**settings)) as algorithm, pytest.raises(UnsupportedError, match=words):
        export_policy(algorithm, tmp_path / "policy")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_an_export_that_differs_or_cannot_be_written_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "policy").write_bytes(b"old")
    with built(CASES["PPO, LSTM"]()) as algorithm:
        played(algorithm)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            pytest.raises(OSError, export_policy, algorithm, tmp_path / "policy").match("No space")
        monkeypatch.setattr(Moments, "_update_std", lambda self: setattr(self, "std", 1.0))
        pytest.raises(UnsupportedError, export_policy, algorithm, tmp_path / "policy").match("observations differ")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_an_export_keeps_a_link_and_the_mode_and_names_a_missing_folder(tmp_path):
    (tmp_path / "policy").write_bytes(b"old")
    (tmp_path / "policy").chmod(0o600)
    (tmp_path / "current").symlink_to("policy")
    with built(CASES["PPO, LSTM"]()) as algorithm:
        export_policy(algorithm, tmp_path / "current")
        missing = pytest.raises(FileNotFoundError, export_policy, algorithm, tmp_path / "missing" / "policy").value
        pytest.raises(IsADirectoryError, export_policy, algorithm, tmp_path).match("the name of a file")
    assert missing.filename == str(tmp_path / "missing")
    assert os.readlink(tmp_path / "current") == "policy"
    assert (tmp_path / "policy").stat().st_mode & 0o777 == 0o600
    assert load_policy(tmp_path / "policy").action_space == TORQUE


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_a_bias_that_is_not_finite_is_refused(value, tmp_path):
    with built(config_for(module=Linear)) as algorithm:
        weights = algorithm.learner_group.get_weights()
        weights["default_policy"]["layer.bias"][0] = value
        algorithm.learner_group.set_weights(weights)
        pytest.raises(UnsupportedError, export_policy, algorithm, tmp_path / "policy").match("'layer.bias'.*diverged")


class Overflowing(Linear):
    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": -self.layer(batch["obs"] / 50).square() * batch["obs"][:, :1] ** 30}


@slow
def test_a_loaded_policy_raises_rather_than_turn_an_infinite_output_into_the_full_scale_command(tmp_path):
    with built(config_for(module=Overflowing)) as algorithm:
        export_policy(algorithm, tmp_path / "policy")
    policy = load_policy(tmp_path / "policy")
    assert policy([1, 0, 0]) in TORQUE
    pytest.raises(ValueError, policy, [50, 0, 0]).match("infinite")


class Interrupted(Linear):
    """Has another thread report something in the middle of the trace."""

    def _forward(self, batch, **kwargs):
        def report():
            print("The hook failed.", file=sys.stderr)
            warnings.warn("The motor is hot.", stacklevel=1)

        if torch.compiler.is_exporting():
            (thread := threading.Thread(target=report)).start()
            thread.join()
        return super()._forward(batch)


@slow
def test_a_trace_hides_nothing_that_other_threads_report_and_adds_nothing(tmp_path, capsys):
    with built(config_for(module=Interrupted)) as algorithm, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        capsys.readouterr()
        export_policy(algorithm, tmp_path / "policy")
    assert capsys.readouterr().err == "The hook failed.\n"
    assert [str(own.message) for own in caught if own.category is not DeprecationWarning] == ["The motor is hot."]


class RarelyBranching(Linear):
    """No sample observation takes the second branch, so a check cannot tell that it is missing."""

    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.layer(batch["obs"]) * (1 if batch["obs"].max() < 40 else 0)}


@slow
def test_a_branch_is_refused_even_where_pytorch_would_freeze_it(tmp_path, monkeypatch, capsys):
    from torch.onnx._internal.exporter import _capture_strategies as strategies

    # What TORCH_ONNX_ENABLE_DRAFT_EXPORT=1 does when PyTorch is imported.
    with_draft = (*strategies.CAPTURE_STRATEGIES, strategies.TorchExportDraftExportStrategy)
    monkeypatch.setattr(strategies, "CAPTURE_STRATEGIES", with_draft)
    with built(config_for(module=RarelyBranching)) as algorithm:
        capsys.readouterr()
        pytest.raises(UnsupportedError, export_policy, algorithm, tmp_path / "policy").match("Use torch.where")
    assert capsys.readouterr().err == ""


def test_only_an_algorithm_or_its_checkpoint_is_taken(tmp_path):
    pytest.raises(TypeError, export_policy, PPOConfig(), tmp_path / "policy").match("an algorithm or a checkpoint")
    pytest.raises(FileNotFoundError, export_policy, tmp_path, tmp_path / "policy").match("save_to_path")
    (tmp_path / "policies").mkdir()
    pytest.raises(UnsupportedError, export_policy, tmp_path, tmp_path / "policy").match("old API stack")
