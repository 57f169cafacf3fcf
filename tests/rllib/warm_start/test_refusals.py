"""What a warm start cannot use is refused by name, and the algorithm stays as it was."""

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import RecordedEpisode, UnsupportedError, warm_start
from testkit.envs import MultiRig
from testkit.samplers import built, configure

from .support import FLOW, GEARS, LEVEL, Valve, config_for, recorded

# isort: split
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.marwil import MARWIL
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter

pytestmark = pytest.mark.usefixtures("ray_cluster")


class Limiter(ConnectorV2):
    def __call__(self, *, batch, **kwargs):
        return batch


def test_episodes_that_do_not_fit_are_refused_and_nothing_is_changed():
    good, stronger = recorded(count=2), spaces.Box(0, 20, (1,), np.float32)
    cases = [
        (recorded(action_space=stronger), r"'e0' has the action space Box\(0.0, 20.0.*algorithm's is Box\(0.0, 10.0"),
        (recorded(observation_space=spaces.Discrete(2)), r"the observation space Discrete\(2\), but"),
        (recorded(show=lambda levels: np.tile(levels, 2)), "observations that are not in the algorithm's"),
        (recorded(show=lambda levels: {"level": levels}), "observations that are not in the algorithm's"),
        (recorded(lambda levels: levels * np.nan), "actions that are not in the algorithm's"),
        (recorded(lambda levels: levels[1:]), "9 observations, 7 actions and 8 rewards"),
        (recorded(rewards=np.full(8, np.inf)), "a reward that is NaN or infinite"),
        (recorded(rewards=np.full(8, 1e300)), "a reward that is NaN or infinite"),
        (recorded(infos=[{}]), "an item in infos and in chosen_by for each of its 8 steps"),
        (recorded(chosen_by=["driver"]), "an item in infos and in chosen_by"),
        ([RecordedEpisode(agents={})], "has several agents, but the algorithm is for one"),
        (recorded(), 'have 256 steps, and the replay buffer holds 100.*"capacity"'),
    ]
    config = config_for(SACConfig, connectors=[MeanStdFilter]).training(replay_buffer_config={"capacity": 100})
    with built(config) as algorithm:

        def state():
            filters = algorithm.env_runner._env_to_module.get_state()["MeanStdFilter"][None]["running_stats"]
            start = algorithm.config.num_steps_sampled_before_learning_starts
            return algorithm.learner_group.get_weights(), filters, len(algorithm.local_replay_buffer), start

        before = state()
        for episodes, words in cases:
            pytest.raises(ValueError, warm_start, algorithm, good + episodes).match(words)
        for episodes, error, words in [
            ([], ValueError, "None of the 0 episodes"),
            (recorded(training_enabled=False), ValueError, "None of the 30 episodes.*training_enabled=False"),
            (recorded(count=2, chosen_by=["fallback"] * 8), ValueError, "is a fallback"),
            (["runs/"], TypeError, "got a str among them"),
            (None, TypeError, "a recording's path"),
        ]:
            pytest.raises(error, warm_start, algorithm, episodes).match(words)
        np.testing.assert_equal(state(), before)


def test_a_fraction_is_not_taken_for_a_category():
    with built(config_for(env={"actions": GEARS})) as algorithm:
        episodes = recorded(lambda levels: levels[:, 0])
        pytest.raises(ValueError, warm_start, algorithm, episodes).match("actions that are not in the algorithm's")


def test_an_algorithm_that_is_not_served_is_refused():
    pytest.raises(TypeError, warm_start, config_for(), recorded()).match("build_algo")
    pytest.raises(UnsupportedError, warm_start, MARWIL.__new__(MARWIL), recorded()).match("does not serve MARWIL")
    with built(configure("base_env", Valve)) as algorithm:
        pytest.raises(UnsupportedError, warm_start, algorithm, recorded()).match("new API stack")


def test_sac_with_an_lstm_is_refused():
    with built(config_for(SACConfig, model={"use_lstm": True, "lstm_cell_size": 8})) as algorithm:
        pytest.raises(UnsupportedError, warm_start, algorithm, recorded()).match("Drop use_lstm")


def test_a_call_that_could_teach_nothing_is_refused_and_an_action_connector_is_warned_of(caplog):
    with built(config_for().env_runners(module_to_env_connector=lambda *_: Limiter())) as algorithm:
        pytest.raises(ValueError, warm_start, algorithm, recorded(), imitate=False).match("Leave imitate=True")
    assert "cannot run the connector Limiter backwards" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({}, ValueError, "has one agent, but the algorithm is for several"),
        ({"_env_to_module_connector": lambda *_: Limiter()}, UnsupportedError, "the connector Limiter"),
        (
            {"algorithm": DQNConfig, "replay_buffer_config": {"type": "MultiAgentEpisodeReplayBuffer", "capacity": 9}},
            UnsupportedError,
            "cannot fill the replay buffer of DQN",
        ),
    ],
)
def test_what_is_not_served_with_several_agents_is_refused(settings, error, words):
    config = configure("runner", lambda _: MultiRig(observations=LEVEL), policies={"p"}, **settings)
    with built(config) as algorithm:
        pytest.raises(error, warm_start, algorithm, recorded(action_space=FLOW)).match(words)
