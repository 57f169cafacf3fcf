import inspect

import pytest

from safe_external_env import EpisodeClosedError
from safe_external_env.core import history, notices, turns
from safe_external_env.core.capabilities import Capabilities
from testkit.envs import MultiRig, Rig, act, answer, handle, obs, waiting_steps


def test_an_idle_episode_is_reaped_at_its_deadline_with_no_sampler(clock, caplog):
    with Rig(idle_timeout=10, clock=clock) as env:
        _, line = env.start_episode("a"), inspect.currentframe().f_lineno
        clock.advance(9.5)
        assert env.reports == []
        clock.advance(0.5)
        assert env.outcomes == {"a": "reaped"}
        [warning] = caplog.records
        assert f"{__file__}:{line}" in warning.message
        clock.advance(3)
        with pytest.raises(EpisodeClosedError, match=r"was reaped 3\.0 s ago, after idle_timeout=10 s with no call"):
            env.get_action("a", obs(0))


@pytest.mark.parametrize("call", ["get_action", "log_action", "log_returns", "keep_alive", "bad input"])
def test_every_call_renews_the_lease(clock, call):
    with Rig(idle_timeout=10, clock=clock) as env, env.episode() as episode:
        clock.advance(9)
        {
            "get_action": lambda: act(env, clock, episode.id, obs(0)),
            "log_action": lambda: episode.log_action(obs(0), 1),
            "log_returns": lambda: episode.log_returns(1),
            "keep_alive": episode.keep_alive,
            "bad input": lambda: pytest.raises(ValueError, episode.get_action, "text"),
        }[call]()
        clock.advance(9)
        assert env.reports == []
        clock.advance(1)
        assert env.episode_stats().reaped == 1


def test_waiting_for_the_policy_is_not_idle(clock):
    with Rig(idle_timeout=10, clock=clock) as env:
        call = clock.call(env.get_action, env.start_episode(), obs(0))
        clock.advance(505)
        assert env.open_episodes()[0].idle == 0
        answer(env, *waiting_steps(env), 4)
        assert call.result() == 4
        clock.advance(9)
        assert env.reports == []
        clock.advance(1)
        assert env.episode_stats().reaped == 1


def test_the_default_is_an_hour_and_none_is_never(clock):
    with Rig(clock=clock) as default, Rig(idle_timeout=None, clock=clock) as never:
        default.start_episode(), never.start_episode()
        clock.advance(3599)
        assert default.reports == []
        clock.advance(1)
        assert default.episode_stats().reaped == 1
        clock.advance(1e9)
        assert never.reports == []


def test_reaping_goes_on_after_a_spell_with_no_episode(clock):
    with Rig(idle_timeout=1, clock=clock) as env:
        for count in (1, 2):
            env.start_episode()
            clock.advance(1)
            assert env.episode_stats().reaped == count
            clock.advance(100)


def test_a_reaped_episode_keeps_its_reward_and_is_truncated(clock):
    with Rig(idle_timeout=1, clock=clock) as env:
        act(env, clock, env.start_episode("a"), obs(7))
        env.log_returns("a", 2.5)
        clock.advance(1)
        [step] = waiting_steps(env)
        [turn] = step.turns.values()
        assert (turn.observation[0], turn.reward, turn.truncated, turn.terminated) == (7, 2.5, True, False)
        assert turn.info == {"observation_repeated": True}
        assert (env.reports[0].steps, env.reports[0].total_reward, env.reports[0].duration) == (1, 2.5, 1)


def test_a_mass_expiry_is_all_reaped_and_its_warnings_are_rationed(clock, caplog):
    with Rig(idle_timeout=100, clock=clock) as env:
        for _ in range(350):
            env.start_episode()
        clock.advance(100)
        assert len(env.reports) == 350
        assert len(caplog.records) == notices.BURST
        env.start_episode()
        clock.advance(100)
        assert f"{350 - notices.BURST} more like this were not logged" in caplog.records[-1].message


def test_a_renewed_episode_does_not_shield_a_younger_idle_one(clock):
    with Rig(idle_timeout=10, clock=clock) as env:
        env.start_episode("renewed"), env.start_episode("idle")
        clock.advance(9)
        env.log_returns("renewed", 0)
        clock.advance(1)
        assert env.outcomes == {"idle": "reaped"}


def test_closed_ids_are_remembered_up_to_a_bound(monkeypatch):
    monkeypatch.setattr(history, "MAX_REMEMBERED_IDS", 2)
    with Rig() as env:
        for name in "abc":
            env.end_episode(env.start_episode(name), None)
        assert list(env._finished) == ["b", "c"]
        with pytest.raises(EpisodeClosedError, match="already completed"):
            env.start_episode("b")
        with pytest.raises(EpisodeClosedError, match="not found"):
            env.log_returns("a", 1)
        assert env.start_episode("a") == "a"


def test_long_ids_are_remembered_up_to_a_bound_in_bytes():
    with Rig() as env:
        for number in range(300):
            env.end_episode(env.start_episode(str(number).rjust(60_000)), None)
        assert 0.9 < sum(map(len, env._finished)) / history.MAX_REMEMBERED_BYTES <= 1


def test_agents_that_have_left_an_episode_are_remembered_up_to_a_bound(monkeypatch):
    monkeypatch.setattr(turns, "MAX_FINISHED_AGENTS", 2)
    with MultiRig() as env:
        env.start_episode("a")
        for agent in range(4):
            env.log_action("a", {agent: obs(0)}, {agent: 0})
            env.log_returns("a", {}, None, {agent: True})
        with pytest.raises(ValueError, match="finished in an earlier step"):
            env.log_action("a", {1: obs(0)}, {1: 0})
        env.log_action("a", {0: obs(0)}, {0: 0})


class Touchy:
    def __getattr__(self, name):
        raise (AttributeError if name.startswith("_") else KeyError)(name)


def test_no_value_in_an_info_can_stop_the_reaper(clock):
    with Rig(idle_timeout=1, clock=clock) as env:
        act(env, clock, env.start_episode("a"), obs(0))
        env.log_returns("a", 0, {"k": Touchy()})
        clock.advance(1)
        assert env.outcomes == {"a": "reaped"}


def test_an_end_that_ctrl_c_cuts_short_leaves_the_lease(clock, monkeypatch):
    def interrupt(*args):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with Rig(idle_timeout=1, clock=clock) as env:
        monkeypatch.setattr("safe_external_env.core.lifecycle.EpisodeReport", interrupt)
        pytest.raises(KeyboardInterrupt, env.end_episode, env.start_episode("a"), None)
        clock.advance(1)
        assert env.outcomes == {"a": "reaped"}


def test_the_reaper_goes_on_after_the_last_episode_that_was_asked_for(clock):
    with Rig(idle_timeout=1, clock=clock) as env:
        handle(env).attach(Capabilities(episodes=1))
        env.start_episode("frozen")
        env.end_episode(env.start_episode("last"), None)
        clock.advance(1)
        assert env.outcomes == {"last": "ended", "frozen": "reaped"}
