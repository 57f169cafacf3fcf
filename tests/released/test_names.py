"""What earlier releases made public. Parameters may be added, with defaults; nothing may be removed or changed."""

import dataclasses
import inspect
import operator
import pickle
import queue
import threading

import gymnasium
import pytest

import safe_external_env as library
from testkit.samplers import needs_ray, needs_runner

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
_START = "episode_id=None, training_enabled=True, *, timeout=None, explore=True"
_EPISODE = {
    **METHODS["Episode"],
    "get_action": "observation, *, timeout=None, fallback=None",
    "log_applied": "action",
}
METHODS_OF_0_2_0 = {
    "SafeExternalEnv": {
        "episode": _START,
        "start_episode": _START,
        "get_action": "episode_id, observation, *, timeout=None, fallback=None",
        "log_applied": "episode_id, action",
    },
    "SafeExternalMultiAgentEnv": {"get_action": "episode_id, observation_dict, *, timeout=None, fallback=None"},
    "Episode": _EPISODE,
    "AsyncEpisode": _EPISODE,
    "EpisodeStats": {"__init__": METHODS["EpisodeStats"]["__init__"] + ", late_actions=0, lost_steps=0"},
    **{
        server: {
            "__init__": "action_space, observation_space, max_concurrent=None, *, host='127.0.0.1', port=9900, "
            "token=None, ssl=None, origins=(), **env_arguments"
        }
        for server in ("PolicyServer", "MultiAgentPolicyServer")
    },
    "PolicyClient": {
        "__init__": "address, inference_mode='local', update_interval=10.0, session=None, *, token=None, ssl=None, "
        "link_timeout=2.0, on_episode_closed=None",
        "episode": _START,
        "start_episode": _START,
        "get_action": "episode_id, observation, *, timeout=None, fallback=None",
        "get_actions": "observations",
        "log_action": "episode_id, observation, action",
        "log_applied": "episode_id, action",
        "log_returns": "episode_id, reward, info=None, multiagent_done_dict=None, **flags",
        "end_episode": "episode_id, observation, *, truncated=False",
        "update_policy_weights": "",
        "episode_stats": "",
        "close": "",
    },
}
FUNCTIONS = {
    "play": "env, policy, *, episodes=None",
    "connect": "env, address, *, inference_mode='local', token=None, ssl=None, link_timeout=2.0, episodes=None",
    "export_policy": "algorithm_or_checkpoint, path, *, module_id=None",
    "load_policy": "path",
}
ERRORS = {
    "InvalidPolicyError": [ValueError],
    "LinkError": [ConnectionError],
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


def still_takes(function, parameters, first="self, "):
    then = inspect.signature(eval(f"lambda {first}{parameters}: None")).parameters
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


@pytest.mark.parametrize(("name", "methods"), [*METHODS.items(), *METHODS_OF_0_2_0.items()])
def test_signatures_and_defaults(name, methods):
    cls = getattr(library, name)
    assert [method for method, then in methods.items() if not still_takes(getattr(cls, method), then)] == []


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    assert still_takes(getattr(library, name), FUNCTIONS[name], first="")


class Own(library.SafeExternalEnv):
    pass


@pytest.mark.parametrize("name", ["SafeExternalEnv", "SafeExternalMultiAgentEnv", "PolicyServer"])
def test_an_env_class_shows_its_source_and_is_still_pickled_by_the_top_level(name):
    cls = getattr(library, name)
    assert inspect.getsource(cls).startswith(f"class {name}(")
    assert pickle.loads(pickle.dumps([cls, Own])) == [cls, Own]
    assert b"safe_external_env." not in pickle.dumps(cls)
    assert pickle.loads(f"csafe_external_env\n{name}\n.".encode()) is cls  # As release 0.2.0 wrote it.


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
