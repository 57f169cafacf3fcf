"""Small rigs, configs that learn a little of everything, and trainers in processes that a test can kill."""

import contextlib
import copy
import itertools
import multiprocessing
import os
import pickle
import signal
import time

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from safe_external_env.rllib.versions import HAS_RUNNER

if not HAS_RUNNER:
    pytest.skip("this Ray is too old for train", allow_module_level=True)

import ray
import tree
from ray import cloudpickle
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.utils.numpy import convert_to_numpy

from safe_external_env import EpisodeClosedError, SafeExternalEnv, SafeExternalMultiAgentEnv, connect, train
from safe_external_env.rllib.rollback import finish_updates, weights_version
from safe_external_env.rllib.training import configs, saver
from safe_external_env.rllib.training.run import Plan, run
from safe_external_env.saves.folder import Folder
from testkit.clock import Call
from testkit.envs import eventually
from testkit.servers import free_port

LEVEL = Box(-1, 1, (1,), np.float32)
LENGTH = 5


class Valve(SafeExternalEnv):
    """Its n-th episode has the return n. Each hook adds a line to the file ``log``."""

    def __init__(self, config):
        self.options = config
        actions = Discrete(2) if config.get("discrete") else LEVEL
        super().__init__(actions, config.get("observations", LEVEL), realtime=config.get("realtime", False))
        self.note("built")

    def run(self):
        for number in itertools.count(1):
            with contextlib.suppress(EpisodeClosedError):
                self.play(number)

    def play(self, number, **options):
        with self.episode(**options) as episode:
            for step in range(self.options.get("length", LENGTH)):
                episode.get_action([np.sin(step + number)])
                time.sleep(self.options.get("tick", 0))
            episode.log_returns(number)
            episode.end([0.0])

    def on_episode_closed(self, report):
        self.note(f"{report.outcome.value} {report.error}")

    def note(self, line):
        if "log" in self.options:
            with open(self.options["log"], "a") as file:
                print(line, file=file)


class Duel(SafeExternalMultiAgentEnv):
    def __init__(self, config):
        super().__init__({"left": Discrete(2), "right": Discrete(3)}, {"left": LEVEL, "right": LEVEL})

    def run(self):
        while True:
            with contextlib.suppress(EpisodeClosedError), self.episode() as episode:
                episode.get_action({"left": [0.1], "right": [0.2]})
                episode.log_returns({"left": 1.0, "right": 2.0})
                episode.end({"left": [0.0], "right": [0.0]})


def config_of(name, env=Valve, **options):
    schedule = [[0, 0.01], [5000, 0.0001]]
    if name == "PPO":
        config = PPOConfig().training(minibatch_size=20, num_epochs=1, lr=schedule, entropy_coeff=schedule)
    elif name == "APPO":
        config = APPOConfig().training(lr=schedule, entropy_coeff=schedule, use_kl_loss=True)
        config.training(circular_buffer_num_batches=2, circular_buffer_iterations_per_batch=1)
    else:
        config = SACConfig().training(actor_lr=schedule) if name == "SAC" else DQNConfig().training(lr=schedule)
        config.training(replay_buffer_config={"capacity": 2000}, num_steps_sampled_before_learning_starts=30)
        config.training(target_network_update_freq=15)
    return (
        config.environment(env, env_config={"discrete": name == "DQN", **options})
        .training(train_batch_size_per_learner=20)
        .env_runners(rollout_fragment_length=10, env_to_module_connector=lambda *_, **__: MeanStdFilter())
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=20)
        .rl_module(model_config={"fcnet_hiddens": [4]})
    )


def train_here(config, folder, **plan):
    """As ``train``, but the driver runs in this process, which spares the start of a runner."""
    folder = Folder(folder)
    with folder.held_for_training():
        return run(configs.with_drivers(config, 0), config, folder, Plan(**plan))


def saves_in(folder):
    folder = Folder(folder)
    return folder.read().saves if folder.has_index() else []


