"""Our runners by themselves, with the test as the driver or with a script."""

import contextlib

import gymnasium
import numpy as np

from safe_external_env import SafeExternalMultiAgentEnv

from .envs import obs
from .samplers import built, configure


def config_for(env, **settings):
    multi_agent = isinstance(env, SafeExternalMultiAgentEnv)
    return configure("runner", lambda context: env, **{"policies": {"p"} if multi_agent else None, **settings})


@contextlib.contextmanager
def running(env, config=None, *, worker_index=None, attributes=None, **settings):
    """``worker_index`` is 0 for an algorithm's local runner, and from 1 for a remote one.

    With ``attributes``, the runner is a user's subclass of ours, which has those.
    """
    from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    from safe_external_env.rllib import choice

    with env:
        config = config or config_for(env, **settings)
        if config.is_multi_agent and not isinstance(config.env, (str, type)):  # Ray 2.53's runner takes no function.
            config.env = as_class(config.env)
        if attributes:
            runner = type("Runner", (choice.our_class(config),), attributes)(config=config, worker_index=worker_index)
        else:
            stock = MultiAgentEnvRunner if config.is_multi_agent else SingleAgentEnvRunner
            runner = choice.build(stock, config=config, worker_index=worker_index)
        try:
            if env.script is None and runner.env.handle.realtime:  # Have it serve the test.
                runner.sample(**{"num_episodes" if config.batch_mode == "complete_episodes" else "num_timesteps": 0})
            yield runner
        finally:
            runner.stop()


def as_class(creator):
    return type("Creator", (gymnasium.Env,), {"__new__": lambda cls, context: creator(context)})


@contextlib.contextmanager
def built_on(env, config):
    """An algorithm whose local runner serves this very env. A name would not do, since Ray pickles its creators."""
    _LENT.append(env)
    config.env = _Lent
    with env, built(config) as algorithm:
        yield algorithm


_LENT = []


class _Lent(gymnasium.Env):
    def __new__(cls, context):
        return _LENT.pop()


def for_agents(env, value, agents=("a",)):
    """``value`` as a call of this env takes it."""
    return dict.fromkeys(agents, value) if isinstance(env, SafeExternalMultiAgentEnv) else value


def play_episode(env, steps, reward=1.0, **options):
    with env.episode(**options) as episode:
        for t in range(steps):
            episode.get_action(for_agents(env, obs(t)))
            episode.log_returns(for_agents(env, reward))
        episode.end(for_agents(env, obs(steps)))


def agents(chunks):
    return [own for chunk in chunks for own in getattr(chunk, "agent_episodes", {None: chunk}).values()]


def column(chunks, name):
    return np.concatenate([own.get_extra_model_outputs(name) for own in agents(chunks)])


def report(runner):
    """The runner's metrics since its last report, as plain numbers."""

    def plain(node):
        return {key: plain(part) for key, part in node.items()} if isinstance(node, dict) else node.peek()

    return plain(runner.get_metrics())
