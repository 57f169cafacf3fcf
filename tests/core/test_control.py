"""Late actions, applied actions and best actions, as a sampler sees them."""

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import ActionTimeoutError, EpisodeClosedError, InvalidStepError
from safe_external_env.core import get_action, step_queue
from safe_external_env.core.capabilities import Capabilities
from safe_external_env.core.turns import SOLO
from testkit.envs import MultiRig, Rig, act, answer, catch_up, handle, obs, waiting_steps


def late(env, clock, episode_id, observation, fallback=9, timeout=1):
    call = clock.call(env.get_action, episode_id, observation, timeout=timeout, fallback=fallback)
    clock.advance(timeout)
    return call.result()


@pytest.mark.parametrize("taken", [False, True])
def test_a_late_action_is_replaced_marked_and_counted_and_the_episode_goes_on(clock, taken):
    with Rig(clock=clock) as env:
        call = clock.call(env.get_action, env.start_episode("a"), obs(0), timeout=1, fallback=9)
        early = waiting_steps(env) if taken else []
        clock.advance(0.5)
        assert call.blocked
        clock.advance(0.5)
        assert call.result() == 9

        call = clock.call(env.get_action, "a", obs(1), timeout=1, fallback=9)
        first, second = early + waiting_steps(env)
        answer(env, first, 1)
        clock.settle()
        assert call.blocked  # The late action went nowhere.
        answer(env, second, 2)
        assert call.result() == 2
        env.end_episode("a", obs(2))
        [last] = waiting_steps(env)
        assert (second.applied, second.late, second.turns[SOLO].info) == ({SOLO: 9}, True, {"fallback": True})
        assert (last.applied, last.late, last.turns[SOLO].info) == (None, False, {})
        assert (env.episode_stats().late_actions, env.reports[0].steps) == (1, 2)


@pytest.mark.parametrize("order", ["action, timeout, caller", "timeout, action, caller", "timeout, caller, action"])
def test_an_action_at_its_timeout_is_used_or_replaced_but_never_both(clock, order):
    with Rig(clock=clock) as env:
        call = clock.call(env.get_action, env.start_episode("a"), obs(0), timeout=1, fallback=9)
        [step] = waiting_steps(env)
        clock.hold(call)
        events = {
            "action": lambda: answer(env, step, 3),
            "timeout": lambda: clock.advance(1),
            "caller": lambda: clock.release(call),
        }
        for name in order.split(", "):
            events[name]()
        env.end_episode("a", obs(1))
        [last] = waiting_steps(env)
        got = (call.result(), last.applied, env.episode_stats().late_actions)
        assert got == ((3, None, 0) if order.endswith("caller") else (9, {SOLO: 9}, 1))


def test_a_timeout_with_no_fallback_aborts(clock):
    with Rig(clock=clock) as env:
        with pytest.raises(ActionTimeoutError, match=r"within timeout=1 s.*pass a fallback"):
            late(env, clock, env.start_episode("a"), obs(0), fallback=None)
        assert env.outcomes == {"a": "aborted"}


def test_action_timeout_bounds_an_unbroken_run_of_fallbacks(clock):
    with Rig(action_timeout=3, clock=clock) as env:
        env.start_episode("a")
        for breaks_the_run in (lambda: act(env, clock, "a", obs(0)), lambda: env.log_action("a", obs(0), 1)):
            assert [late(env, clock, "a", obs(0)) for _ in range(2)] == [9, 9]
            breaks_the_run()
            catch_up(env)
        assert [late(env, clock, "a", obs(0)) for _ in range(2)] == [9, 9]
        with pytest.raises(ActionTimeoutError, match="action_timeout=3"):
            late(env, clock, "a", obs(0))
        assert env.outcomes == {"a": "aborted"}
        last = waiting_steps(env)[-1]  # The step that timed out, taken back with what it carried.
        assert (last.last, last.applied, last.late) == (True, {SOLO: 9}, True)


@pytest.mark.parametrize(
    ("module", "bound", "value"), [(get_action, "MAX_FALLBACKS_IN_A_ROW", 3), (step_queue, "MAX_UNREAD_BYTES", 12e3)]
)
def test_fallbacks_that_nothing_reads_are_bounded(monkeypatch, module, bound, value):
    monkeypatch.setattr(module, bound, value)
    with Rig(observations=spaces.Box(0, 1, (1000,))) as env, env.episode() as episode:
        observation = np.zeros(1000, np.float32)
        assert [episode.get_action(observation, timeout=0, fallback=9) for _ in range(3)] == [9] * 3
        with pytest.raises(ActionTimeoutError, match="No action came in 4 steps"):
            episode.get_action(observation, timeout=0, fallback=9)


def test_an_applied_action_travels_with_the_next_step_and_the_info_keeps_the_proposed_one(clock):
    with Rig(actions=spaces.Box(-9, 9, (1,)), clock=clock) as env:
        call = clock.call(env.get_action, env.start_episode("a"), obs(0))
        answer(env, *waiting_steps(env), np.array([7], np.float32))
        action = call.result()
        env.log_applied("a", [5])
        env.log_applied("a", np.clip(action, -1, 1, out=action))
        action[0] = 0
        env.end_episode("a", obs(1))
        [last] = waiting_steps(env)
        assert (last.applied, last.late) == ({SOLO: [1]}, False)
        assert last.turns[SOLO].info == {"proposed_action": [7], "applied_action": [1]}


