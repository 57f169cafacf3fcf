"""What the old API stack's sampler is told by a look at its caller, on the installed Ray, and what happens without it.

The other looks are tested with what they serve: actions of a space with a ``start`` in
tests/samplers/test_gymnasium_env.py, and what ``gymnasium.make`` has built in test_choice.py.
"""

import pytest

from safe_external_env import EnvClosedError, PolicyServer
from safe_external_env.rllib import callers
from testkit import samplers
from testkit.envs import ACTIONS, OBSERVATIONS, Rig, endless, eventually, obs
from testkit.samplers import rows, sampling

from ..remote.raw import greeted, last_messages

old_stacks = pytest.mark.parametrize("sampler", samplers.BASE_ENVS)


def break_policy(worker, monkeypatch):
    for method in ("compute_actions", "compute_actions_from_input_dict"):
        monkeypatch.setattr(worker.get_policy(), method, lambda *args, **kwargs: 1 / 0)


@old_stacks
def test_the_resets_that_build_a_worker_take_no_observation(sampler):
    env = Rig(endless)
    with sampling(sampler, env, seed=1, rollout_fragment_length=4) as worker:
        assert env.episode_stats().started == 0
        assert [row.observation[0] for row in rows(worker.sample())] == [0, 1, 2, 3]


@old_stacks
def test_an_error_inside_rllibs_sampler_closes_the_env(sampler, monkeypatch, caplog):
    env = Rig(endless)
    with sampling(sampler, env, rollout_fragment_length=4) as worker:
        worker.sample()
        break_policy(worker, monkeypatch)
        pytest.raises(ZeroDivisionError, worker.sample)
        eventually(env.closing.is_set)
    assert "cannot sample again" in caplog.text
    assert "action_timeout" not in caplog.text
    assert isinstance(env.reports[-1].error, EnvClosedError)
    assert "Ctrl-C or an error in sample()" in str(env.reports[-1].error)


@old_stacks
def test_that_is_a_crash_so_a_server_does_not_dismiss_its_clients(sampler, monkeypatch):
    server = PolicyServer(ACTIONS, OBSERVATIONS, port=0, dismiss_clients=True)
    with sampling(sampler, server) as worker:
        server.start()
        with greeted(server.address) as raw:
            raw.ask("start", "a")
            raw.send("get_action", "a", observation=obs(0))
            break_policy(worker, monkeypatch)
            pytest.raises(ZeroDivisionError, worker.sample)
            assert last_messages(raw) == []


@old_stacks
def test_a_sampler_that_cannot_be_watched_works_and_is_warned_of(sampler, monkeypatch, caplog):
    monkeypatch.setattr(callers, "sampling_generator", lambda caller: None)
    with sampling(sampler, Rig(endless), rollout_fragment_length=4) as worker:
        assert len(rows(worker.sample())) == 4
    assert "Give the env an action_timeout" in caplog.text
