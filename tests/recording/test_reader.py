"""Folders as they really are: several writers, many files, and strays."""

import contextlib
import shutil
import time
from datetime import timedelta, timezone
from types import SimpleNamespace

import pytest
from gymnasium import spaces
from mcap.writer import Writer

from safe_external_env import load_recording
from safe_external_env.core.listeners import Listener
from safe_external_env.recording import blocks, events, recorder
from testkit.envs import Rig, handle, obs
from testkit.recording import assert_driven

from .support import SetClock, drive, recording, run_episode


def lengths(path):
    return [(episode.id, len(episode)) for episode in load_recording(path)]


@pytest.fixture
def folder(tmp_path):
    with recording(tmp_path) as env:
        run_episode(env, 3, "e")
    return tmp_path


@pytest.mark.parametrize("read_ahead", [0, 20_000, 2**24])
def test_interleaved_episodes_that_span_files_come_whole_and_oldest_first(
    tmp_path, small_files, monkeypatch, read_ahead
):
    monkeypatch.setattr("safe_external_env.recording.step_reader.MAX_READ_AHEAD", read_ahead)
    with recording(tmp_path) as left, recording(tmp_path) as right:
        left.start_episode("long")
        for number in range(6):
            env = (left, right)[number % 2]
            pair = [env.start_episode(f"{number}{letter}") for letter in "ab"]
            for step in range(30):
                drive(left, "long", 1, 30 * number + step)
                for episode_id in pair:
                    drive(env, episode_id, 1, step)
            for episode_id in reversed(pair):
                env.end_episode(episode_id, obs(30))
    assert len(list(tmp_path.iterdir())) > 10
    assert lengths(tmp_path) == [("long", 180)] + [(f"{n}{letter}", 30) for n in range(6) for letter in "ab"]
    for episode in load_recording(tmp_path):
        assert_driven(episode)


def test_an_id_may_come_back(tmp_path):
    for steps in (2, 3):
        with recording(tmp_path) as env:
            run_episode(env, steps, "e")
    assert lengths(tmp_path) == [("e", 2), ("e", 3)]


def test_at_finds_the_whole_episode_and_reads_only_its_files(tmp_path, small_files, monkeypatch):
    with recording(tmp_path) as env:
        for number in range(12):
            run_episode(env, 100, f"e{number}")
    recorded, unpacked, breakup = load_recording(tmp_path), [], blocks.breakup_chunk
    monkeypatch.setattr(blocks, "breakup_chunk", lambda chunk, **k: unpacked.append(chunk) or breakup(chunk, **k))
    episodes = list(recorded)
    everything = len(unpacked)
    for episode in episodes:
        for share in (0.01, 0.5, 0.99):
            unpacked.clear()
            moment = episode.began + timedelta(seconds=share * episode.duration)
            found = recorded.at(moment.astimezone(timezone(timedelta(hours=9))))
            assert (found.id, len(found), found.outcome) == (episode.id, 100, "ended")
            assert len(unpacked) < everything / 4
    assert recorded.at(episodes[3].began.replace(tzinfo=None)).id == "e3"
    pytest.raises(LookupError, recorded.at, episodes[0].began - timedelta(seconds=1)).match("recording goes from")
    pytest.raises(LookupError, recorded.at, episodes[0].began, rig="left").match("of the rig 'left'")
    pytest.raises(TypeError, recorded.at, "03:12").match("Expected a datetime")


def test_a_thread_that_is_held_up_as_an_episode_opens_does_not_shift_its_times(tmp_path, monkeypatch):
    class HeldUp(Listener):
        def opened(self, state, now):
            clock.seconds += 5

    clock = SetClock()
    monkeypatch.setattr(events, "time", SimpleNamespace(time_ns=lambda: round(clock.seconds * 10**9)))
    clock.seconds = opened_at = 1_800_000_000
    with contextlib.closing(Rig(clock=clock)) as env:
        handle(env).lifecycle.listen(HeldUp())
        recorder.attach(handle(env), tmp_path)
        run_episode(env, 1)
    (episode,) = load_recording(tmp_path)
    assert (episode.began.timestamp(), episode.duration) == (opened_at, 5)


