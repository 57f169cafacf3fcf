"""Episodes built by hand, as someone with demonstrations from elsewhere would."""

import numpy as np

from safe_external_env.recording import RecordedEpisode, RecordedSteps


def test_observations_actions_and_rewards_are_enough():
    episode = RecordedEpisode(np.zeros((3, 4)), np.array([0, 1]), [1, 2], id="a")
    assert len(episode) == 2
    assert episode.rewards.dtype == np.float64
    assert episode.chosen_by.tolist() == ["driver", "driver"]
    assert episode.step_numbers.tolist() == [0, 1]
    assert episode.infos == [{}, {}]
    assert repr(episode) == "<RecordedEpisode 'a': began 1970-01-01 00:00:00+00:00, 2 steps, never closed>"


def test_agents_that_act_together_make_one_step():
    agents = {"a": RecordedSteps(rewards=[0, 0], step_numbers=[0, 2]), "b": RecordedSteps(rewards=[0, 0])}
    assert len(RecordedEpisode(agents=agents)) == 3


def test_an_episode_with_no_step_is_true():
    assert RecordedEpisode()
