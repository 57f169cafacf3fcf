"""A disk that is full, slow or gone costs recorded steps, each counted, and nothing else."""

import contextlib
import errno
import os
import shutil
import threading

import numpy as np
import pytest

from safe_external_env import load_recording
from safe_external_env.recording import output_file, syncer, writer
from testkit.envs import eventually, obs
from testkit.recording import assert_driven

from .support import drive, recording, run_episode, steps_in

pytestmark = pytest.mark.usefixtures("quick_writes")


class Disk:
    """While it is ``full``, a write stores all but its last byte. While ``ready`` is clear, a write hangs."""

    def __init__(self, write_at):
        self._write_at = write_at
        self.full, self.failures = False, 0
        self.ready, self.hanging = threading.Event(), threading.Event()
        self.ready.set()

    def __call__(self, path, position, data):
        if not self.ready.is_set():
            self.hanging.set()
            self.ready.wait()
        if self.full:
            self._write_at(path, position, data[:-1])
            self.failures += 1
            raise OSError(errno.ENOSPC, "No space left on device")
        self._write_at(path, position, data)


@pytest.fixture
def disk(monkeypatch):
    disk = Disk(output_file.write_at)
    monkeypatch.setattr(output_file, "write_at", disk)
    yield disk
    disk.ready.set()


def unrecorded(env):
    return env.episode_stats().unrecorded_steps


def wait_until_written(folder, steps):
    """Until the last step's reward is there too."""
    eventually(lambda: any(steps - 1 in episode.rewards for episode in load_recording(folder)))


def test_a_full_disk_loses_its_steps_and_recording_goes_on_after_it(tmp_path, disk, caplog):
    with recording(tmp_path) as env:
        drive(env, env.start_episode("e"), 5)
        wait_until_written(tmp_path, 5)
        disk.full = True
        drive(env, "e", 4, first=5)
        run_episode(env, 3, "never seen")
        env.log_action(env.start_episode("open"), obs(0), 0)
        eventually(lambda: unrecorded(env) == 8)
        assert len(list(tmp_path.iterdir())) <= 2  # The first, and perhaps an attempt that is under way.
        disk.full = False
        drive(env, "e", 2, first=9)
        env.end_episode("e", obs(11))
    episodes = {episode.id: episode for episode in load_recording(tmp_path)}
    assert episodes["e"].step_numbers.tolist() == [0, 1, 2, 3, 4, 9, 10]
    assert_driven(episodes["e"])
    assert (episodes["e"].missing_steps, episodes["open"].missing_steps, unrecorded(env)) == (4, 1, 8)
    eventually(lambda: "No space left on device" in caplog.text and "unrecorded_steps" in caplog.text)


def test_a_step_whose_reward_was_lost_is_left_out_and_the_close_is_written_later(tmp_path, disk):
    with recording(tmp_path) as env:
        drive(env, env.start_episode("e"), 2)
        env.log_action("e", obs(2), 2)
        eventually(lambda: steps_in(tmp_path) == 3)
        disk.full = True
        env.log_returns("e", 2.0)
        env.end_episode("e", obs(3))
        eventually(lambda: unrecorded(env) == 1)
        disk.full = False
        run_episode(env, 1)
    episode, _ = load_recording(tmp_path)
    assert (episode.outcome, episode.missing_steps, unrecorded(env)) == ("ended", 1, 1)
    assert episode.observations[:, 0].tolist() == episode.rewards.tolist() == [0, 1]


def test_a_close_that_could_not_be_written_is_tried_again_though_nothing_follows_it(tmp_path, disk):
    with recording(tmp_path) as env:
        with contextlib.suppress(OSError), env.episode("e"):
            drive(env, "e", 2)
            wait_until_written(tmp_path, 2)
            disk.full = True
            drive(env, "e", 3, first=2)
            raise OSError("overcurrent")
        eventually(lambda: unrecorded(env) == 3)
        failures = disk.failures
        eventually(lambda: disk.failures > failures + 1)  # By now, one of them had the close.
        disk.full = False
        eventually(lambda: [episode.outcome for episode in load_recording(tmp_path)] == ["aborted"])
    (episode,) = load_recording(tmp_path)
    assert (episode.reason, episode.missing_steps) == ("by OSError: overcurrent", 3)


