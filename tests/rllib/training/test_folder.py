"""The training folder and its two commands. None of this needs Ray."""

import json
import os
import resource
import shutil
import signal
import threading
from pathlib import Path

import pytest

from safe_external_env.saves.folder import Folder
from safe_external_env.saves.index import Save

from ...cli.commands import command, run
from .files import contents

VERSION_1 = Path(__file__).with_name("version_1")


def add(folder, score=None, *, evaluated=False, keep=5, rollbacks=None, files=("policy.onnx",)):
    index = folder.read()
    number = len(index.saves) + 1

    def write(path):
        for name in files:
            (path / name).write_text(f"{name} {number}")
        return Save("", 1.8e9 + number, 100 * number, 10 * number, score, 3, evaluated)

    save = folder.add(write, index.rollbacks if rollbacks is None else rollbacks)
    folder.delete_old_saves(keep)
    folder.publish_policies()
    return save


def policies(folder):
    return {file.stem: int(file.read_text().split()[1]) for file in folder.path.glob("*.onnx")}


def rows(folder):
    result = run("show", folder)
    assert result.status == 0, result.err
    return {line.split()[0]: " ".join(line.split()[3:]) for line in result.out.splitlines() if line[:1].isdigit()}


@pytest.fixture
def folder(tmp_path):
    folder = Folder(tmp_path / "new" / "arm")
    with folder.held_for_training():
        yield folder


def test_the_newest_saves_and_the_best_are_kept_and_all_are_listed(folder):
    for score in (1.0, 7.5, None, -2.0, 3.0):
        add(folder, score, keep=2)
    assert sorted(os.listdir(folder.path / "saves")) == ["0002", "0004", "0005"]
    assert policies(folder) == {"latest": 5, "best": 2}
    assert rows(folder.path) == {
        "0001": "100 1 3 training 10 deleted",
        "0002": "200 7.5 3 training 20 best",
        "0003": "300 - - 30 deleted",
        "0004": "400 -2 3 training 40",
        "0005": "500 3 3 training 50 latest",
    }


def test_best_needs_a_score_and_prefers_evaluation_and_then_the_newer(folder):
    add(folder)
    assert policies(folder) == {"latest": 1}
    add(folder, 100.0)
    add(folder, 5.0, evaluated=True)
    assert policies(folder)["best"] == 3
    add(folder, 5.0, evaluated=True)
    assert policies(folder)["best"] == 4


def test_each_module_has_its_files_and_the_users_own_stay(folder):
    (folder.path / "best.backup.onnx").write_text("mine 0")
    add(folder, 1.0, files=("policy.left.onnx", "policy.right.onnx"))
    assert policies(folder) == {"best.backup": 0, "best.left": 1, "best.right": 1, "latest.left": 1, "latest.right": 1}


@pytest.mark.parametrize("typed", ["0002", "2", " 2", "arm/saves/0002/"])
def test_a_rollback_rejects_the_later_saves_and_their_policy_files_at_once(folder, typed):
    for score in (1.0, 2.0, 9.0, 3.0):
        add(folder, score)
    result = run("rollback", folder.path, typed)
    assert result.status == 0 and "Saves 0003 to 0004 are rejected" in result.out
    assert policies(folder) == {"latest": 2, "best": 2}
    assert rows(folder.path)["0003"] == "300 9 3 training 30 rejected"


def test_a_save_that_was_under_way_at_a_rollback_is_rejected_too_and_the_target_is_kept(folder):
    for score in (5.0, 1.0, 2.0):
        add(folder, score)
    assert run("rollback", folder.path, "2").status == 0
    assert add(folder, 9.0, rollbacks=0, keep=1).rejected
    assert sorted(os.listdir(folder.path / "saves")) == ["0001", "0002", "0004"]
    assert run("rollback", folder.path, "best").status == 0
    assert policies(folder) == {"latest": 1, "best": 1}


def test_a_rollback_that_cannot_be_changes_nothing(folder):
    for _ in range(4):
        add(folder, keep=3)
    folder.roll_back("3")
    before = contents(folder.path)
    problems = {"1": "deleted", "4": "rejected", "77": "no save named '77'. Choose one of 0002, 0003", "best": "score"}
    for name, problem in problems.items():
        result = run("rollback", folder.path, name)
        assert result.status == 2 and problem in result.err
    assert contents(folder.path) == before


