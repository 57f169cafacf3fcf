"""Our runners replace some of RLlib's methods, and would ignore a setting that a later Ray reads in one of them.

Ray keeps no list of who reads what, so this looks at the bytecode. When it fails, honour the new setting or have
``settings.obstacle`` name it, and then add it below.
"""

import inspect
from types import CodeType

import pytest

from safe_external_env.rllib.versions import HAS_RUNNER

if not HAS_RUNNER:
    pytest.skip("this Ray is too old for ExternalEnvRunner", allow_module_level=True)

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner

#: A setting that only the other methods read works by inheritance.
REPLACED = ("_sample", "make_env", "get_metrics", "stop")

#: What the replaced methods, RLlib's offline writer and the choice of a runner's class read from the config.
REVIEWED = frozenset(
    {
        # Honoured by our own code, or refused by it with a reason.
        *("callbacks_on_environment_created", "count_steps_by", "enable_env_runner_and_connector_v2", "env"),
        *("action_space", "policy_mapping_fn"),
        *("env_config", "episode_lookback_horizon", "episodes_to_numpy", "metrics_num_episodes_for_smoothing"),
        *("num_env_runners", "num_envs_per_env_runner", "remote_worker_envs", "restart_failed_sub_environments"),
        *("output", "output_compress_columns", "output_filesystem", "output_filesystem_kwargs"),
        *("output_max_rows_per_file", "output_write_episodes", "output_write_method"),
        *("output_write_method_kwargs", "output_write_remaining_data"),
        # Honoured by RLlib for any runner.
        *("create_env_on_local_worker", "custom_resources_per_env_runner", "env_runner_cls"),
        *("ignore_env_runner_failures", "max_num_env_runner_restarts", "max_requests_in_flight_per_env_runner"),
        *("num_cpus_per_env_runner", "num_gpus_per_env_runner", "restart_failed_env_runners"),
        # Nothing to decide: there is one env, which has a thread of its own and checks each call.
        *("disable_env_checking", "gym_env_vectorize_mode"),
    }
)


def names_in(code):
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # A nested function, lambda or comprehension.
            yield from names_in(constant)


def names_read_by(cls, methods, follow_calls=False):
    names, pending = set(), list(methods)
    while pending:
        method = inspect.getattr_static(cls, pending.pop(), None)
        if inspect.isfunction(method):
            new = set(names_in(inspect.unwrap(method).__code__)) - names
            names |= new
            if follow_calls:
                pending += new - {"sample"}  # That is a space's method. The runner's own is not replaced.
    return names


def unreviewed(stock):
    names = names_read_by(stock, REPLACED, follow_calls=True)
    names |= names_read_by(OfflineSingleAgentEnvRunner, vars(OfflineSingleAgentEnvRunner))
    names |= names_read_by(EnvRunnerGroup, ["__init__"])
    return names.intersection(vars(AlgorithmConfig())) - REVIEWED


@pytest.mark.parametrize("stock", [SingleAgentEnvRunner, MultiAgentEnvRunner])
def test_every_setting_that_the_installed_ray_reads_has_been_reviewed(stock):
    assert unreviewed(stock) == set()


def test_a_setting_that_a_later_ray_reads_is_noticed(monkeypatch):
    monkeypatch.setattr(SingleAgentEnvRunner, "_try_env_step", lambda self, _: self.config.gamma)
    assert unreviewed(SingleAgentEnvRunner) == {"gamma"}