def test_a_write_that_fails_costs_no_step_of_an_episode_that_had_none_in_it(tmp_path, disk):
    with recording(tmp_path) as env:
        drive(env, env.start_episode("quiet"), 2)
        wait_until_written(tmp_path, 2)
        disk.full = True
        env.log_action(env.start_episode("other"), obs(0), 0)
        eventually(lambda: unrecorded(env) == 1)
        disk.full = False
    quiet, _ = load_recording(tmp_path)
    assert (quiet.rewards.tolist(), quiet.missing_steps) == ([0, 1], 0)


def test_a_file_that_is_gone_is_noticed_in_an_episode_that_has_lost_steps_to_the_disk(tmp_path, disk, small_files):
    with recording(tmp_path) as env:
        disk.full = True
        env.log_action(env.start_episode("e"), obs(0), 0)
        eventually(lambda: unrecorded(env) == 1)
        disk.full = False
        env.log_action("e", obs(1), 1)
        eventually(lambda: steps_in(tmp_path) == 1)
        earlier = set(tmp_path.iterdir())
        env.log_returns("e", 1.0)
        wait_until_written(tmp_path, 2)
        (with_reward,) = set(tmp_path.iterdir()) - earlier
        drive(env, "e", 1, first=2)
    with_reward.unlink()
    (episode,) = load_recording(tmp_path)
    assert (episode.rewards.tolist(), episode.missing_steps) == ([2], 2)


def test_a_disk_that_hangs_holds_up_neither_the_driver_nor_the_hook(tmp_path, disk, monkeypatch, caplog):
    monkeypatch.setattr(writer, "MAX_BACKLOG", 50_000)
    disk.ready.clear()
    with recording(tmp_path) as env:
        env.start_episode("e")
        assert disk.hanging.wait(30)
        drive(env, "e", 200)
        env.end_episode("e", obs(200))
        run_episode(env, 10, "never seen")
        assert [report.episode_id for report in env.reports] == ["e", "never seen"]
        eventually(lambda: "the disk does not keep up" in caplog.text)
        assert 100 < unrecorded(env) < 210
        disk.ready.set()
    (episode,) = load_recording(tmp_path)
    assert_driven(episode)
    assert episode.outcome == "ended"
    assert unrecorded(env) == 210 - len(episode) == episode.missing_steps + 10


def test_the_bound_on_what_waits_for_the_disk_counts_the_copies_of_small_arrays(tmp_path, disk, monkeypatch):
    monkeypatch.setattr(writer, "MAX_BACKLOG", 2**20)
    info = {"points": [np.zeros(3, np.float32)] * 100}  # Its copy takes about 50 kB.
    disk.ready.clear()
    with recording(tmp_path) as env:
        env.start_episode("e")
        assert disk.hanging.wait(30)
        for step in range(50):
            env.log_action("e", obs(step), 0)
            env.log_returns("e", 0, info)
        disk.ready.set()
    assert 15 <= steps_in(tmp_path) == 50 - unrecorded(env) <= 25


def test_a_close_gives_up_on_a_disk_that_hangs_and_counts_what_is_not_written_yet(tmp_path, disk, monkeypatch, caplog):
    monkeypatch.setattr(writer, "CLOSE_WAIT", 0.05)
    disk.ready.clear()
    with recording(tmp_path) as env:
        drive(env, env.start_episode("e"), 3)
        assert disk.hanging.wait(30)
        drive(env, "e", 4, first=3)
    assert (len(env.reports), unrecorded(env)) == (1, 7)
    assert "at the close" in caplog.text
    disk.ready.set()
    eventually(lambda: unrecorded(env) == 0)
    assert steps_in(tmp_path) == 7


