"""A training folder on the disk. Whenever a process is killed or the power fails, it is left fit to resume from.

training.json             the index, which is replaced in one step; a save counts once it is listed there
saves/NAME/               RLlib's checkpoint, and what ``rllib.training.state`` adds to it
latest.onnx, best.onnx    copies of two saves' ``policy.onnx``; with several modules, ``best.MODULE.onnx``
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Callable

from ..core.clock import wait_for_future
from ..process.machine_lock import MachineLock
from . import index as index_file
from .index import Index, Save

POLICY = "policy"
_SIZES = "sizes.json"
_PARTIAL = ".partial"  # A file or a save has this name while it is written or deleted.
_TRAINER_LOCK, _INDEX_LOCK = ".trainer.lock", ".index.lock"
_NOT_CONTENT = {_PARTIAL, _TRAINER_LOCK, _INDEX_LOCK, "lost+found", ".DS_Store", "Thumbs.db", "desktop.ini"}
_LOCK_PATIENCE = 30.0


class Folder:
    """Any process may read and roll back. Only the one that is inside ``held_for_training`` may save."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path)).resolve()
        self._counted = (b"", 0)  # The index's bytes, and the count of rollbacks in them.

    def has_index(self) -> bool:
        return (self.path / index_file.FILE).is_file()

    def read(self) -> Index:
        return index_file.read(self.path)

    def count_rollbacks(self) -> int:
        """The trainer asks several times a second. Parsing a week's index each time would hold up its server."""
        content, counted = (self.path / index_file.FILE).read_bytes(), self._counted
        if content != counted[0]:
            counted = self._counted = (content, self.read().rollbacks)
        return counted[1]

    def path_of(self, save: Save) -> Path:
        return self.path / "saves" / save.name

    def is_whole(self, save: Save) -> bool:
        """False if it has been deleted, or if a file is missing or cut short, as after a copy that broke off."""
        path = self.path_of(save)
        try:
            sizes = json.loads((path / _SIZES).read_bytes())
            return all((path / name).stat().st_size == size for name, size in sizes.items())
        except (FileNotFoundError, ValueError):
            return False

    def whole(self, index: Index) -> list[Save]:
        return [save for save in index.saves if self.is_whole(save)]

    def latest(self, index: Index) -> Save | None:
        """The save whose weights training goes on from."""
        return next((save for save in reversed(index.saves) if not save.rejected and self.is_whole(save)), None)

    def best(self, index: Index) -> Save | None:
        """A score of evaluation episodes cannot be compared with one of training episodes, and goes before it."""
        scored = [save for save in reversed(self.whole(index)) if save.score is not None and not save.rejected]
        return max(scored, key=lambda save: (save.evaluated, save.score), default=None)

    def roll_back(self, name: str) -> tuple[Save, list[Save]]:
        """Reject every save after this one, which may be ``"best"``. Returns it, and those that are newly rejected."""
        self.read()  # Before a lock file is left in a folder that is not ours.
        with self._changing_index() as index:
            target = self._find(index, name)
            later = [save for save in index.saves[index.saves.index(target) + 1 :] if not save.rejected]
            for save in later:
                save.rejected = True
            index.rollbacks += 1
        self.publish_policies()
        return target, later

    def publish_policies(self) -> None:
        """Make ``latest.onnx`` and ``best.onnx`` agree with the index."""
        with self._index_lock():
            index = self.read()
            files = {file.name for file in self.path.glob(f"saves/[0-9]*/{POLICY}*.onnx")}
            for role, save in (("latest", self.latest(index)), ("best", self.best(index))):
                for file in files:
                    target = self.path / (role + file.removeprefix(POLICY))
                    if save is None or not (self.path_of(save) / file).exists():
                        target.unlink(missing_ok=True)
                        continue
                    policy = (self.path_of(save) / file).read_bytes()
                    if not target.exists() or target.read_bytes() != policy:
                        self._replace(target, policy)

    # For the trainer

    @contextlib.contextmanager
    def held_for_training(self) -> Iterator[None]:
        """Creates the folder if need be. One that is refused is left as it was."""
        self._refuse_unless_ours_or_empty()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = MachineLock(self.path / _TRAINER_LOCK)
        if not lock.try_acquire():
            raise ValueError(f"Another trainer is using {self.path}. End it first, or give this one another folder.")
        try:
            with self._index_lock():
                if not self.has_index():
                    self._replace(self.path / index_file.FILE, Index().to_bytes())
            yield
        finally:
            lock.release()

    def reserve_versions(self, below: int) -> None:
        self._cleared_partial()  # This is a trainer's first write, and a killed one's half save may fill the disk.
        with self._changing_index() as index:
            index.reserved_versions = below

    def add(self, write: Callable[[Path], Save], rollbacks: int) -> Save:
        """Have ``write`` fill an empty folder, and make that the newest save. If this raises, there is no new save.

        Args:
            rollbacks: How many the trainer has taken up. If there are more by now, these weights are rejected too.
        """
        self._delete_unlisted_save()
        partial = self._cleared_partial()
        try:
            partial.mkdir(parents=True)
            save = write(partial)
            _seal(partial)
            save.name = self.read().next_name()
            partial.rename(self.path_of(save))
            _sync(partial.parent)
            with self._changing_index() as index:
                save.rejected = save.rejected or index.rollbacks != rollbacks
                index.saves.append(save)
        finally:
            self._delete_unlisted_save()
            self._cleared_partial()
        return save

    def delete_old_saves(self, keep: int) -> None:
        with self._index_lock():  # Or a rollback could choose one that is about to go.
            index = self.read()
            present = [save for save in index.saves if self.path_of(save).exists()]
            needed = (self.latest(index), self.best(index))
            for save in present[:-keep]:
                if save not in needed:
                    self.path_of(save).rename(self._cleared_partial())
            self._cleared_partial()

    def _refuse_unless_ours_or_empty(self) -> None:
        if self.has_index():
            self.read()
        elif self.path.is_file():
            raise ValueError(f"{self.path} is a file. Give train() a new or empty folder, or one that it has written.")
        elif self.path.exists() and (others := sorted(set(os.listdir(self.path)) - _NOT_CONTENT)):
            raise ValueError(
                f"{self.path} holds {others[0]!r}, and was not written by train(): it has no {index_file.FILE}. "
                "Give train() a new or empty folder."
            )

    def _find(self, index: Index, name: str) -> Save:
        """``name`` may be typed with no zeros in front, or completed by the shell to the save's path."""
        if name.strip().lower() == "best":
            save = self.best(index)
            if save is None:
                raise ValueError(f"No save in {self.path} has a score, so none is best. Name one instead.")
            return save
        typed = Path(name.strip()).name.zfill(4)
        save = next((save for save in index.saves if save.name == typed), None)
        if save is None:
            problem = f"There is no save named {name!r}"
        elif save.rejected:
            problem = f"Save {save.name} has been rejected"
        elif not self.is_whole(save):
            problem = f"Save {save.name} has been deleted, or is damaged"
        else:
            return save
        choices = ", ".join(save.name for save in self.whole(index) if not save.rejected)
        raise ValueError(f"{problem}. " + (f"Choose one of {choices}." if choices else "There is none to go back to."))

    def _delete_unlisted_save(self) -> None:
        """One is left if the trainer is killed, or the disk fills up, just before the index is written."""
        shutil.rmtree(self.path / "saves" / self.read().next_name(), ignore_errors=True)

    def _cleared_partial(self) -> Path:
        partial = self.path / "saves" / _PARTIAL
        shutil.rmtree(partial, ignore_errors=True)
        return partial

    @contextlib.contextmanager
    def _changing_index(self) -> Iterator[Index]:
        with self._index_lock():
            index = self.read()
            yield index
            self._replace(self.path / index_file.FILE, index.to_bytes())

    @contextlib.contextmanager
    def _index_lock(self) -> Iterator[None]:
        """The trainer and the command ``rollback`` both change the index and the policy files."""
        lock, deadline = MachineLock(self.path / _INDEX_LOCK), time.monotonic() + _LOCK_PATIENCE
        while not lock.try_acquire():
            if time.monotonic() > deadline:
                raise TimeoutError(f"Another process keeps {lock.path} locked. If it is suspended, let it go on.")
            time.sleep(0.02)
        try:
            yield
        finally:
            lock.release()

    def _replace(self, target: Path, content: bytes) -> None:
        """Call it under the index's lock, since every file is written under one temporary name."""
        partial = self.path / _PARTIAL
        try:
            partial.write_bytes(content)
            _sync(partial)
            partial.replace(target)
            _sync(self.path)
        finally:
            partial.unlink(missing_ok=True)


def _seal(save: Path) -> None:
    """Note each file's size, and wait until all of them are on the disk."""
    sizes = {file.relative_to(save).as_posix(): file.stat().st_size for file in save.rglob("*") if file.is_file()}
    (save / _SIZES).write_text(json.dumps(sizes, indent=1))
    # On a thread: a slow disk takes seconds, and until fsync returns, its thread cannot run a signal's handler.
    with ThreadPoolExecutor(1) as pool:
        for path in [*save.rglob("*"), save]:
            wait_for_future(pool.submit(_sync, path))


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
