"""``MeanStdFilter`` has the true statistics of all runners' observations, however often they are merged."""

import contextlib

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env.rllib.versions import HAS_RUNNER
from testkit.envs import Rig
from testkit.runners import running
from testkit.samplers import built, configure

if not HAS_RUNNER:
    pytest.skip("this Ray is too old for ExternalEnvRunner", allow_module_level=True)

from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter

PIPELINE = "env_to_module_connector"
SENSOR = spaces.Box(-1e3, 1e3, (2,))


def sensing(mean, seen):
    def script(env):
        random = np.random.default_rng(mean)
        with env.episode() as episode:
            while True:
                seen.append(random.normal([mean, -3], [5, 0.1]).astype(np.float32))
                episode.get_action(seen[-1])

    return Rig(script, observations=SENSOR)


def statistics(runner):
    [connector] = [own for own in runner._env_to_module.connectors if isinstance(own, MeanStdFilter)]
    return connector._filters[None].running_stats


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("flattened", [False, True])
def test_merging_gives_the_statistics_of_all_observations(flattened):
    def connectors(*arguments):
        return [FlattenObservations(), MeanStdFilter()] if flattened else [MeanStdFilter()]

    seen = []
    with contextlib.ExitStack() as stack:
        local, *remote = (
            stack.enter_context(running(sensing(mean, seen), worker_index=index, _env_to_module_connector=connectors))
            for index, mean in enumerate((80, 100, 140))
        )
        local.sample(num_timesteps=10)  # As in a checkpoint of a run that had no remote runners.
        merged = local.get_state()[PIPELINE]
        for sizes in ((20, 5), (1, 30), (0, 10), (15, 15)):
            for runner, size in zip(remote, sizes):
                runner.set_state({PIPELINE: merged})
                runner.sample(num_timesteps=size)
            merged = local._env_to_module.merge_states([runner.get_state()[PIPELINE] for runner in remote])
        stat = statistics(local)
        assert stat.n == len(seen)
        assert stat.mean == pytest.approx(np.mean(seen, axis=0, dtype=float), rel=1e-6)
        assert stat.std == pytest.approx(np.std(seen, axis=0, ddof=1, dtype=float), rel=1e-5)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.usefixtures("ray_cluster")
def test_training_with_a_remote_runner_keeps_the_mean():
    config = configure("runner", lambda context: sensing(100, []), runners=1)
    with built(config.env_runners(env_to_module_connector=lambda *_, **__: MeanStdFilter())) as algorithm:
        for _ in range(6):
            algorithm.train()
        stat = statistics(algorithm.env_runner)
    assert stat.n == 6 * 64 + 1
    assert (stat.mean[0], stat.std[0]) == (pytest.approx(100, abs=1), pytest.approx(5, abs=1))
