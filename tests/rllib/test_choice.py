"""With no ``env_runner_cls``, an env of ours gets our runner, and everything else is as it was."""

import gc
import importlib
import logging
import subprocess
import sys

import gymnasium
import pytest
from gymnasium.spaces import Discrete
from gymnasium.wrappers import TimeLimit

import safe_external_env
from safe_external_env import UnsupportedError
from testkit import samplers
from testkit.envs import OBSERVATIONS, MultiRig, Rig, obs
from testkit.runners import as_class, play_episode
from testkit.samplers import chosen_runner, configure, rows, sampling

if not samplers.HAS_RUNNER:
    pytest.skip("this Ray is too old for ExternalEnvRunner", allow_module_level=True)

from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from safe_external_env.rllib import choice, wraps

BUILT = []


def counted(multi=False, **options):
    BUILT.append((MultiRig if multi else Rig)(lambda env: [play_episode(env, 5) for _ in range(9)], **options))
    return BUILT[-1]


@pytest.fixture
def runner_for():
    runners = []

    def build(env, **settings):
        if settings.get("policies") and callable(env):  # For several agents, Ray 2.53 takes no function.
            env = as_class(env)
        runners.append(chosen_runner(configure("runner", env, **settings)))
        return runners[-1]

    BUILT.clear()
    yield build
    for runner in runners:
        runner.stop()
    for env in BUILT:
        env.close()


@pytest.fixture
def register(monkeypatch):
    def add(**options):
        spec = gymnasium.envs.registration.EnvSpec("Counted-v0", f"{__name__}:counted", **options)
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)

    return add


@pytest.mark.parametrize("multi", [False, True])
@pytest.mark.parametrize("env", ["creator", "Counted-v0", "Counted", f"{__name__}:Counted-v0"])
def test_an_env_of_ours_is_built_once_and_gets_our_runner(runner_for, register, env, multi):
    register(kwargs={"multi": multi})
    runner = runner_for((lambda context: counted(multi)) if env == "creator" else env, policies=multi and {"p"})
    assert type(runner) is getattr(safe_external_env, f"External{'MultiAgent' * multi}EnvRunner")
    assert runner.env.envs == BUILT
    assert len(rows(runner.sample(num_episodes=2))) == 10
    runner.make_env()
    assert (len(BUILT), runner.env.envs[0]) == (2, BUILT[1])


def test_so_does_one_that_the_creator_gets_from_gymnasium(runner_for, register):
    register(kwargs={"realtime": True})
    runner = runner_for(lambda context: gymnasium.make("Counted-v0"))
    assert (choice.is_ours(runner), runner.env.envs) == (True, BUILT)


@pytest.mark.parametrize(
    ("env", "registered", "settings", "reason", "length"),
    [
        (lambda context: TimeLimit(counted(), 3), {}, {}, "wrapper", 3),
        (lambda context: TimeLimit(gymnasium.make("Counted-v0"), 3), {}, {}, "wrapper", 3),
        ("Counted-v0", {"max_episode_steps": 3}, {}, "wrapper", 3),
        ("Counted-v0", {}, {"env_config": {"max_episode_steps": 3}}, "wrapper", 3),
        ("Counted-v0", {}, {"num_envs_per_env_runner": 2}, "num_envs_per_env_runner", 5),
    ],
)
def test_what_only_rllibs_runner_can_serve_gets_that(runner_for, register, env, registered, settings, reason, length):
    register(**registered)
    runner = runner_for(env, **settings)
    assert type(runner) is SingleAgentEnvRunner
    assert reason in choice.reasons[runner]
    assert len(BUILT) == runner.num_envs
    assert len(runner.sample(num_episodes=1)[0]) == length


class FromOne(ConnectorV2):
    def recompute_output_observation_space(self, observation_space, action_space):
        return OBSERVATIONS

    def __call__(self, *, batch, **_):
        return batch


