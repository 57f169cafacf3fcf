"""The ways in which long runs on remote runners go wrong."""

import gc
import os
import signal
import threading
import uuid
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray

from safe_external_env import SafeExternalEnv
from testkit.envs import ACTIONS, OBSERVATIONS, Rig, endless, eventually, obs
from testkit.samplers import built, configure, needs_runner, steps_sampled

pytestmark = [needs_runner, pytest.mark.slow, pytest.mark.usefixtures("ray_cluster"), pytest.mark.timeout(300)]
ON_THE_STOCK_RUNNER = pytest.param("face", marks=pytest.mark.long)


class Device(Rig):
    def __init__(self, config):
        super().__init__(
            lambda env: endless(env, 1000), exclusive=config["name"], realtime=config.get("realtime", False)
        )


def remotely(algorithm, function):
    return algorithm.env_runner_group.foreach_env_runner(function, local_env_runner=False)


@pytest.mark.parametrize("sampler", [ON_THE_STOCK_RUNNER, pytest.param("runner", marks=pytest.mark.every_version)])
def test_a_runner_that_is_killed_in_mid_episode_is_restarted_and_claims_the_device_again(sampler):
    config = configure(sampler, Device, runners=1).environment(env_config={"name": uuid.uuid4().hex})
    with built(config.fault_tolerance(env_runner_health_probe_timeout_s=60)) as algorithm:
        before = steps_sampled(algorithm.train())
        [pid] = remotely(algorithm, lambda runner: os.getpid())
        os.kill(pid, signal.SIGKILL)
        assert any(algorithm.train().get("num_env_steps_sampled_lifetime", 0) > before for _ in range(100))
        [holder] = remotely(algorithm, lambda runner: os.getpid())
        assert holder != pid
        with Device(config.env_config) as rival, pytest.raises(RuntimeError, match=f"process {holder}"):
            rival.start()


class Breaks(SafeExternalEnv):
    def __init__(self, config):
        self.log = config["log"]
        super().__init__(ACTIONS, OBSERVATIONS)

    def run(self):
        self.get_action(self.start_episode(), obs(0))
        self.read_the_encoder()

    def read_the_encoder(self):
        raise OSError("the cable is out")

    def on_episode_closed(self, report):
        self.log.write_text(repr(report.error))


@pytest.mark.parametrize("sampler", [ON_THE_STOCK_RUNNER, "runner"])
def test_when_run_raises_remotely_the_hook_runs_and_the_user_sees_their_traceback(sampler, tmp_path):
    log = tmp_path / "hook"
    config = configure(sampler, Breaks, runners=1, sample_timeout_s=5).environment(env_config={"log": log})

    def logged():
        output = stderr.read_text()
        return "in read_the_encoder" in output and "OSError: the cable is out" in output

    with built(config) as algorithm:
        # RLlib's own wrapper, which sleeps for a minute after an error before it lets the actor die.
        [actor] = algorithm.env_runner_group._worker_manager.actors().values()
        # The file that Ray copies to the user's terminal. To poll capfd would lose what is written during a read.
        stderr = Path(ray.get(actor.apply.remote(lambda _: ray._private.worker.global_worker.get_err_file_path())))
        actor.apply.remote(lambda runner: [runner.sample() for _ in range(2)])
        eventually(lambda: log.exists() and log.read_text() == "OSError('the cable is out')")
        eventually(logged)
        ray.kill(actor)


@pytest.mark.long
def test_twenty_trials_leave_no_thread_descriptor_or_claim():
    name, counts = uuid.uuid4().hex, []
    for trial in range(22):
        sampler, realtime = [("face", False), ("base_env", False), ("runner", False), ("runner", True)][trial % 4]
        config = configure(sampler, Device).environment(env_config={"name": name, "realtime": realtime})
        with built(config) as algorithm:
            algorithm.train()
        del algorithm
        gc.collect()
        counts.append((threading.active_count(), psutil.Process().num_fds()))
    # Since each sampler has run once: the first export of a snapshot starts a thread of tqdm's, which stays.
    assert counts[-1][0] <= counts[3][0]
    assert counts[-1][1] <= counts[3][1]


def test_an_env_that_holds_200_mb_trains_remotely_without_being_serialised():
    def create(config):
        env = Rig(endless)
        env.terrain = np.ones(200_000_000, np.uint8)  # Pickling the env would raise.
        return env

    with built(configure("runner", create, runners=1)) as algorithm:
        assert steps_sampled(algorithm.train()) == 64
        assert remotely(algorithm, lambda runner: runner.env.terrain.nbytes) == [200_000_000]


def test_a_bad_observation_on_a_remote_runner_comes_back_with_its_message():
    def script(env):
        env.get_action(env.start_episode(), np.array(["0", "1", "2"]))

    config = configure("runner", lambda config: Rig(script), runners=1)
    config.fault_tolerance(restart_failed_env_runners=False)
    message = r"(?s)in script.*Bad observation: expected numbers for Box.*<U1 array"
    with built(config) as algorithm, pytest.raises(RuntimeError, match=message):
        algorithm.train()
