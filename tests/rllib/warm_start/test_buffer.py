"""Recorded steps go into a replay buffer as the runner would have put them, and count towards the start of learning."""

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import RecordedEpisode, warm_start
from testkit.samplers import built, rows, steps_sampled

from .support import GEARS, config_for, gear_for, recorded

# isort: split
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter

pytestmark = pytest.mark.usefixtures("ray_cluster")
QUICK = {"train_batch_size": 8, "min_sample_timesteps_per_iteration": 4}


@pytest.mark.every_version
def test_steps_are_stored_on_the_policys_scale_with_their_endings():
    def episode(observations, **fields):
        seen = {"level": np.float32(observations)[:, None], "gear": np.ones(len(observations), int)}
        return RecordedEpisode(seen, [[7.5], [0.0]], [1, 2], infos=[{"t": 0}, {"t": 1}], **fields)

    episodes = [
        episode([1, 2, 3], chosen_by=["policy", "fallback"]),
        episode([4, 5]),  # Aborted before another observation.
        episode([6, 7], terminated=True),
        episode([8, 8, 8], missing_steps=1),
        RecordedEpisode(),
    ]
    observations = spaces.Dict(level=spaces.Box(0, 9, (1,)), gear=GEARS)
    with built(config_for(SACConfig, env={"observations": observations})) as algorithm:
        weights = algorithm.learner_group.get_weights()
        report = warm_start(algorithm, episodes, imitate=False)
        held = rows(list(algorithm.local_replay_buffer.episodes))
        np.testing.assert_equal(algorithm.learner_group.get_weights(), weights)
    assert (report.episodes, report.skipped_episodes, report.buffered_steps, report.fits) == (3, 2, 5, {})
    assert held == [
        ([0, 0, 1, 1], [0.5], 1, [0, 0, 1, 2], False, False, {"t": 0}),
        ([0, 0, 1, 2], [-1], 2, [0, 0, 1, 3], False, True, {"t": 1}),
        ([0, 0, 1, 4], [0.5], 1, [0, 0, 1, 5], False, True, {"t": 0}),
        ([0, 0, 1, 6], [0.5], 1, [0, 0, 1, 7], False, False, {"t": 0}),
        ([0, 0, 1, 7], [-1], 2, [0, 0, 1, 7], True, False, {"t": 1}),
    ]


@pytest.mark.parametrize(
    ("sampler", "model"),
    [
        ("runner", None),
        pytest.param("face", None, marks=pytest.mark.slow),
        pytest.param("runner", {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4}, marks=pytest.mark.slow),
    ],
    ids=["runner", "face", "LSTM"],
)
def test_dqn_starts_to_learn_as_soon_as_recorded_and_sampled_steps_together_are_enough(sampler, model):
    config = config_for(DQNConfig, sampler, model=model, env={"actions": GEARS}, **QUICK)
    config.training(num_steps_sampled_before_learning_starts=248, replay_buffer_config={"type": "EpisodeReplayBuffer"})
    with built(config) as algorithm:
        assert warm_start(algorithm, recorded(gear_for, rewards=np.full(8, 100))).fits == {}
        assert {row.action for row in rows(list(algorithm.local_replay_buffer.episodes))} == {0, 1, 2}
        first, second = algorithm.train(), algorithm.train()
        columns = [
            set(episode.extra_model_outputs) - {"state_out"} for episode in algorithm.local_replay_buffer.episodes
        ]
    assert columns[0] == columns[-1], "a batch of recorded and sampled sequences would have a short column"
    assert "learners" not in first
    assert second["env_runners"].get("episode_return_max", 8) == 8, "a demonstration was taken for the policy's"
    assert steps_sampled(second) == 8
    assert second["learners"]["default_policy"]["qf_loss"] > 10, "no demonstration was drawn"
    assert config.num_steps_sampled_before_learning_starts == 248


@pytest.mark.slow
def test_so_does_sac():
    config = config_for(SACConfig, **QUICK).training(num_steps_sampled_before_learning_starts=248)
    with built(config) as algorithm:
        warm_start(algorithm, recorded(), imitate=False)
        first, second = algorithm.train(), algorithm.train()
    assert "learners" not in first
    assert steps_sampled(second) == 8 and "qf_loss" in second["learners"]["default_policy"]


class HalveInPlace(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:
            episode.get_observations(-1)[:] /= 2
        return batch


def test_a_connector_that_edits_in_place_is_applied_once_and_leaves_the_callers_episodes_alone():
    episodes = recorded(show=lambda levels: 0.5 + levels / 10)
    before = episodes[0].observations.copy()
    with built(config_for(SACConfig, connectors=[HalveInPlace, MeanStdFilter])) as algorithm:
        warm_start(algorithm, episodes, imitate=False)
        held = [episode.get_observations() for episode in algorithm.local_replay_buffer.episodes]
    assert np.mean(held) == pytest.approx(0, abs=0.01)
    np.testing.assert_array_equal(episodes[0].observations, before)