def test_a_vanished_disk_is_not_replaced_by_a_folder_and_is_used_again_when_it_returns(tmp_path):
    mount, unplugged = tmp_path / "usb", tmp_path / "unplugged"
    with recording(mount / "runs") as env:
        drive(env, env.start_episode("e"), 3)
        wait_until_written(mount / "runs", 3)
        mount.rename(unplugged)
        drive(env, "e", 3, first=3)
        env.log_action("e", obs(6), 6)
        eventually(lambda: unrecorded(env) == 4)
        assert not mount.exists()
        unplugged.rename(mount)
        drive(env, "e", 2, first=7)
    (episode,) = load_recording(mount / "runs")
    assert (episode.step_numbers.tolist(), unrecorded(env)) == ([0, 1, 2, 7, 8], 4)


def test_moving_the_folder_away_loses_nothing(tmp_path):
    runs, archive = tmp_path / "runs", tmp_path / "archive"
    with recording(runs) as env:
        drive(env, env.start_episode("e"), 3)
        wait_until_written(runs, 3)
        runs.rename(archive)
        drive(env, "e", 3, first=3)
    shutil.copytree(runs, archive, dirs_exist_ok=True)
    (episode,) = load_recording(archive)
    assert (len(episode), unrecorded(env)) == (6, 0)
    assert_driven(episode)


def test_with_no_thread_to_write_them_steps_are_counted_and_the_driver_does_not_keep_trying(
    tmp_path, monkeypatch, caplog
):
    tries = []

    def refuse(*arguments, **options):
        tries.append(options["tries"])
        raise RuntimeError("no thread")

    monkeypatch.setattr(writer, "start_thread", refuse)
    monkeypatch.setattr(writer, "_RETRY_EVERY", 1e6)
    with recording(tmp_path) as env:
        run_episode(env, 20)
        assert tries == [1]
    assert unrecorded(env) == 20
    assert "no thread could be started" in caplog.text


class Syncs:
    """Stands for ``os.fsync``. ``sizes`` has the size that each file or folder had at its last sync, by inode."""

    def __init__(self):
        self.sizes, self.error = {}, None
        self.ready, self.hanging = threading.Event(), threading.Event()
        self.ready.set()

    def __call__(self, descriptor):
        status = os.fstat(descriptor)
        if not self.ready.is_set():
            self.hanging.set()
            self.ready.wait()
        if self.error:
            raise self.error
        self.sizes[status.st_ino] = status.st_size

    def cover(self, path):
        return self.sizes.get(path.stat().st_ino) == path.stat().st_size


@pytest.fixture
def syncs(monkeypatch):
    syncs = Syncs()
    monkeypatch.setattr(os, "fsync", syncs)
    monkeypatch.setattr(syncer, "SYNC_EVERY", 0.001)
    yield syncs
    syncs.ready.set()


def test_what_is_written_is_synced_with_its_name_though_nothing_follows_it(tmp_path, syncs):
    with recording(tmp_path) as env:
        env.start_episode("e")
        for first in (0, 3):
            drive(env, "e", 3, first)
            wait_until_written(tmp_path, first + 3)
            (path,) = tmp_path.iterdir()
            eventually(lambda: syncs.cover(path) and syncs.cover(tmp_path))  # noqa: B023


def test_a_close_syncs_the_rest(tmp_path, syncs, monkeypatch):
    monkeypatch.setattr(syncer, "SYNC_EVERY", 1e6)
    with recording(tmp_path) as env:
        run_episode(env, 3)
    assert [syncs.cover(path) for path in tmp_path.iterdir()] == [True]


def test_a_sync_that_hangs_holds_up_neither_the_driver_nor_the_writes(tmp_path, syncs, monkeypatch, caplog):
    monkeypatch.setattr(writer, "CLOSE_WAIT", 0.05)
    syncs.ready.clear()
    with recording(tmp_path) as env:
        env.start_episode("e")
        assert syncs.hanging.wait(30)
        drive(env, "e", 5)
        wait_until_written(tmp_path, 5)
    assert unrecorded(env) == 0 and "missing" not in caplog.text


def test_a_sync_that_fails_is_told(tmp_path, syncs, caplog):
    syncs.error = OSError(errno.EIO, "Input/output error")
    with recording(tmp_path) as env:
        run_episode(env, 3)
    assert "did not confirm" in caplog.text and "Input/output error" in caplog.text
