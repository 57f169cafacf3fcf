"""What release 0.1.0 made public. Parameters may be added, with defaults; nothing may be removed or changed."""

import dataclasses
import inspect
import operator
import queue
import threading

import gymnasium
import pytest

import safe_external_env as library

from ..support.samplers import needs_ray, needs_runner

_EITHER_ENV = {
    "__init__": "action_space, observation_space, max_concurrent=None, *, on_limit='raise', idle_timeout=3600.0, "
    "action_timeout=None, realtime=False, exclusive=None",
    "run": "",
    "on_episode_closed": "report",
    "episode": "episode_id=None, training_enabled=True, *, timeout=None",
    "start_episode": "episode_id=None, training_enabled=True, *, timeout=None",
    "get_actions": "observations",
    "episode_stats": "",
    "open_episodes": "",
    "start": "",
    "close": "",
    "to_base_env": "make_env=None, num_envs=1, *args, **kwargs",
    "reset": "*, seed=None, options=None",
    "step": "action",
}
METHODS = {
    "SafeExternalEnv": {
        **_EITHER_ENV,
        "get_action": "episode_id, observation",
        "log_action": "episode_id, observation, action",
        "log_returns": "episode_id, reward, info=None",
        "end_episode": "episode_id, observation, *, truncated=False",
    },
    "SafeExternalMultiAgentEnv": {
        **_EITHER_ENV,
        "get_action": "episode_id, observation_dict",
        "log_action": "episode_id, observation_dict, action_dict",
        "log_returns": "episode_id, reward_dict, info_dict=None, multiagent_done_dict=None, "
        "multiagent_terminated_dict=None, multiagent_truncated_dict=None",
        "end_episode": "episode_id, observation_dict, *, truncated=False",
    },
    "Episode": {
        "get_action": "observation",
        "log_action": "observation, action",
        "log_returns": "reward, info=None, *done, **flags",
        "end": "observation, *, truncated=False",
        "keep_alive": "",
    },
    "EpisodeReport": {"__init__": "episode_id, outcome, steps, total_reward, duration, error, started_at"},
    "EpisodeStats": {"__init__": "started, open, ended, aborted, reaped, evicted, rejected, waiting, unread_steps"},
    "OpenEpisode": {"__init__": "episode_id, age, idle, steps, thread, started_at"},
}
ERRORS = {
    "SafeExternalEnvError": [Exception],
    "ActionTimeoutError": [queue.Empty, TimeoutError],
    "DeviceClaimedError": [RuntimeError],
    "DriverStoppedError": [RuntimeError],
    "EnvClosedError": [RuntimeError],
    "EpisodeClosedError": [ValueError],
    "InvalidStepError": [ValueError],
    "TooManyEpisodesError": [AssertionError],
    "UnsupportedError": [RuntimeError],
}
RUNNERS = ["ExternalEnvRunner", "ExternalMultiAgentEnvRunner"]


def still_takes(function, parameters):
    then = inspect.signature(eval(f"lambda self, {parameters}: None")).parameters
    now = inspect.signature(function).parameters
    essence = operator.attrgetter("kind", "default")

    def positional(table):
        return [name for name, each in table.items() if each.kind is each.POSITIONAL_OR_KEYWORD]

    added = [each for name, each in now.items() if name not in then]
    return (
        all(name in now and essence(now[name]) == essence(each) for name, each in then.items())
        and positional(now)[: len(positional(then))] == positional(then)
        and all(each.default is not each.empty for each in added)
    )


@pytest.mark.parametrize(
    ("function", "compatible"),
    [
        (lambda self, a, b=1, new=0, *, c=2, newer=0: None, True),
        (lambda self, a, b=5, *, c=2: None, False),
        (lambda self, a, new=0, b=1, *, c=2: None, False),
        (lambda self, a, b=1: None, False),
        (lambda self, a, b=1, *, c=2, required: None, False),
    ],
)
def test_the_comparison_allows_only_additions(function, compatible):
    assert still_takes(function, "a, b=1, *, c=2") is compatible


@pytest.mark.parametrize("name", METHODS)
def test_signatures_and_defaults(name):
    cls = getattr(library, name)
    assert [method for method, then in METHODS[name].items() if not still_takes(getattr(cls, method), then)] == []


def test_names_and_bases():
    assert {*METHODS, *ERRORS, *RUNNERS, "ExternalEnv", "ExternalMultiAgentEnv", "Outcome"} <= set(library.__all__)
    assert library.ExternalEnv is library.SafeExternalEnv
    assert library.ExternalMultiAgentEnv is library.SafeExternalMultiAgentEnv
    assert {library.SafeExternalEnv, threading.Thread, gymnasium.Env} <= set(library.ExternalMultiAgentEnv.__mro__)
    assert isinstance(library.Episode.id, property)
    for name, bases in ERRORS.items():
        assert {library.SafeExternalEnvError, *bases} <= set(getattr(library, name).__mro__)
    for value in ("ended", "aborted", "reaped", "evicted"):
        assert library.Outcome[value.upper()] == value
    with pytest.raises(dataclasses.FrozenInstanceError):
        library.EpisodeStats(*range(9)).open = 0


@needs_ray
def test_the_classes_are_still_rllibs():
    from ray.rllib.env.external_env import ExternalEnv
    from ray.rllib.env.external_multi_agent_env import ExternalMultiAgentEnv

    assert issubclass(library.ExternalEnv, ExternalEnv)
    assert issubclass(library.ExternalMultiAgentEnv, ExternalMultiAgentEnv)


@needs_runner
@pytest.mark.parametrize("name", RUNNERS)
def test_the_runners(name):
    runner = getattr(library, name)
    assert runner.max_backlog_steps is None
    assert still_takes(runner.__init__, "config, **kwargs")