def test_a_connector_of_the_users_still_sees_observations_that_do_not_count_from_zero(runner_for):
    def creator(context):
        return counted(observations=Discrete(3, start=1))

    assert choice.is_ours(runner_for(creator))
    assert "`start`" in choice.reasons[runner_for(creator, _env_to_module_connector=lambda *_: FromOne())]


def test_rllibs_class_is_the_off_switch(runner_for):
    runner = runner_for(lambda context: counted(), env_runner_cls=SingleAgentEnvRunner)
    assert type(runner) is SingleAgentEnvRunner
    assert len(rows(runner.sample(num_episodes=1))) == 5


def test_an_env_that_is_refused_is_closed(runner_for):
    with pytest.raises(UnsupportedError, match=r"config\.multi_agent\(policies=") as refused:
        runner_for(lambda context: counted(multi=True))
    assert BUILT[0].closing.is_set()
    config = configure("runner", lambda context: counted(multi=True))
    exec(str(refused.value).splitlines()[-1].strip(), {"config": config})
    assert choice.is_ours(runner_for(config.env, policies=config.policies, policy_mapping_fn=config.policy_mapping_fn))


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("options", [{"multi": True}, {"realtime": True}])
def test_an_env_that_neither_runner_can_serve_is_closed_and_the_error_names_the_setting(runner_for, options):
    policies = {"p"} if "multi" in options else None
    with pytest.raises(UnsupportedError, match="because num_envs_per_env_runner is not 1"):
        runner_for(lambda context: counted(**options), num_envs_per_env_runner=2, policies=policies)
    assert [env.closing.is_set() for env in BUILT] == [True]
    gc.collect()


def test_callbacks_reach_the_env_as_they_do_in_a_vector_env():
    def side_by_side(env):
        while True:
            episodes = [env.start_episode(), env.start_episode()]
            env.get_actions(dict.fromkeys(episodes, obs(0)))
            for episode in episodes:
                env.end_episode(episode, obs(1))

    seen, rig = [], Rig(side_by_side)
    config = configure("runner").callbacks(on_episode_end=lambda env, env_index, **_: seen.append(env.envs[env_index]))
    with sampling("runner", rig, config) as runner:
        runner.sample(num_episodes=2)
        runner.env.unwrapped.set_attr("level", 3)
        assert runner.env.get_attr("level") == (3,)
        assert runner.env.call("episode_stats")[0].ended >= 2
    assert seen == [rig, rig]


def test_wrapping_twice_changes_nothing():
    before = EnvRunnerGroup._make_worker
    importlib.reload(wraps).install()
    assert EnvRunnerGroup._make_worker is before


def test_every_method_is_where_it_is_expected_and_one_that_has_moved_costs_a_warning(monkeypatch, caplog):
    wraps.install()
    assert caplog.records == []
    monkeypatch.delattr(EnvRunnerGroup, "_make_worker")
    wraps.install()
    [record] = caplog.records
    assert record.levelno == logging.WARNING
    assert "unless env_runner_cls names ours" in record.message


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [
        "import safe_external_env; assert 'ray' not in sys.modules; import ray.rllib.algorithms.ppo",
        pytest.param("import ray.rllib.algorithms.ppo, safe_external_env", marks=pytest.mark.long),
        pytest.param("import safe_external_env.rllib.runner.runners", marks=pytest.mark.long),
    ],
)
def test_a_plain_import_is_enough_before_or_after_rays(imports):
    check = "print(hasattr(sys.modules['ray.rllib.env.env_runner_group'].EnvRunnerGroup._make_worker, '__wrapped__'))"
    modules = "print({'safe_external_env.rllib.exit.job_exit', 'safe_external_env.lifecycle'} <= set(sys.modules))"
    command = [sys.executable, "-c", f"import sys; {imports}; {check}; {modules}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=110)
    assert done.stdout.split() == ["True", "True"], done.stderr