def test_a_save_with_a_file_cut_short_is_neither_latest_nor_best(folder):
    add(folder, 1.0)
    (folder.path_of(add(folder, 2.0)) / "policy.onnx").write_text("p")
    assert rows(folder.path) == {"0001": "100 1 3 training 10 latest, best", "0002": "200 2 3 training 20 damaged"}


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"notes.txt": "mine"}, "no training.json"),
        ({"training.json": '{"epochs": 3}'}, "not written by train"),
        ({"training.json": "[1"}, "damaged"),
        ({"training.json": '{"format": "safe_external_env training folder", "version": 2}'}, "version 2.*Upgrade"),
    ],
)
def test_a_folder_that_is_not_ours_or_is_newer_is_refused_and_left_alone(tmp_path, files, problem):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=problem), Folder(tmp_path).held_for_training():
        pass
    assert run("rollback", tmp_path, "best").status == 2
    assert contents(tmp_path) == before


def test_a_name_in_the_index_cannot_lead_out_of_the_folder(folder):
    add(folder)
    index = folder.path / "training.json"
    index.write_text(index.read_text().replace("0001", "../.."))
    with pytest.raises(ValueError, match="damaged"):
        folder.read()


def test_a_second_trainer_is_refused(folder):
    add(folder)
    before = contents(folder.path)
    with pytest.raises(ValueError, match="Another trainer"), Folder(folder.path).held_for_training():
        pass
    assert contents(folder.path) == before


def test_an_option_for_recordings_is_refused(folder):
    assert "no saves" in run("show", folder.path).out
    assert "--at is for a recording" in run("show", folder.path, "--at", "03:12").err


def test_the_folder_is_fit_to_resume_from_before_each_change_to_the_disk(folder, tmp_path, monkeypatch):
    """A copy that is taken at such a moment is what a SIGKILL would leave."""
    add(folder, 1.0, keep=1)
    copies = []

    def copying_first(function):
        def call(*args, **kwargs):
            copies.append(shutil.copytree(folder.path, tmp_path / str(len(copies))))
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir", "fsync"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        add(folder, 2.0, keep=1)
    latest = set()
    for copy in map(Folder, copies):
        assert set(policies(copy)) == {"latest", "best"}
        with copy.held_for_training():
            latest.add(copy.latest(copy.read()).name)
            newest = add(copy, 3.0, keep=1)
            assert os.listdir(copy.path / "saves") == [newest.name]
    assert latest == {"0001", "0002"}


def test_a_signal_is_handled_while_a_slow_disk_syncs_a_save(folder, monkeypatch):
    """That handler stops the motor."""
    handled, in_time = threading.Event(), []

    def slow_fsync(descriptor):
        if not in_time:
            assert threading.current_thread() is not threading.main_thread(), "no signal interrupts the real one"
            signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)  # The system may choose any thread.
            in_time.append(handled.wait(10))

    monkeypatch.setattr(os, "fsync", slow_fsync)
    usual = signal.signal(signal.SIGUSR1, lambda *_: handled.set())
    try:
        add(folder)
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert in_time == [True]


def test_half_a_save_is_deleted_before_the_next_trainer_needs_room(folder):
    (folder.path / "saves" / ".partial").mkdir(parents=True)
    folder.reserve_versions(10)
    assert os.listdir(folder.path / "saves") == []


def test_a_full_disk_costs_only_that_save(folder):
    add(folder, 1.0)
    before, limits = contents(folder.path), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (0, 100):  # Too little for the save's files; and for the index.
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(OSError):
                add(folder, 2.0)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert contents(folder.path) == before


def test_version_1_is_read_by_commands_that_cannot_import_ray(tmp_path):
    """The sample lacks RLlib's files and the pickles, which only the Ray that wrote them can load."""
    copy = shutil.copytree(VERSION_1, tmp_path / "arm")
    assert json.loads((copy / "training.json").read_text())["version"] == 1
    assert rows(copy) == {
        "0001": "20 2.5 4 training 1 deleted",
        "0002": "40 6.5 4 training 2 best",
        "0003": "60 10.5 4 training 3 rejected, deleted",
        "0004": "60 - - 1000000 rollback to 0002, deleted",
        "0005": "80 2.5 4 training 1000001 latest",
    }
    with command("rollback", copy, "best") as process:
        assert "Rolled back to save 0002" in process.communicate(timeout=60)[0]
    assert (copy / "latest.onnx").read_bytes() == (copy / "saves/0002/policy.onnx").read_bytes()