def state_of(algorithm):
    """All that a save must hold, read with none of the code that saves it."""
    finish_updates(algorithm)
    [state] = [result.get() for result in algorithm.learner_group.foreach_learner(_state_of_learner)]
    state["filter"] = _filters_of(algorithm.env_runner)
    state["steps"] = algorithm.metrics.peek(("env_runners", "num_env_steps_sampled_lifetime"), default=0)
    state["iteration"] = algorithm.iteration
    state["learning starts"] = getattr(algorithm.config, "num_steps_sampled_before_learning_starts", None)
    if (buffer := algorithm.local_replay_buffer) is not None:
        episodes = buffer.episodes
        state["buffer"] = [(own.id_, own.get_observations(), own.get_actions(), own.get_return()) for own in episodes]
        state["steps by index"] = buffer._indices, buffer._tree_idx_to_sample_idx
        trees = getattr(buffer, "_module_to_sum_segment", {None: buffer._sum_segment})
        state["priorities"] = {module_id: own.value for module_id, own in trees.items()}
    return copy.deepcopy(state)


def served_by(algorithm):
    """For each runner that has the env: its weights, their version, its count of steps, and its filter's."""

    def served(runner):
        state = runner.get_state()
        return state["rl_module"], state["weights_seq_no"], runner.num_env_steps_sampled_lifetime, _filters_of(runner)

    group = algorithm.env_runner_group
    return group.foreach_env_runner(served, local_env_runner=not group.num_remote_env_runners())


def _filters_of(runner):
    filters = [own for own in runner._env_to_module.connectors if isinstance(own, MeanStdFilter)]
    statistics = tree.flatten([each.running_stats for own in filters for each in own._filters.values()])
    return [(own.n, own.mean, own.var) for own in statistics]


def _state_of_learner(learner):
    module_ids = list(learner.module.keys())
    state = {"weights and targets": learner.module.get_state(), "optimizers": learner._get_optimizer_state()}
    for name in ("curr_log_alpha", "curr_kl_coeffs_per_module", "last_update_ts_by_mid", "_last_update_ts_by_mid"):
        if hasattr(learner, name):
            state[name] = [float(np.sum(convert_to_numpy(getattr(learner, name)[key]))) for key in module_ids]
    if hasattr(learner, "entropy_coeff_schedulers_per_module"):
        schedules = learner.entropy_coeff_schedulers_per_module
        state["entropy"] = [float(schedules[key].get_current_value()) for key in module_ids]
    return state


def watched(config, notes):
    """Notes the state and the weights' version in ``notes``: before the "first" iteration, and by each save's steps.

    What the runners have before the first iteration is noted as "served".
    """
    notes.mkdir()

    def note(algorithm, name=None):
        state = state_of(algorithm)
        (notes / ".partial").write_bytes(pickle.dumps((state, weights_version(algorithm))))
        (notes / ".partial").rename(notes / (name or str(int(state["steps"]))))

    class Watched(config.algo_class):
        def train(self):
            if not (notes / "first").exists():
                (notes / "served").write_bytes(pickle.dumps(served_by(self)))
                note(self, "first")
            return super().train()

        def save_to_path(self, path):
            with self.env_runner._between_steps():  # A server's filter would go on learning.
                note(self)
                return super().save_to_path(path)

    config = config.copy()
    config.algo_class = Watched
    return config


def noted(notes, name):
    return pickle.loads((notes / str(name)).read_bytes())


def free_address():
    return f"127.0.0.1:{free_port()}"


@contextlib.contextmanager
def connected(env, address, **options):
    rig = Call(lambda: connect(env, f"ws://{address}", **options))
    try:
        yield env
    finally:
        env.close()
        rig.join(30)


# One process imports Ray and PyTorch, and each trainer is a fork of it.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "torch._dynamo"])


@contextlib.contextmanager
def trainer(config, folder, *, own_ray=False, **arguments):
    """``train`` in a process group of its own. It exports nothing, since each process's first export takes seconds."""
    variables = {}
    if not own_ray:
        variables = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address, "SAFE_EXTERNAL_ENV_SNAPSHOTS": "0"}
    process = _FORKS.Process(target=_train, args=(cloudpickle.dumps(config), folder, variables, arguments))
    process.start()
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def _train(config, folder, variables, arguments):
    os.setsid()
    os.environ.update(variables)
    saver.export_policy = lambda *_, **__: None
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
    try:
        train(pickle.loads(config), folder, **arguments)
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def wait_for(condition, process):
    eventually(lambda: time.sleep(0.02) or condition() or not process.is_alive(), patience=240)
    assert condition(), f"the trainer ended with {process.exitcode}"
