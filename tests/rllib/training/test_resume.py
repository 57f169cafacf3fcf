"""A trainer is killed, and the next one goes on with all that the last save held."""

import contextlib

import numpy as np
import pytest

from safe_external_env import load_policy, train

from .support import Duel, Valve, config_of, connected, free_address, noted, saves_in, trainer, wait_for, watched

pytestmark = [pytest.mark.slow, pytest.mark.timeout(500), pytest.mark.usefixtures("ray_cluster")]


def kill_and_resume(config, tmp_path, listen):
    folder = tmp_path / "run"
    rig = config.env({**config.env_config, "tick": 0.002})
    with connected(rig, listen) if listen else contextlib.closing(rig):
        first = watched(config, tmp_path / "killed")
        with trainer(first, folder, listen=listen, save_every=1e-9) as process:
            wait_for(lambda: sum(save.weights_version > 2 for save in saves_in(folder)) >= 2, process)
        save = saves_in(folder)[-1]
        result = train(watched(config, tmp_path / "resumed"), folder, listen=listen, steps=save.steps + 1)

    (saved, saved_version), (resumed, version) = (
        noted(tmp_path / "killed", save.steps),
        noted(tmp_path / "resumed", "first"),
    )
    np.testing.assert_equal(resumed, saved)
    assert saved_version == save.weights_version
    assert version >= 1_000_000  # Above all that the killed trainer may have used since its last save.
    [(weights, *others)] = noted(tmp_path / "resumed", "served")
    for module_id, own in (weights if config.is_multi_agent else {"default_policy": weights}).items():
        np.testing.assert_equal(own, {name: saved["weights and targets"][module_id][name] for name in own})
    np.testing.assert_equal(others, [version, save.steps, saved["filter"]])
    assert saves_in(folder)[-1].steps == result["num_env_steps_sampled_lifetime"] > save.steps
    return saved, noted(tmp_path / "resumed", saves_in(folder)[-1].steps)[0]


@pytest.mark.parametrize(
    ("name", "place"),
    [
        *[(name, "listen") for name in ("PPO", "APPO", "SAC", "DQN")],  # These start no runner, and so are cheap.
        ("PPO", "one machine"),
        *[pytest.param(name, "one machine", marks=pytest.mark.long) for name in ("APPO", "SAC", "DQN")],
    ],
)
def test_all_that_learning_needs_comes_back_after_sigkill(name, place, tmp_path, no_exports):
    config = config_of(name, Valve)
    if place == "listen":  # APPO's is remote by default, which the other place covers.
        config.learners(num_learners=0)
    saved, after_one_iteration = kill_and_resume(config, tmp_path, free_address() if place == "listen" else None)

    # Otherwise they would be equal with no restore.
    assert saved["filter"][0][0] > 0
    if name == "PPO":
        assert saved["curr_kl_coeffs_per_module"] != [pytest.approx(0.2)] and saved["entropy"][0] < 0.00999
    if name == "SAC":
        assert saved["curr_log_alpha"] != [0.0] and saved["last_update_ts_by_mid"] != [0]
        assert after_one_iteration["curr_log_alpha"] != saved["curr_log_alpha"]


@pytest.mark.parametrize(
    ("name", "place"), [("DQN", "listen"), pytest.param("PPO", "one machine", marks=pytest.mark.long)]
)
def test_several_agents_get_a_policy_file_for_each_module(name, place, tmp_path):
    config = config_of(name, Duel).multi_agent(policies={"left", "right"}, policy_mapping_fn=lambda agent, *_: agent)
    config._env_to_module_connector = None
    if name == "DQN":
        config.replay_buffer_config["type"] = "MultiAgentPrioritizedEpisodeReplayBuffer"
    kill_and_resume(config, tmp_path, free_address() if place == "listen" else None)

    files = {file.name: load_policy(file).snapshot for file in (tmp_path / "run").glob("*.onnx")}
    actions = {file: snapshot.action_space.n for file, snapshot in files.items()}
    assert actions == {"best.left.onnx": 2, "best.right.onnx": 3, "latest.left.onnx": 2, "latest.right.onnx": 3}
    last = saves_in(tmp_path / "run")[-1]
    assert (last.weights_version, last.score) == (files["latest.left.onnx"].version, 3.0)
