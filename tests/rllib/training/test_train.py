"""Scores, refusals, rollbacks and a full disk, with the driver or the server in the test's process."""

import contextlib
import io
import logging
import resource
import shutil
import sys

import numpy as np
import pytest
import tree
from gymnasium.spaces import Box

from safe_external_env import DriverStoppedError, UnsupportedError, load_recording, play, train
from safe_external_env.saves.folder import Folder
from testkit.clock import Call
from testkit.envs import eventually

from ...cli.commands import run
from .files import contents
from .support import (
    MeanStdFilter,
    Valve,
    config_of,
    connected,
    free_address,
    noted,
    saves_in,
    state_of,
    train_here,
    watched,
)

pytestmark = [pytest.mark.timeout(300), pytest.mark.usefixtures("ray_cluster")]
ALWAYS = 1e-9  # For save_every: after each iteration.


def rllib_metrics(folder):
    from tensorboardX.proto.event_pb2 import Event

    found = {}
    for file in folder.glob("events.out.tfevents.*"):
        data = file.read_bytes()
        while data:
            length = int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            found.update({(value.tag, event.step): value.simple_value for value in event.summary.value})
    return found


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"steps": 0}, "steps must be"),
        ({"keep": 0}, "keep must be a whole number"),
        ({"drivers": None}, "drivers must be a whole number"),
        ({"save_every": "5 min"}, "save_every must be"),
        ({"listen": 9900}, "HOST:PORT"),
        ({"listen": "trainer"}, "HOST:PORT"),
        ({"listen": "127.0.0.1:99000"}, "HOST:PORT"),
        ({"listen": "127.0.0.1:9900", "drivers": 2}, "Leave drivers out"),
    ],
)
def test_a_bad_argument_is_refused_before_the_folder_is_made(arguments, problem, tmp_path):
    with pytest.raises((TypeError, ValueError), match=problem):
        train(config_of("PPO"), tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


def test_a_config_that_train_cannot_serve_is_refused(tmp_path):
    with pytest.raises(TypeError, match="config"):
        train(Valve, tmp_path)
    old_stack = {"enable_rl_module_and_learner": False, "enable_env_runner_and_connector_v2": False}
    with pytest.raises(UnsupportedError, match="new API stack"):
        train(config_of("PPO").api_stack(**old_stack), tmp_path)
    with pytest.raises(ValueError, match="second server"):
        train(config_of("PPO").evaluation(evaluation_interval=1), tmp_path, listen=free_address())


def test_a_second_trainer_builds_no_env(tmp_path):
    config = config_of("PPO", log=tmp_path / "log")
    with Folder(tmp_path / "run").held_for_training(), pytest.raises(ValueError, match="Another trainer"):
        train(config, tmp_path / "run", listen=free_address())
    assert not (tmp_path / "log").exists()


def test_a_score_is_the_mean_of_the_episodes_that_ended_since_the_last_save(tmp_path, no_exports):
    class Faulty(Valve):
        def play(self, number):
            if number % 4 == 2:
                with contextlib.suppress(OSError), self.episode() as episode:
                    for _ in range(5):
                        episode.get_action([0.0])
                    episode.log_returns(1000)
                    raise OSError
            else:
                super().play(number)

    result = train_here(config_of("PPO", Faulty), tmp_path, steps=60, save_every=ALWAYS, keep=1)
    scores = [(save.steps, save.score, save.episodes) for save in saves_in(tmp_path)]
    assert scores == [(20, pytest.approx(8 / 3), 3), (40, pytest.approx(20 / 3), 3), (60, pytest.approx(32 / 3), 3)]
    assert rllib_metrics(tmp_path)["ray/tune/num_env_steps_sampled_lifetime", 60] == 60

    # A run that has its steps does not move the rig again, and has nothing new to save.
    again = train_here(config_of("PPO", log=tmp_path / "log"), tmp_path, steps=60)
    assert again["training_iteration"] == result["training_iteration"] == len(saves_in(tmp_path)) == 3
    assert (tmp_path / "log").read_text() == "built\n"


def test_once_there_are_evaluation_episodes_only_they_count(tmp_path, no_exports):
    class Evaluating(Valve):
        def play(self, number):
            super().play(number, training_enabled=number != 6, explore=number != 6)

    train_here(config_of("PPO", Evaluating), tmp_path, steps=60, save_every=ALWAYS)
    assert [(save.score, save.evaluated) for save in saves_in(tmp_path)] == [(2.5, False), (6, True), (None, True)]


def test_an_ordinary_env_is_scored_by_rllibs_evaluation(tmp_path, no_exports):
    config = config_of("PPO").environment("CartPole-v1").evaluation(evaluation_interval=2, evaluation_duration=3)
    config.env_config = {}
    result = train_here(config, tmp_path, steps=40)
    [save] = saves_in(tmp_path)
    assert (save.evaluated, save.episodes) == (True, 3)
    assert save.score == pytest.approx(result["evaluation"]["env_runners"]["episode_return_mean"])


@pytest.mark.slow
def test_a_changed_space_or_model_is_refused_by_name(tmp_path, no_exports):
    train_here(config_of("PPO"), tmp_path, steps=20)
    before, unfiltered = contents(tmp_path), config_of("PPO")
    unfiltered._env_to_module_connector = None
    changes = {
        r"observation space was Box\(-1.0, 1.0, .* is now Box\(-2.0": config_of("PPO", observations=Box(-2, 2, (1,))),
        r"action space was Box.* is now Discrete\(2\)": config_of("PPO", discrete=True),
        r"fcnet_hiddens .* was \[4\], and is now \[5\]": config_of("PPO").rl_module(
            model_config={"fcnet_hiddens": [5]}
        ),
        "fcnet_activation": config_of("PPO").rl_module(model_config={"fcnet_hiddens": [4], "fcnet_activation": "relu"}),
        'algorithm was "PPO", and is now "SAC"': config_of("SAC"),
        "connectors was .*MeanStdFilter": unfiltered,
    }
    for problem, config in changes.items():
        with pytest.raises(ValueError, match=problem):
            train_here(config, tmp_path, steps=40)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_warm_start_is_made_once_and_its_credit_and_steps_outlive_a_smaller_buffer(tmp_path, no_exports):
    play(Valve({}), lambda observation: observation, episodes=8, record=tmp_path / "pid")
    config = config_of("SAC").training(num_steps_sampled_before_learning_starts=70)
    train_here(config, tmp_path / "run", steps=20, demonstrations=tmp_path / "pid")
    assert [(save.steps, save.weights_version) for save in saves_in(tmp_path / "run")] == [(0, 1), (20, 1)]

    config.training(replay_buffer_config={"capacity": 50})
    train_here(watched(config, tmp_path / "notes"), tmp_path / "run", steps=40, demonstrations=tmp_path / "missing")
    (resumed, version), (_, later_version) = noted(tmp_path / "notes", "first"), noted(tmp_path / "notes", 40)
    assert resumed["learning starts"] == 30 and later_version > version
    assert [total for *_, total in resumed["buffer"]] == [3, 4, 5, 6, 7, 8, 1, 2, 3, 4]


@pytest.mark.slow
def test_a_rollback_holds_at_the_next_start_and_keeps_the_buffer(tmp_path, no_exports):
    folder, config = tmp_path / "run", config_of("SAC")
    train_here(watched(config, tmp_path / "before"), folder, steps=80, save_every=ALWAYS)
    assert run("rollback", folder, "0002").status == 0
    train_here(watched(config, tmp_path / "after"), folder, steps=100)

    (good, _), (rejected, _) = noted(tmp_path / "before", 40), noted(tmp_path / "before", 80)
    resumed, version = noted(tmp_path / "after", "first")
    learned = ["weights and targets", "optimizers", "filter", "curr_log_alpha"]
    np.testing.assert_equal(resumed, {**rejected, **{part: good[part] for part in learned}})
    assert good["curr_log_alpha"] != rejected["curr_log_alpha"]
    *_, marker, _ = saves_in(folder)
    assert (marker.rollback_to, marker.weights_version, marker.steps, marker.score) == ("0002", version, 80, None)


@pytest.mark.slow
def test_a_rollback_reaches_a_paused_rig_and_its_recording_leads_to_the_save(tmp_path, monkeypatch):
    """The trainer is waiting for steps then, and would not finish its iteration."""
    monkeypatch.setenv("SAFE_EXTERNAL_ENV_TOKEN", "a token for the rigs")
    folder, address, algorithms, printed = tmp_path / "run", free_address(), [], io.StringIO()
    monkeypatch.setattr(sys, "stderr", printed)  # To poll capsys would lose what is written during a read.
    config = config_of("SAC", log=tmp_path / "log").callbacks(on_algorithm_init=Keep(algorithms))
    training = Call(
        lambda: train(watched(config, tmp_path / "notes"), folder, listen=address, save_every=ALWAYS, keep=99)
    )
    eventually(lambda: algorithms or not training.is_alive(), patience=200)
    [algorithm] = algorithms
    try:
        eventually(lambda: f"Waiting for a rig to connect to {address}" in printed.getvalue(), patience=200)
        with connected(Valve({"tick": 0.01}), address, record=tmp_path / "recording") as rig:
            eventually(lambda: len(saves_in(folder)) >= 4, patience=200)
            rig.pause()
            eventually(lambda: not rig.open_episodes())
            assert run("rollback", folder, "0002").status == 0
            eventually(lambda: saves_in(folder)[-1].rollback_to == "0002", patience=100)
            good, marker = saves_in(folder)[1], saves_in(folder)[-1]
            served = algorithm.env_runner.module.get_state()
            started = rig.episode_stats().started
            rig.resume()
            eventually(lambda: rig.episode_stats().ended > started)
    finally:
        algorithm.env_runner.env.close()
        training.join(100)

    [weights] = noted(tmp_path / "notes", good.steps)[0]["weights and targets"].values()
    np.testing.assert_equal(served, {name: weights[name] for name in served})
    episodes = list(load_recording(tmp_path / "recording"))
    assert episodes[started - 1].weights_versions[-1] < marker.weights_version <= episodes[started].weights_versions[0]
    versions = [save.weights_version for save in saves_in(folder)]
    assert versions == sorted(versions)
    assert (tmp_path / "log").read_text() == "built\n"  # Once, for its spaces, and never run.
    assert not any(b"a token for" in (content or b"") for content in contents(folder).values())


class Keep:
    """A callback that RLlib's copies of the config share, and that a checkpoint does not hold."""

    def __init__(self, algorithms):
        self.algorithms = algorithms

    def __call__(self, *, algorithm, **_):
        self.algorithms.append(algorithm)

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        return Keep, ([],)


def test_a_full_disk_costs_those_saves_and_training_goes_on(tmp_path, no_exports, caplog, monkeypatch):
    monkeypatch.setattr("safe_external_env.rllib.training.run._CHART_EVERY", 0)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(*, algorithm, **_):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]) if algorithm.iteration in (2, 3) else limits)

    try:
        train_here(config_of("PPO").callbacks(on_train_result=fill_the_disk), tmp_path, steps=80, save_every=ALWAYS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [(save.steps, save.episodes) for save in saves_in(tmp_path)] == [(20, 4), (80, 12)]
    assert sum("Cannot save" in line and "File too large" in line for line in caplog.messages) == 2
    assert sum("TensorBoard" in line for line in caplog.messages) == 1
    assert sorted(path.name for path in (tmp_path / "saves").iterdir()) == ["0001", "0002"]


def test_a_policy_that_cannot_be_exported_gets_one_warning(tmp_path, caplog):
    class OwnFilter(MeanStdFilter):
        pass

    config = config_of("PPO").env_runners(env_to_module_connector=lambda *_, **__: OwnFilter())
    train_here(config, tmp_path, steps=40, save_every=ALWAYS)
    warnings = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert sum("no policy file" in line for line in warnings) == 1
    assert len(saves_in(tmp_path)) == 2 and not list(tmp_path.rglob("*.onnx"))


def test_a_driver_that_fails_is_saved_and_raises(tmp_path, no_exports):
    class Breaks(Valve):
        def run(self):
            for number in range(6):
                self.play(number)
            raise OSError("unplugged")

    with pytest.raises(DriverStoppedError):
        train_here(config_of("SAC", Breaks), tmp_path)
    assert [save.steps for save in saves_in(tmp_path)] == [30]


@pytest.mark.slow
def test_a_diverged_or_damaged_save_is_not_resumed_from(tmp_path, no_exports, caplog):
    def diverge(*, algorithm, **_):
        if algorithm.iteration == 3:
            next(algorithm.learner_group._learner.module["default_policy"].parameters()).data.fill_(np.inf)

    folder = tmp_path / "run"
    train_here(config_of("PPO").callbacks(on_train_result=diverge), folder, steps=60, save_every=ALWAYS)
    shutil.rmtree(folder / "saves" / "0002" / "learner_group")
    train_here(watched(config_of("PPO"), tmp_path / "notes"), folder, steps=80)
    assert [(save.rejected, save.rollback_to) for save in saves_in(folder)][2:4] == [(True, None), (False, "0001")]
    assert any("damaged" in line and "0002" in line for line in caplog.messages)
    resumed, _ = noted(tmp_path / "notes", "first")
    assert resumed["steps"] == 60
    assert np.isfinite(np.concatenate(tree.flatten(resumed["weights and targets"]), None)).all()


@pytest.mark.slow
def test_a_save_made_with_listen_is_a_checkpoint_of_the_users_config(tmp_path, no_exports):
    from ray.rllib.algorithms.algorithm import Algorithm

    address = free_address()
    with connected(Valve({"tick": 0.002}), address):
        train(watched(config_of("PPO"), tmp_path / "notes"), tmp_path / "run", listen=f"ws://{address}", steps=1)
    [save] = saves_in(tmp_path / "run")
    algorithm = Algorithm.from_checkpoint(tmp_path / "run" / "saves" / save.name)
    try:
        assert algorithm.config.env is Valve
        saved, _ = noted(tmp_path / "notes", save.steps)
        np.testing.assert_equal(state_of(algorithm)["weights and targets"], saved["weights and targets"])
    finally:
        algorithm.stop()
