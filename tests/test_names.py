"""What programs and pickles rely on in the package's top-level names, besides calling them."""

import inspect
import pickle
import threading

import gymnasium
import pytest

import safe_external_env as library
from testkit.samplers import needs_ray


class Own(library.SafeExternalEnv):
    pass


@pytest.mark.parametrize("name", ["SafeExternalEnv", "SafeExternalMultiAgentEnv", "PolicyServer"])
def test_an_env_class_shows_its_source_and_is_still_pickled_by_the_top_level(name):
    cls = getattr(library, name)
    assert inspect.getsource(cls).startswith(f"class {name}(")
    assert pickle.loads(pickle.dumps([cls, Own])) == [cls, Own]
    assert b"safe_external_env." not in pickle.dumps(cls)
    assert pickle.loads(f"csafe_external_env\n{name}\n.".encode()) is cls  # As release 0.2.0 wrote it.


def test_upstreams_names_give_our_classes_which_are_threads_and_gymnasium_envs():
    assert library.ExternalEnv is library.SafeExternalEnv
    assert library.ExternalMultiAgentEnv is library.SafeExternalMultiAgentEnv
    assert {library.SafeExternalEnv, threading.Thread, gymnasium.Env} <= set(library.ExternalMultiAgentEnv.__mro__)


@needs_ray
def test_the_classes_are_still_rllibs():
    from ray.rllib.env.external_env import ExternalEnv
    from ray.rllib.env.external_multi_agent_env import ExternalMultiAgentEnv

    assert issubclass(library.ExternalEnv, ExternalEnv)
    assert issubclass(library.ExternalMultiAgentEnv, ExternalMultiAgentEnv)
