"""A later Ray that lacks a name costs only the feature that needs it."""

import functools
import subprocess
import sys

import pytest

from safe_external_env import ExternalEnvRunner, UnsupportedError
from testkit.envs import Rig, endless
from testkit.runners import config_for, running
from testkit.samplers import configure, needs_runner, rows

pytestmark = needs_runner

WITHOUT_EXTERNAL_ENV = """
import sys
import ray.rllib
sys.modules["ray.rllib.env.external_env"] = sys.modules["ray.rllib.env.external_multi_agent_env"] = None

from testkit.envs import MultiRig, Rig
from testkit.runners import play_episode, running

for rig in (Rig, MultiRig):
    with running(rig(lambda env: play_episode(env, 3))) as runner:
        print(len(runner.sample(num_episodes=1)[0]))
"""


@pytest.mark.slow
def test_a_ray_with_no_external_env_still_trains_on_the_runner(pytestconfig):
    command = [sys.executable, "-c", WITHOUT_EXTERNAL_ENV]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=110)
    assert done.stdout.split() == ["3", "3"], done.stderr
    assert "This version of Ray has no ExternalEnv" in done.stderr


def test_without_the_registry_only_envs_by_name_are_lost(monkeypatch):
    monkeypatch.delattr("ray.tune.registry._global_registry")
    with running(Rig(endless)) as runner:
        assert len(rows(runner.sample(num_timesteps=2))) == 2
    pytest.raises(UnsupportedError, ExternalEnvRunner, configure("runner", "my-rig")).match("the env's class")


def test_without_rllibs_offline_writer_only_rows_of_steps_are_lost(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ray.rllib.offline.offline_env_runner", None)
    env = Rig(endless)
    with running(env, config_for(env, output=str(tmp_path))) as runner:
        runner.sample(num_episodes=1)
    assert len(list(tmp_path.rglob("*.parquet"))) == 1
    rows_of_steps = configure("runner", output=str(tmp_path), output_write_episodes=False)
    pytest.raises(UnsupportedError, ExternalEnvRunner, rows_of_steps).match("output_write_episodes=True")


def test_without_the_counter_for_prometheus_the_runner_samples_and_warns(caplog):
    with running(Rig(endless)) as runner:
        del runner._metrics_num_env_steps_sampled
        assert len(rows(runner.sample(num_timesteps=2))) == 2
    assert "counter of sampled steps" in caplog.text


def test_without_the_method_that_it_replaces_the_runner_is_refused_and_rllibs_is_chosen(monkeypatch):
    """Or RLlib's own loop would call reset() and step() on an env that has neither."""
    from safe_external_env.rllib import choice

    monkeypatch.delattr("ray.rllib.env.single_agent_env_runner.SingleAgentEnvRunner._sample")
    pytest.raises(UnsupportedError, ExternalEnvRunner, configure("runner")).match(r"SingleAgentEnvRunner\._sample")
    with running(Rig(endless)) as runner:
        assert "SingleAgentEnvRunner._sample" in choice.reasons[runner]


@pytest.mark.usefixtures("ray_cluster")
def test_without_the_clusters_store_nothing_is_shared_and_the_log_says_so(monkeypatch, caplog):
    from safe_external_env.rllib.runner import shared_values

    value = shared_values.SharedValue("logs", "name")
    value.put(b"kept")
    assert value.get() == b"kept"
    monkeypatch.delattr("ray.experimental.internal_kv.internal_kv_get_gcs_client")
    monkeypatch.setattr(shared_values, "_has_store", functools.cache(shared_values._has_store.__wrapped__))
    value.put(b"lost")
    assert value.get() == b""
    assert "key-value store" in caplog.text
