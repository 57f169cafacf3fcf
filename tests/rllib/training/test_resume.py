"""A trainer is killed, and the next one goes on with all that the last save held."""

import contextlib

import numpy as np
import pytest
import ray

from safe_external_env import load_policy, train

from .support import Duel, Valve, config_of, connected, free_address, noted, saves_in, trainer, wait_for, watched

pytestmark = [pytest.mark.slow, pytest.mark.timeout(500), pytest.mark.usefixtures("ray_cluster")]


def kill_and_resume(config, tmp_path, listen):
    folder, variables = tmp_path / "run", {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    rig = config.env({**config.env_config, "tick": 0.002})
    with connected(rig, listen) if listen else contextlib.closing(rig):
        first = watched(config, tmp_path / "killed")
        with trainer(first, folder, variables=variables, listen=listen, save_every=1e-9) as process:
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
    assert saves_in(folder)[-1].steps == result["num_env_steps_sampled_lifetime"] > save.steps
    return saved, noted(tmp_path / "resumed", saves_in(folder)[-1].steps)[0]


@pytest.mark.parametrize("place", ["one machine", "listen"])
@pytest.mark.parametrize("name", ["PPO", "APPO", "SAC", "DQN"])
def test_all_that_learning_needs_comes_back_after_sigkill(name, place, tmp_path):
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
    latest = load_policy(tmp_path / "run" / "latest.onnx")
    assert latest.snapshot.version == saves_in(tmp_path / "run")[-1].weights_version


@pytest.mark.parametrize("place", ["one machine", "listen"])
def test_several_agents_get_a_policy_file_for_each_module(place, tmp_path):
    config = config_of("PPO", Duel).multi_agent(policies={"left", "right"}, policy_mapping_fn=lambda agent, *_: agent)
    config._env_to_module_connector = None
    kill_and_resume(config, tmp_path, free_address() if place == "listen" else None)

    files = {file.name: load_policy(file).snapshot.action_space.n for file in (tmp_path / "run").glob("*.onnx")}
    assert files == {"best.left.onnx": 2, "best.right.onnx": 3, "latest.left.onnx": 2, "latest.right.onnx": 3}
    assert saves_in(tmp_path / "run")[0].score == 3.0