def test_several_agents_fall_back_together_and_are_overruled_one_by_one(clock):
    with MultiRig(clock=clock) as env, env.episode() as episode:
        seen = {"x": obs(0), "y": obs(0)}
        assert episode.get_action(seen, timeout=0, fallback={"x": 1, "y": 2, "z": 3}) == {"x": 1, "y": 2}
        episode.log_applied({"y": 5})
        episode.end(seen)
        last = waiting_steps(env)[-1]
        assert (last.applied, last.late) == ({"x": 1, "y": 5}, True)
        assert last.turns["x"].info == {"fallback": True}
        assert last.turns["y"].info == {"fallback": True, "proposed_action": 2, "applied_action": 5}


@pytest.mark.parametrize(
    ("rig", "mistake", "says"),
    [
        (Rig, lambda e: e.get_action(obs(5), timeout=1, fallback=10), "fallback: Bad action"),
        (Rig, lambda e: e.get_action(obs(5), timeout=1, fallback=np.nan), "fallback: Bad action"),
        (Rig, lambda e: e.get_action(obs(5), fallback=1), "Pass timeout"),
        (Rig, lambda e: e.log_applied("left"), "Bad action"),
        (MultiRig, lambda e: e.get_action({"x": obs(5)}, timeout=1, fallback={"y": 1}), r"lacks the agents \['x'\]"),
        (MultiRig, lambda e: e.get_action({"x": obs(5)}, timeout=1, fallback=1), "dict by agent id"),
        (MultiRig, lambda e: e.log_applied({"x": 2, "y": 2}), r"only the agents \['x'\]"),
    ],
)
def test_a_bad_fallback_or_applied_action_loses_nothing(rig, mistake, says):
    wrap = (lambda value: {"x": value}) if rig is MultiRig else (lambda value: value)
    with rig() as env, env.episode() as episode:
        episode.log_action(wrap(obs(0)), wrap(1))
        episode.log_returns(wrap(4))
        with pytest.raises(InvalidStepError, match=says):
            mistake(episode)
        episode.end(wrap(obs(1)))
        _, last = waiting_steps(env)
        [turn] = last.turns.values()
        assert (last.applied, turn.observation[0], turn.reward, turn.info) == (None, 1, 4, {})


def test_log_applied_needs_an_action_before_it(clock):
    with Rig(clock=clock) as env:
        with pytest.raises(InvalidStepError, match="there is none"):
            env.log_applied(env.start_episode("a"), 1)
        act(env, clock, "a", obs(0))
        call = clock.call(env.get_action, "a", obs(1))
        with pytest.raises(InvalidStepError, match="before the next observation"):
            env.log_applied("a", 1)
        env.end_episode("a", None)
        pytest.raises(EpisodeClosedError, call.result)


@pytest.mark.parametrize("timeout", [-1, "soon", float("nan")])
def test_a_bad_timeout_is_named(timeout):
    with Rig() as env, pytest.raises((TypeError, ValueError), match="timeout must be"):
        env.get_action(env.start_episode(), obs(0), timeout=timeout)


def test_control_passes_through_overrides_that_were_written_for_upstream():
    class Old(Rig):
        def start_episode(self, episode_id=None, training_enabled=True):
            return super().start_episode(episode_id, training_enabled)

        def get_action(self, episode_id, observation):
            return 10 * super().get_action(episode_id, obs(observation))

    with Old() as env, env.episode(training_enabled=False, explore=False) as episode:
        assert episode.get_action(4, timeout=0, fallback=2) == 20
        episode.end(None)
        first, last = waiting_steps(env)
        assert (first.episode.explore, first.episode.training_enabled, last.applied) == (False, False, {SOLO: 2})


def test_a_dead_policy_ends_in_the_safe_stop_on_time_though_episodes_are_short(clock):
    with Rig(action_timeout=2.5, clock=clock) as env:
        for name in "ab":
            assert late(env, clock, env.start_episode(name), obs(0)) == 9
            env.end_episode(name, None)
        call = clock.call(env.get_action, env.start_episode("c"), obs(0), timeout=1, fallback=9)
        clock.advance(0.5)
        pytest.raises(ActionTimeoutError, call.result)
        catch_up(env)
        assert late(env, clock, env.start_episode(), obs(0)) == 9


def test_a_sampler_that_takes_every_step_and_answers_none_is_dead_too(clock):
    """As the link is, when the server's policy hangs."""
    with Rig(action_timeout=2.5, clock=clock) as env:
        handle(env).attach(Capabilities(overlapping=True))
        for name in "abc":
            call = clock.call(env.get_action, env.start_episode(name), obs(0), timeout=1, fallback=9)
            taken = handle(env).take(bulk=True)
            clock.advance(1)
            if name != "c":
                assert call.result() == 9
                env.end_episode(name, None)
        assert taken
        pytest.raises(ActionTimeoutError, call.result).match("action_timeout")


def test_steps_that_a_lost_link_will_never_answer_do_not_count_against_the_next_policy(clock):
    with Rig(action_timeout=2.5, clock=clock) as env:
        handle(env).attach(Capabilities(overlapping=True))
        assert late(env, clock, env.start_episode("a"), obs(0)) == 9
        [step] = handle(env).take()
        handle(env).abort([step.episode], None, "because the link is lost")  # Its last step stays unread.
        clock.advance(60)
        assert late(env, clock, env.start_episode(), obs(0)) == 9
