"""A camera's frames of integers train, export and warm-start, with no line in the config."""

import logging
import re

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import (
    RecordedEpisode,
    SafeExternalEnv,
    export_policy,
    load_policy,
    warm_start,
)
from safe_external_env.rllib.versions import HAS_RUNNER, RAY
from testkit.envs import MultiRig, Rig
from testkit.policies import needs
from testkit.runners import agents, column, config_for, for_agents, report, running
from testkit.samplers import built, configure, mean_return

if not HAS_RUNNER:
    pytest.skip("this Ray is too old for ExternalEnvRunner", allow_module_level=True)

import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

slow = pytest.mark.slow
FRAMES = spaces.Box(0, 255, (8, 8, 3), np.uint8)
SIDES = spaces.Discrete(2)
CNN = {"conv_filters": [[4, 4, 4]], "head_fcnet_hiddens": [8], "fcnet_hiddens": [8], "fusionnet_hiddens": [8]}


def frames(count, seed=0):
    """Noisy frames with one bright half, and which half that is."""
    random = np.random.default_rng(seed)
    sides, images = random.integers(2, size=count), random.integers(0, 100, (count, 8, 8, 3), np.uint8)
    for image, side in zip(images, sides):
        image[:, 4 * side : 4 * side + 4] += 150
    return images, sides


class Camera(SafeExternalEnv):
    """Each of an episode's four steps earns 1 for naming the bright half."""

    def __init__(self, config):
        super().__init__(config.get("actions", SIDES), FRAMES)
        self.seen = []

    def run(self):
        for seed in range(10**9):
            with self.episode() as episode:
                for image, side in zip(*frames(4, seed)):
                    self.seen.append((image, episode.get_action(image)))
                    episode.log_returns(float(np.all(self.seen[-1][1] == side)))
                episode.end(image)


def camera_config(algorithm=None, model=None, **settings):
    """It names no runner."""
    config = configure("default", Camera, algorithm, seed=0, **settings)
    return config.rl_module(model_config={**CNN, **(model or {})})


def best_actions(module, images):
    return module.forward_inference({"obs": torch.from_numpy(images)})["action_dist_inputs"].argmax(1).tolist()


def showing(observation):
    def script(env):
        while True:
            with env.episode() as episode:
                for _ in range(4):
                    episode.get_action(for_agents(env, observation))
                    episode.log_returns(for_agents(env, 1))
                episode.end(for_agents(env, observation))

    return script


@slow
@needs("onnxscript")
@pytest.mark.every_version
@pytest.mark.usefixtures("ray_cluster")
def test_ppo_learns_from_uint8_frames_and_its_snapshots_files_and_checkpoint_agree(tmp_path, monkeypatch):
    monkeypatch.delenv("SAFE_EXTERNAL_ENV_SNAPSHOTS", raising=False)
    images, sides = frames(100, seed=10**9)
    with built(camera_config(lr=0.01, epochs=4, gamma=0.0, train_batch_size=128)) as algorithm:
        assert any(mean_return(algorithm.train()) > 3.5 for _ in range(40))
        runner = algorithm.env_runner
        real = best_actions(runner.module, images)
        assert np.mean(real == sides) > 0.95
        chunks = runner.sample(num_timesteps=8)
        assert report(runner)["external_env"]["actions_from_snapshot"] > 0
        stored = np.concatenate([own.get_observations(slice(0, len(own))) for own in chunks])
        assert stored.dtype == np.uint8
        logits = runner.module.forward_inference({"obs": torch.from_numpy(stored)})["action_dist_inputs"]
        np.testing.assert_allclose(column(chunks, "action_dist_inputs")[1:], logits.detach()[1:], atol=1e-4)
        export_policy(algorithm, tmp_path / "live")
        algorithm.save_to_path(tmp_path / "checkpoint")
    export_policy(tmp_path / "checkpoint", tmp_path / "saved")
    for name in ("live", "saved"):
        assert list(map(load_policy(tmp_path / name), images)) == real
    files = [path.read_bytes() for path in (tmp_path / "checkpoint").rglob("*") if path.is_file()]
    assert not any(re.search(rb"safe_external_env\.\w", data) for data in files)  # Inner modules may move.
    restored = Algorithm.from_checkpoint(str(tmp_path / "checkpoint"))
    try:
        assert best_actions(restored.env_runner.module, images) == real
    finally:
        restored.stop()


