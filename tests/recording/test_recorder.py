"""The record= argument, and Recorder."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import Recorder, load_recording, play
from testkit.envs import Rig, endless, eventually, obs
from testkit.recording import assert_driven

from .support import drive, recording, run_episode, steps_in


def test_an_env_that_never_runs_leaves_no_file_and_no_thread(tmp_path):
    before = set(threading.enumerate())
    env = Rig(record=tmp_path / "new" / "runs")
    assert set(threading.enumerate()) <= before
    env.close()
    assert list((tmp_path / "new" / "runs").iterdir()) == []


def test_the_files_are_whole_when_play_returns(tmp_path):
    stats = play(Rig(endless), lambda observation: 3, episodes=4, record=str(tmp_path))
    assert [episode.actions.tolist() for episode in load_recording(tmp_path)] == [[3] * 5] * 4
    assert stats.unrecorded_steps == 0


def test_the_same_folder_given_twice_records_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    play(Rig(endless, record="runs"), lambda observation: 3, episodes=2, record=Recorder(tmp_path / "runs/../runs"))
    assert steps_in(tmp_path / "runs") == 10


def test_two_folders_each_get_everything(tmp_path):
    play(Rig(endless, record=tmp_path / "a"), lambda observation: 3, episodes=2, record=tmp_path / "b")
    assert steps_in(tmp_path / "a") == steps_in(tmp_path / "b") == 10


def test_a_recorder_keeps_its_folder_through_pickle_and_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recorder = Recorder("runs", max_bytes=10e9)
    monkeypatch.chdir(tmp_path.parent)
    copied = pickle.loads(pickle.dumps(recorder))
    assert (copied.folder, copied.max_bytes) == ((tmp_path / "runs").resolve(), 10**10)
    with recording(copied) as env:
        run_episode(env, 3)
    assert steps_in(tmp_path / "runs") == 3


@pytest.mark.parametrize(("record", "error"), [(True, TypeError), (b"runs", TypeError), ("", ValueError)])
def test_what_is_no_folder_is_refused(record, error):
    pytest.raises(error, Rig, record=record).match("record must be a folder")


@pytest.mark.parametrize(
    ("bound", "error"), [("1 GB", TypeError), (True, TypeError), (0, ValueError), (float("nan"), ValueError)]
)
def test_a_bad_bound_is_refused(bound, error):
    pytest.raises(error, Recorder, "runs", max_bytes=bound).match("max_bytes must be a number of bytes")


@pytest.mark.parametrize(("folder", "words"), [("file", "it is a file"), ("file/runs", "Cannot record to")])
def test_a_folder_that_cannot_be_written_raises_before_run(tmp_path, folder, words):
    (tmp_path / "file").touch()
    env = Rig(lambda env: pytest.fail("run() was started"))
    pytest.raises(OSError, play, env, int, record=tmp_path / folder).match(words)
    assert env.ident is None


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcap", None)
    pytest.raises(ImportError, Rig, record=tmp_path).match(r"extra \[record\]")
    pytest.raises(ImportError, load_recording, tmp_path).match(r"extra \[record\]")


def test_an_mcap_that_would_record_nothing_is_refused_before_the_driver_starts(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.4.0")
    pytest.raises(ImportError, Rig, record=tmp_path).match(r"mcap>=1\.5, but 1\.4\.0 is installed.*pip install")


def test_with_a_bound_only_its_own_oldest_files_go(tmp_path):
    with recording(tmp_path) as env:
        run_episode(env, 5, "of another recorder")
    (theirs,) = tmp_path.iterdir()
    recorder = Recorder(tmp_path, max_bytes=40_000)
    for name in ("first", "second"):
        with recording(recorder) as env:
            run_episode(env, 1500, name)
        assert 20_000 < sum(path.stat().st_size for path in tmp_path.iterdir() if path != theirs) <= 40_000
    other, second = load_recording(tmp_path)
    assert (other.id, len(other), second.id, second.outcome) == ("of another recorder", 5, "second", "ended")
    assert 0 < second.missing_steps == second.step_numbers[0] == 1500 - len(second)
    assert_driven(second)


def test_the_bound_holds_for_many_envs_that_share_a_recorder(tmp_path, quick_writes):
    recorder, random = Recorder(tmp_path, max_bytes=400_000), np.random.default_rng(0)
    with contextlib.ExitStack() as stack:
        # Each writes a little less than an eighth of the bound, which cannot be compressed.
        for name in "abcdefghijklmnop":
            env = stack.enter_context(recording(recorder))
            env.log_action(env.start_episode(name), obs(0), 0)
            env.log_returns(name, 0, {"noise": random.bytes(40_000)})
            eventually(lambda name=name: any(own.id == name and any(own.infos) for own in load_recording(tmp_path)))
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 400_000


def test_a_policy_that_edits_its_observation_does_not_edit_the_recording(tmp_path):
    def policy(observation):
        observation[:] = -1
        return 0

    play(Rig(endless), policy, episodes=1, record=tmp_path)
    (episode,) = load_recording(tmp_path)
    assert episode.observations[:, 0].tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("within_an_episode", [False, True])
def test_spaces_that_are_replaced_after_the_constructor_are_the_ones_recorded(tmp_path, within_an_episode):
    env, wider = Rig(record=tmp_path), spaces.Box(-1, 1, (5,), np.float64)
    if within_an_episode:
        env.start_episode("e")
    env.observation_space = wider
    if not within_an_episode:
        env.start_episode("e")
    env.log_action("e", [0.1] * 5, 1)
    env.close()
    *_, episode = load_recording(tmp_path)
    assert (episode.observation_space, episode.observations.tolist()) == (wider, [[0.1] * 5])


def test_a_reward_that_comes_after_its_step_was_written_joins_it(tmp_path, quick_writes):
    with recording(tmp_path) as env:
        env.start_episode("e")
        env.log_returns("e", 0, {"seed": 4})
        env.log_action("e", obs(0), 1)
        env.log_returns("e", 0.1, {"a": 1, "b": 1})
        eventually(lambda: steps_in(tmp_path) == 1)
        env.log_returns("e", 0.2, {"b": 2})
        env.log_applied("e", 5)
        env.end_episode("e", None)
    (episode,) = load_recording(tmp_path)
    assert (episode.rewards.tolist(), episode.actions.tolist()) == ([0.1 + 0.2], [5])
    assert (episode.initial_info, episode.infos, len(episode.observations)) == ({"seed": 4}, [{"a": 1, "b": 2}], 1)


def test_an_open_episode_can_be_read_while_it_is_written(tmp_path):
    with recording(tmp_path) as env:
        drive(env, env.start_episode(explore=False), 3)
        eventually(lambda: steps_in(tmp_path) == 3)
        (episode,) = load_recording(tmp_path)
    assert (episode.outcome, episode.explore, episode.missing_steps) == (None, False, 0)


def test_the_observation_that_got_no_action_is_the_last(tmp_path):
    env = Rig(record=tmp_path)  # Nothing samples it.
    drive(env, env.start_episode("e"), 2)
    pytest.raises(TimeoutError, env.get_action, "e", obs(2), timeout=0)
    env.close()
    (episode,) = load_recording(tmp_path)
    assert (episode.outcome, len(episode), episode.observations[:, 0].tolist()) == ("aborted", 2, [0, 1, 2])
    assert "ActionTimeoutError: No action came" in episode.reason


FORKS = """
import os, sys
sys.modules["ray"] = None
from gymnasium import spaces
from safe_external_env import SafeExternalEnv

env = SafeExternalEnv(spaces.Discrete(2), spaces.Discrete(2), record=sys.argv[1])
env.log_action(env.start_episode("e"), 0, 1)
if os.fork() == 0:
    env.close()
    sys.exit()
os.wait()
env.log_action("e", 1, 0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_writes_nothing_and_an_exit_writes_the_rest(tmp_path):
    child = subprocess.run([sys.executable, "-c", FORKS, tmp_path], capture_output=True, text=True, timeout=60)
    assert child.returncode == 0 and "missing" not in child.stderr, child.stderr
    (episode,) = load_recording(tmp_path)
    assert (episode.outcome, episode.actions.tolist()) == ("aborted", [1, 0])