def test_a_missing_file_leaves_a_gap_that_is_told(tmp_path, small_files):
    with recording(tmp_path) as env:
        run_episode(env, 200)
    paths = sorted(tmp_path.iterdir())
    (alone,) = load_recording(paths[2])
    assert_driven(alone, whole_last_step=False)
    reading = load_recording(tmp_path)
    paths[2].unlink()
    for recorded in (reading, load_recording(tmp_path)):
        (episode,) = recorded
        assert episode.outcome == "ended"
        assert 200 - len(episode) == episode.missing_steps >= len(alone) > 0
        assert not set(alone.step_numbers) & set(episode.step_numbers)


def test_strays_and_copies_do_no_harm(folder):
    (path,) = folder.iterdir()
    for name in (".DS_Store", f"._{path.name}", "notes.txt", "Thumbs.db"):
        (folder / name).write_bytes(b"\x00\x05\x16\x07")
    (folder / "old.mcap").mkdir()
    (folder / "empty.mcap").touch()
    (folder / "after a power cut.mcap").write_bytes(bytes(4096))
    (folder / "0 copied while written.mcap").write_bytes(path.read_bytes()[:900])
    shutil.copy(path, folder / "Copy (2).MCAP")
    assert lengths(folder) == [("e", 3)]
    path.unlink()
    assert lengths(folder) == [("e", 3)]


def test_a_file_that_is_not_mcap_is_named(folder):
    (folder / "photo.mcap").write_bytes(b"\x89PNG\r\n\x1a\n")
    pytest.raises(ValueError, load_recording, folder).match("photo.mcap.*not an MCAP file")


def test_another_program_s_mcap_is_named(folder):
    writer = Writer(str(folder / "rosbag.mcap"))
    writer.start("ros2")
    writer.add_message(writer.register_channel("/imu", "cdr", 0), 0, b"", 0)
    writer.finish()
    pytest.raises(ValueError, load_recording, folder).match("rosbag.mcap.*another program")


def test_a_later_version_is_named(folder):
    writer = Writer(str(folder / "later.mcap"))
    writer.start()
    writer.add_metadata("safe_external_env", {"version": "2"})
    writer.finish()
    pytest.raises(ValueError, load_recording, folder).match("later.mcap.*version '2'.*Upgrade")


def test_a_missing_folder_is_an_error_and_an_empty_one_is_not(tmp_path):
    pytest.raises(FileNotFoundError, load_recording, tmp_path / "rusn").match("no recording at .*rusn")
    assert (list(load_recording(tmp_path)), load_recording(tmp_path).action_space) == ([], None)


def test_envs_with_different_spaces_may_share_a_folder(folder):
    with recording(folder, actions=spaces.Discrete(11)) as env:
        run_episode(env, 1)
    recorded = load_recording(folder)
    assert [episode.action_space.n for episode in recorded] == [10, 11]
    assert recorded.observation_space.shape == (3,)
    pytest.raises(ValueError, getattr, recorded, "action_space").match("differ in their action_space")


@pytest.mark.parametrize("most_chunks", [1, 4000], ids=["many files", "one file"])
def test_at_finds_each_episode_though_the_clock_was_set(tmp_path, monkeypatch, most_chunks):
    monkeypatch.setattr("safe_external_env.recording.writer._LARGEST_BATCH", 2000)
    monkeypatch.setattr("safe_external_env.recording.output_file.MOST_CHUNKS", most_chunks)
    hours = iter([0, 0, -1, -1, 5, -30, 0])
    monkeypatch.setattr(events, "time", SimpleNamespace(time_ns=lambda: time.time_ns() + next(hours) * 3600 * 10**9))
    with recording(tmp_path) as env:
        for number in range(7):
            run_episode(env, 30, f"e{number}")
    recorded = load_recording(tmp_path)
    found = [recorded.at(episode.began + timedelta(seconds=episode.duration / 2)) for episode in recorded]
    assert [(episode.id, len(episode)) for episode in found] == [(f"e{number}", 30) for number in range(7)]
