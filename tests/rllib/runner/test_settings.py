"""Each setting of RLlib's config works on our runners, or is refused when the algorithm is built."""

import sys

import numpy as np
import pytest

from safe_external_env import DriverStoppedError, ExternalEnvRunner, UnsupportedError
from safe_external_env.rllib.versions import HAS_RUNNER
from testkit.envs import ACTIONS, OBSERVATIONS, MultiRig, Rig, endless, obs
from testkit.runners import config_for, for_agents, play_episode, report, running
from testkit.samplers import built, configure, rows, steps_sampled

if not HAS_RUNNER:
    pytest.skip("this Ray is too old for ExternalEnvRunner", allow_module_level=True)

import msgpack
import pyarrow.parquet
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.env.single_agent_episode import SingleAgentEpisode


def flaky_runner(script, **options):
    made = []
    config = configure("runner", lambda context: made.append(Rig(script, **options)) or made[-1])
    return ExternalEnvRunner(config=config.fault_tolerance(restart_failed_sub_environments=True)), made


@pytest.mark.parametrize("realtime", [False, True])
def test_restart_failed_sub_environments_builds_the_env_again_and_loses_nothing(realtime):
    def script(env):
        play_episode(env, 3)
        raise OSError("cable")

    runner, made = flaky_runner(script, realtime=realtime)
    try:
        assert [len(rows(runner.sample(num_timesteps=100))) for _ in range(3)] == [3, 3, 3]
        metrics = report(runner)
    finally:
        runner.stop()
    assert [env.closing.is_set() for env in made] == [True] * 3
    assert (metrics["external_env"]["episodes_ended"], metrics["episode_return_mean"]) == (3, 3)


def test_an_env_that_never_takes_a_step_is_not_restarted_for_ever():
    runner, made = flaky_runner(lambda env: 1 / 0)
    try:
        pytest.raises(DriverStoppedError, runner.sample).match("ZeroDivisionError")
    finally:
        runner.stop()
    assert len(made) == 11


@pytest.mark.parametrize("rig", [Rig, MultiRig])
def test_a_connector_is_given_the_last_actions_and_keeps_its_shared_data(rig):
    seen = []

    class Counter(ConnectorV2):
        def __call__(self, *, batch, shared_data, actions=None, **kwargs):
            shared_data["passes"] = shared_data.get("passes", 0) + 1
            seen.append((shared_data["passes"], actions))
            return batch

    env = rig(lambda env: play_episode(env, 3))
    with running(env, config_for(env).env_runners(env_to_module_connector=lambda *_: Counter())) as runner:
        taken = [[for_agents(env, row.action)] for row in rows(runner.sample(num_episodes=1))]
    assert seen == list(zip([1, 2, 3, 4], [None, *taken]))


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.usefixtures("ray_cluster")
def test_the_asynchronous_vector_mode_on_a_remote_runner():
    config = configure("runner", lambda context: Rig(endless), runners=1, gym_env_vectorize_mode="async")
    with built(config) as algorithm:
        assert steps_sampled(algorithm.train()) == 64


def recording(env, folder, **options):
    return running(env, config_for(env, batch_mode="complete_episodes").offline_data(output=str(folder), **options))


def recorded(folder):
    """The episodes of each file, read as RLlib reads them."""
    decode = pytest.importorskip("msgpack_numpy").decode
    files = [pyarrow.parquet.read_table(path)["item"].to_pylist() for path in sorted(folder.rglob("*.parquet"))]
    return [[SingleAgentEpisode.from_state(msgpack.unpackb(row, object_hook=decode)) for row in own] for own in files]


def test_each_episode_is_recorded_once_whatever_its_infos_hold(tmp_path):
    def script(env):
        while True:
            with env.episode() as episode:
                episode.get_action(obs(1))
                episode.log_returns(2, {"joints": {0: 1.5}, "serial": 2**100, "span": range(2)})
                episode.end(obs(3))

    with recording(Rig(script), tmp_path) as runner:
        sampled = [runner.sample(), runner.sample(num_episodes=2)]
    files = recorded(tmp_path)
    assert [[row[:6] for row in rows(own)] for own in files] == [[row[:6] for row in rows(own)] for own in sampled]
    assert files[0][0].get_infos(1) == {"joints": {"0": 1.5}, "serial": str(2**100), "span": "range(0, 2)"}


@pytest.mark.parametrize("keep", [False, True])
def test_files_hold_the_set_number_of_rows_and_the_rest_is_written_or_reported(tmp_path, caplog, keep):
    with recording(Rig(endless), tmp_path, output_max_rows_per_file=2, output_write_remaining_data=keep) as runner:
        runner.sample(num_episodes=5)
    assert list(map(len, recorded(tmp_path))) == [2, 2] + [1] * keep
    assert ("output_write_remaining_data" in caplog.text) != keep


def test_a_recording_that_cannot_be_made_is_refused_at_once(tmp_path, monkeypatch):
    with pytest.raises(UnsupportedError, match="several agents"), recording(MultiRig(), tmp_path):
        pass
    config = configure("runner", output=str(tmp_path), output_filesystem="s3")
    pytest.raises(UnsupportedError, ExternalEnvRunner, config).match("s3://")
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="directory"), recording(Rig(), tmp_path / "file"):
        pass
    monkeypatch.setitem(sys.modules, "msgpack_numpy", None)
    config = configure("runner", output=str(tmp_path))
    pytest.raises(UnsupportedError, ExternalEnvRunner, config).match("pip install msgpack-numpy")


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("as_episodes", [True, False])
def test_bc_learns_the_drivers_actions_from_a_recording(tmp_path, as_episodes):
    import torch
    from ray.rllib.algorithms.bc import BCConfig

    def expert(env):
        while True:
            with env.episode() as episode:
                for sign in (-1, 1) * 4:
                    episode.log_action(obs(sign), 3 if sign < 0 else 7)
                episode.end(obs(0))

    with recording(Rig(expert), tmp_path, output_write_episodes=as_episodes) as runner:
        runner.sample(num_episodes=16)
    config = BCConfig().environment(observation_space=OBSERVATIONS, action_space=ACTIONS).debugging(seed=0)
    config.training(train_batch_size_per_learner=32, lr=0.05).rl_module(model_config={"fcnet_hiddens": [16]})
    config.offline_data(input_=[str(tmp_path)], input_read_episodes=as_episodes, dataset_num_iters_per_learner=30)
    config.offline_data(map_batches_kwargs={"concurrency": 1}, materialize_mapped_data=True)
    config.offline_data(input_read_batch_size=4) if as_episodes else None
    with built(config) as algorithm:
        algorithm.train()
        module = algorithm.learner_group._learner.module["default_policy"]
        output = module.forward_inference({"obs": torch.tensor([obs(-1), obs(1)], dtype=torch.float32)})
    assert np.argmax(output["action_dist_inputs"].detach().numpy(), axis=1).tolist() == [3, 7]