OFF_POLICY = {
    "num_steps_sampled_before_learning_starts": 8,
    "train_batch_size": 8,
    "min_sample_timesteps_per_iteration": 16,
    "min_time_s_per_iteration": 0,
}
CASES = {
    "DQN": lambda: camera_config(DQNConfig, **OFF_POLICY),
    "SAC, discrete": lambda: camera_config(SACConfig, **OFF_POLICY),
    "SAC": lambda: camera_config(SACConfig, env_config={"actions": spaces.Box(-1, 1, (1,))}, **OFF_POLICY),
    "APPO": lambda: camera_config(APPOConfig, train_batch_size=16, min_time_s_per_iteration=0, num_learners=0),
    "PPO, LSTM": lambda: camera_config(model={"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4}),
    "two agents": lambda: configure(
        "default", lambda _: MultiRig(showing(frames(1)[0][0]), observations=FRAMES), policies={"p"}
    ).rl_module(model_config=CNN),
    "remote runner and learner": lambda: camera_config(runners=1, num_learners=1, num_cpus_per_learner=0),
}


@pytest.mark.timeout(300)
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("case", [pytest.param(case, marks=slow if "remote" in case else ()) for case in CASES])
def test_each_algorithm_trains_its_cnn_on_uint8_frames(case):
    def first_layer():
        [weights] = algorithm.learner_group.get_weights().values()
        return next(own for own in weights.values() if own.ndim == 4).copy()

    if "SAC" in case and RAY < (2, 61):
        pytest.skip("this Ray's SAC may take no images at all")
    with built(CASES[case]()) as algorithm:
        before = first_layer()
        assert any(algorithm.train() and (first_layer() != before).any() for _ in range(50))
        if case in ("DQN", "SAC"):
            assert algorithm.local_replay_buffer.episodes[0].get_observations(0).dtype == np.uint8


@pytest.mark.parametrize(
    ("space", "values", "scaled"),
    [
        (FRAMES, [0, 255], [-1, 1]),
        (spaces.Box(0, 4000, (8, 8, 1), np.uint16), [1000, 4000], [-0.5, 1]),
        (spaces.Box(0, 1, (8, 8, 1), bool), [0, 1], [-1, 1]),
        (spaces.Box(-np.inf, np.inf, (8, 8, 1), np.int32), [-3, 7], [-3, 7]),
    ],
    ids=["uint8", "depth", "mask", "unbounded"],
)
def test_frames_are_scaled_from_their_bounds(space, values, scaled):
    env = Rig(observations=space)
    with running(env, config_for(env).rl_module(model_config=CNN)) as runner:
        outputs = [
            runner.module.forward_inference({"obs": torch.from_numpy(np.array(own, dtype))[:, None, None, None] * ones})
            for own, dtype in ((values, space.dtype), (scaled, np.float32))
            for ones in [torch.from_numpy(np.ones(space.shape, dtype))]
        ]
    torch.testing.assert_close(*outputs)


@slow
@pytest.mark.usefixtures("ray_cluster")
def test_a_warm_start_imitates_from_uint8_frames():
    images, sides = frames(200)
    episodes = [RecordedEpisode(images[i : i + 5], sides[i : i + 4], rewards=np.ones(4)) for i in range(0, 200, 5)]
    with built(camera_config()) as algorithm:
        assert warm_start(algorithm, episodes).fits["default_policy"].agreement > 0.95
        images, sides = frames(100, seed=1)
        assert np.mean(best_actions(algorithm.env_runner.module, images) == sides) > 0.95


class DivideBy255(ConnectorV2):
    """As a user of release 0.3.0 had to. It leaves the space as it is."""

    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:
            episode.observations.data[-1] = episode.observations.data[-1] / np.float32(255)
        return batch


def test_frames_that_a_users_connector_has_scaled_meet_the_weights_and_the_network_that_they_always_did():
    env, [image] = Rig(showing(frames(1)[0][0]), observations=FRAMES), frames(1)[0]
    config = config_for(env).env_runners(env_to_module_connector=lambda *_: DivideBy255()).rl_module(model_config=CNN)
    with running(env, config) as runner:
        spec = RLModuleSpec.from_module(runner.module)
        spec.catalog_class = PPOCatalog
        rllibs = spec.build()
        rllibs.load_state_dict(runner.module.state_dict())
        [logits] = column(runner.sample(num_timesteps=1), "action_dist_inputs")
    real = rllibs.forward_inference({"obs": torch.from_numpy(image[None] / np.float32(255))})["action_dist_inputs"]
    np.testing.assert_allclose(logits, real[0], atol=1e-6)


@pytest.mark.usefixtures("ray_cluster")
def test_an_ordinary_envs_module_is_left_alone():
    class Ordinary(gymnasium.Env):
        observation_space, action_space = FRAMES, SIDES

        def __init__(self, config):
            pass

    config = configure("default", Ordinary, disable_env_checking=True).rl_module(model_config=CNN)
    with built(config) as algorithm:
        modules = [algorithm.env_runner.module, algorithm.learner_group._learner.module["default_policy"]]
        assert [type(module.catalog) for module in modules] == [PPOCatalog, PPOCatalog]


@pytest.mark.parametrize(
    ("space", "inputs", "warnings"),
    [
        (spaces.Dict(camera=spaces.Box(0, 255, (16, 16, 3), np.uint8), gear=SIDES), 770, 1),
        (spaces.Box(0, 255, (16, 16), np.uint8), 256, 1),
        (spaces.Dict(board=spaces.Box(0, 2, (3, 3), np.uint8)), 9, 0),
        (spaces.Box(0, 255, (5,), np.uint8), 5, 0),
    ],
    ids=["image in a Dict", "no channels", "board", "vector of integers"],
)
def test_what_has_no_cnn_is_flattened_as_it_was_and_an_image_gets_one_warning(space, inputs, warnings, caplog):
    observation = space.sample()
    with running(Rig(showing(observation), observations=space)) as runner:
        [own] = agents(runner.sample(num_timesteps=1))
    np.testing.assert_array_equal(own.get_observations(0), spaces.flatten(space, observation))
    assert own.get_observations(0).shape == (inputs,)
    told = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert len([text for text in told if "For a CNN" in text]) == warnings
