"""What every sampler is promised, and deciding in the caller's thread."""

import threading

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import EpisodeClosedError, InvalidStepError, UnsupportedError
from safe_external_env.core import step_queue
from safe_external_env.core.capabilities import Capabilities, Feature
from safe_external_env.core.get_action import ActionRequest
from safe_external_env.core.turns import SOLO
from testkit.clock import Latch
from testkit.envs import Rig, answer, handle, lifecycle, obs, waiting_steps


def test_a_step_that_was_taken_and_lost_is_aborted_by_the_next_take(clock):
    with Rig(clock=clock) as env:
        call = clock.call(env.get_action, env.start_episode(), obs(0))
        handle(env).take()
        [last] = handle(env).take()
        with pytest.raises(EpisodeClosedError, match="sampler was interrupted"):
            call.result()
        assert last.last


def test_any_error_while_serving_aborts_at_once(clock):
    with Rig(clock=clock) as env:
        call = clock.call(env.get_action, env.start_episode(), obs(0))
        with pytest.raises(KeyboardInterrupt), handle(env).serving():
            handle(env).take()
            raise KeyboardInterrupt
        pytest.raises(EpisodeClosedError, call.result)


def test_steps_are_read_only():
    with Rig() as env:
        env.log_action(env.start_episode(), obs(0), 1)
        [step] = handle(env).take()
        pytest.raises(AttributeError, setattr, step, "actions", None)
        pytest.raises(AttributeError, setattr, step.turns[SOLO], "reward", 1)


def test_indices_are_small_and_none_serves_two_episodes_in_one_take():
    with Rig() as env:
        handle(env).attach(Capabilities(overlapping=True))
        seen = []
        for _ in range(3):
            for name in (env.start_episode(), env.start_episode()):
                env.log_action(name, obs(0), 1)
                env.end_episode(name, None)
            seen.append([step.episode.index for step in handle(env).take(bulk=True)])
    assert seen == [[0, 0, 1, 1]] * 3


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize(
    ("feature", "use"),
    [
        (Feature.FALLBACKS, lambda env: env.get_action(env.start_episode(), obs(0), timeout=0, fallback=1)),
        (Feature.BEST_ACTIONS, lambda env: env.start_episode(explore=False)),
    ],
)
def test_what_a_sampler_lacks_is_refused_whether_it_comes_before_or_after_the_call(feature, use, early):
    with Rig() as env:
        events = [lambda: handle(env).attach(Capabilities("Mine", {feature: UnsupportedError})), lambda: use(env)]
        events[early]()
        with pytest.raises(UnsupportedError, match=r"^Mine .* Drop "):
            events[not early]()


def test_unread_frames_are_bounded_in_bytes(clock):
    frame = np.zeros((720, 1280, 3), np.uint8)
    with Rig(observations=spaces.Box(0, 255, frame.shape, np.uint8), clock=clock) as env:
        env.start_episode("a")
        logger = clock.call(lambda: [env.log_action("a", frame, 1) for _ in range(60)])
        assert logger.blocked
        assert abs(env.episode_stats().unread_steps - step_queue.MAX_UNREAD_BYTES / frame.nbytes) < 2
        waiting_steps(env)
        logger.result()


class Decider:
    batch = 3

    def __init__(self, before=lambda: None, action=7):
        self.before, self.action, self.threads = before, action, []

    def __call__(self, steps, timeout):
        self.before()
        self.threads.append(threading.current_thread())
        return None if self.action is None else [({SOLO: self.action}, {SOLO: "why"}) for _ in steps]


def test_a_decider_answers_in_the_callers_thread_and_wakes_the_sampler_for_a_batch(clock):
    with Rig(clock=clock) as env:
        handle(env).set_decider(decider := Decider())
        sampler = clock.call(handle(env).take, bulk=True)
        assert env.get_action(env.start_episode("a"), obs(0)) == 7
        env.log_action("a", obs(1), 0)
        clock.settle()
        assert sampler.blocked
        assert env.get_actions({"a": obs(2)}) == {"a": 7}
        got = [(step.actions[SOLO], step.chooser, step.decisions[SOLO]) for step in sampler.result()]
        assert got == [(7, "policy", "why"), (0, "driver", "why"), (7, "policy", "why")]
        assert decider.threads == [threading.current_thread()] * 3


def test_a_decider_never_overtakes_a_step_that_it_declined(clock):
    with Rig(clock=clock) as env:
        handle(env).set_decider(decider := Decider(action=None))
        assert env.get_action(env.start_episode("a"), obs(0), timeout=0, fallback=1) == 1
        decider.action = 7
        call = clock.call(env.get_action, "a", obs(1))
        for step in waiting_steps(env):
            answer(env, step, 2)
        assert (call.result(), env.get_action("a", obs(2)), len(decider.threads)) == (2, 7, 2)


@pytest.mark.parametrize("meanwhile", ["timeout", "close"])
def test_a_decision_that_is_overtaken_reaches_no_motor(clock, meanwhile):
    latch = Latch(clock)
    with Rig(clock=clock) as env:
        handle(env).set_decider(Decider(latch.wait))
        call = clock.call(env.get_action, env.start_episode("a"), obs(0), timeout=1, fallback=1)
        clock.advance(1) if meanwhile == "timeout" else env.end_episode("a", None)
        latch.open()
        if meanwhile == "timeout":
            assert call.result() == 1
        else:
            pytest.raises(EpisodeClosedError, call.result)
        assert len(waiting_steps(env)) == (meanwhile == "timeout")


def test_a_late_decision_is_not_used_though_the_sampler_reads_it_at_the_first_chance(clock, monkeypatch):
    def read_and_poll(request, poll=ActionRequest.poll):
        if not lifecycle(env).interrupted():  # The lock is free, so the sampler's thread could run now.
            waiting_steps(env)
        return poll(request)

    monkeypatch.setattr(ActionRequest, "poll", read_and_poll)
    with Rig(clock=clock) as env:
        handle(env).set_decider(Decider(lambda: clock.advance(1)))
        assert env.get_action(env.start_episode(), obs(0), timeout=1, fallback=1) == 1
        assert env.episode_stats().late_actions == 1


def test_a_deciders_bad_action_aborts_the_episode_and_reaches_the_sampler():
    with Rig() as env:
        handle(env).set_decider(Decider(action=np.nan))
        pytest.raises(EpisodeClosedError, env.get_action, env.start_episode(), obs(0))
        pytest.raises(InvalidStepError, handle(env).take)
