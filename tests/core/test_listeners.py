"""What a listener hears, and what the log says of an abort."""

import logging

import pytest

from safe_external_env import TooManyEpisodesError
from safe_external_env.core.listeners import Listener
from safe_external_env.core.turns import SOLO
from testkit.envs import Rig, eventually, handle, obs, waiting_steps


class Diary(Listener):
    def __init__(self):
        self.events = []

    def start_failed(self, record):
        self.events.append(("start failed", record.episode_id))

    def opened(self, record, now):
        self.events.append(("opened", record.rig))

    def observed(self, record, observations, now):
        self.events.append(("observed", observations[SOLO][0]))

    def acted(self, record, actions, chosen_by, latency, weights_version, now):
        self.events.append((chosen_by, actions[SOLO], latency, weights_version))

    def replaced(self, record, actions, fallback):
        self.events.append(("replaced", actions[SOLO], fallback))

    def credited(self, record, rewards, infos, endings):
        self.events.append(("credited", rewards[SOLO]))

    def closed(self, record, observations, terminated, now):
        self.events.append((record.report.outcome, observations[SOLO][0], terminated))

    def hook_returned(self, record):
        self.events.append("hook returned")


def test_it_hears_each_call_in_order_with_who_chose_and_how_long_that_took(clock):
    diary = Diary()
    with Rig(max_concurrent=1, clock=clock, hook=lambda report: diary.events.append("hook")) as env:
        handle(env).rig = "left"
        handle(env).lifecycle.listen(diary)
        call = clock.call(env.get_action, env.start_episode("a"), obs(1))
        clock.advance(0.25)
        handle(env).answer(waiting_steps(env), [{SOLO: 4}], weights_version=7)
        call.result()
        env.log_applied("a", 5)
        env.log_returns("a", 2)
        call = clock.call(env.get_action, "a", obs(2), timeout=1, fallback=9)
        clock.advance(1)
        call.result()
        env.log_action("a", obs(3), 6)
        pytest.raises(TooManyEpisodesError, env.start_episode, "b")
        env.end_episode("a", obs(4))
    assert diary.events == [
        ("opened", "left"),
        ("observed", 1),
        ("policy", 4, 0.25, 7),
        ("replaced", 5, False),
        ("credited", 2),
        ("observed", 2),
        ("fallback", 9, 1, None),
        ("observed", 3),
        ("driver", 6, 0, None),
        ("start failed", "b"),
        ("ended", 4, True),
        "hook",
        "hook returned",
    ]


def test_each_abort_is_logged_on_one_line_and_only_a_fault_is_a_warning(caplog):
    caplog.set_level(logging.INFO, "safe_external_env")
    with Rig() as env:
        with pytest.raises(OSError), env.episode("a"):
            raise OSError("\x1b[2Jcable\nforged")
        env.start_episode("b")
    assert [(line.levelname, line.message) for line in caplog.records] == [
        ("WARNING", r"Episode 'a' was aborted after 0 steps, by OSError: \x1b[2Jcable\nforged."),
        ("INFO", "Episode 'b' was aborted after 0 steps, because the env was closed."),
    ]


def test_aborts_cannot_flood_the_log(clock, caplog):
    with Rig(clock=clock) as env:
        for _ in range(50):
            with pytest.raises(OSError), env.episode():
                raise OSError
    assert len(caplog.records) == 10


def test_a_close_from_a_signal_that_broke_into_logging_does_not_wait_for_the_log(clock, caplog):
    caplog.set_level(logging.INFO, "safe_external_env")
    env = Rig(clock=clock)
    env.start_episode("a")
    with caplog.handler.lock:
        env.close()  # The clock stands still, so a wait would never end.
    eventually(env.closing.is_set)
    assert "'a' was aborted" in caplog.text
