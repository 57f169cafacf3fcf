"""The shutdown table, for an env in the script's own process. None of these scripts has Ray."""

import time
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM

import pytest

from .program import SAFE_STOP, Program


@pytest.mark.parametrize(
    ("route", "status", "events"),
    [
        ("end", 0, SAFE_STOP),
        ("exception", 1, SAFE_STOP),
        ("run raises", 0, ["busy", "idle", "went on", "closed"]),
        ("sigterm in a hook", -SIGTERM, SAFE_STOP),
        ("hooks wait for each other", 0, SAFE_STOP),
        ("blocked executor", 0, SAFE_STOP),
        ("fork", 0, ["the child was refused", *SAFE_STOP]),
        ("trainer outlives the main thread", 0, ["still open: 2", *SAFE_STOP]),
        ("trainer and a blocked thread", 0, ["still open: 2", *SAFE_STOP]),
        ("os._exit", 3, []),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_hook_runs_once_and_the_process_exits_as_it_would_have(tmp_path, route, status, events):
    with Program(tmp_path, "local", route) as program:
        assert (program.finish(), program.events) == (status, events)


@pytest.mark.parametrize("number", [SIGINT, SIGTERM, SIGHUP, SIGKILL], ids=lambda number: number.name)
def test_a_signal_runs_the_hooks_and_still_ends_the_process(tmp_path, number):
    with Program(tmp_path, "local") as program:
        program.send(number, "group")
        assert (program.finish(), program.events) == (-number, [] if number == SIGKILL else SAFE_STOP)


@pytest.mark.parametrize(("first", "second"), [(SIGTERM, SIGTERM), (SIGHUP, SIGHUP), (SIGTERM, SIGHUP)])
def test_a_signal_that_comes_twice_does_not_cut_the_hooks_short(tmp_path, first, second):
    with Program(tmp_path, "local") as program:
        program.send(first)
        time.sleep(0.05)  # Long enough to be a signal of its own, and shorter than a hook.
        program.send(second, "group")
        assert (program.finish(), program.events) == (-first, SAFE_STOP)


@pytest.mark.slow
def test_a_later_signal_ends_a_process_whose_close_is_stuck(tmp_path):
    with Program(tmp_path, "local", "stuck close") as program:
        program.send(SIGHUP)
        program.wait_for("closed")
        time.sleep(3)
        program.send(SIGTERM)
        assert (program.finish(), program.events) == (-SIGTERM, SAFE_STOP)


def test_no_new_episode_starts_between_the_signal_and_the_end(tmp_path):
    with Program(tmp_path, "local", "next env") as program:
        program.send(SIGTERM)
        assert (program.finish(), program.events) == (-SIGTERM, SAFE_STOP)


def test_the_users_handler_is_left_alone(tmp_path):
    with Program(tmp_path, "local", "own handler") as program:
        program.send(SIGTERM)
        assert (program.finish(), program.events) == (7, SAFE_STOP)


def test_under_nohup_a_closed_terminal_stops_nothing(tmp_path):
    with Program(tmp_path, "local", "nohup") as program:
        program.send(SIGHUP, "group")
        program.send(SIGTERM)
        assert (program.finish(), program.events) == (-SIGTERM, SAFE_STOP)
