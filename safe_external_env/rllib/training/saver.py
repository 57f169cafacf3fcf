"""Moves an algorithm's state into a training folder, and back."""

from __future__ import annotations

import logging
import tempfile
import time
from pathlib import Path
from typing import Any

from ...saves.folder import POLICY, Folder
from ...saves.index import Save
from .. import rollback
from ..export import export_policy
from . import layout, state
from .scores import Scorer

# A killed trainer has given its rigs versions of the weights that no save tells of, and they must not be used again.
# So versions are reserved in the folder before they are used, and each start begins above all that were.
VERSIONS_AT_ONCE = 1_000_000

logger = logging.getLogger("safe_external_env")


class Saver:
    """Call it only between two iterations.

    Attributes:
        newest: The newest save that the algorithm's state has come from or gone into.
        result: Of the last iteration.
    """

    def __init__(self, algorithm: Any, given_config: Any, folder: Folder, keep: int) -> None:
        self.newest: Save | None = None
        self.result: dict[str, Any] = {}
        self._algorithm, self._given_config, self._folder, self._keep = algorithm, given_config, folder, keep
        self._layout = layout.layout_of(algorithm)
        self._scorer = Scorer(algorithm)
        self._rollbacks = self._reserved_versions = 0
        self._rollback_to: str | None = None  # Until a save has recorded it.
        self._warned_of_export = False
        rollback.watch(algorithm)

    def resume(self) -> Save | None:
        """Returns the save whose weights the algorithm now has; None on a fresh run."""
        folder, algorithm = self._folder, self._algorithm
        index = folder.read()
        whole, latest = folder.whole(index), folder.latest(index)
        damaged = [save.name for save in index.saves if save not in whole and folder.path_of(save).exists()]
        if damaged and not whole:
            raise ValueError(f"Every save in {folder.path} is damaged. Restore one from a copy, or use a new folder.")
        if whole:
            layout.refuse_changes(self._layout, folder.path_of(whole[-1]))
        if damaged:
            logger.warning("These saves in %s are damaged, and are left aside: %s.", folder.path, ", ".join(damaged))
        self._rollbacks = index.rollbacks
        self._reserve_versions(index.reserved_versions + VERSIONS_AT_ONCE)
        if latest:
            self._restore_learned(latest)
            self._rollback_to = None if latest is index.saves[-1] else latest.name
        if whole:  # Even a rejected save has real steps in its buffer.
            self.newest = whole[-1]
            self.result = state.restore_experience(algorithm, self._given_config, folder.path_of(self.newest))
        rollback.raise_version(algorithm, index.reserved_versions)
        self._scorer = Scorer(algorithm)
        self._tidy()
        return latest

    def rollback_is_wanted(self) -> bool:
        """Any thread may call this one."""
        return self._folder.count_rollbacks() != self._rollbacks

    def roll_back(self) -> Save:
        """Take the weights of the newest save that is not rejected, and keep the buffer and the counts."""
        index = self._folder.read()
        latest = self._folder.latest(index)
        if latest is None:
            raise FileNotFoundError(f"The save that {self._folder.path} was rolled back to has gone from there.")
        rollback.finish_updates(self._algorithm)
        counts = state.counts_of(self._algorithm, self._given_config)
        self._restore_learned(latest)
        state.set_counts(self._algorithm, self._given_config, counts)
        self._rollbacks, self._rollback_to, self._scorer = index.rollbacks, latest.name, Scorer(self._algorithm)
        return latest

    def has_news(self) -> bool:
        saved_steps = self.newest.steps if self.newest else 0
        return self._rollback_to is not None or state.steps_of(self._algorithm) != saved_steps

    def save(self) -> Save | None:
        """None if the disk has refused it."""
        try:
            self.newest = self._folder.add(self._write, self._rollbacks)
        except OSError as error:
            logger.warning("Cannot save in %s: %s. The earlier saves are whole.", self._folder.path, error)
            return None
        self._rollback_to, self._scorer = None, Scorer(self._algorithm)
        self._tidy()
        return self.newest

    def keep_versions_reserved(self) -> None:
        if rollback.weights_version(self._algorithm) > self._reserved_versions - VERSIONS_AT_ONCE // 2:
            try:
                self._reserve_versions(self._reserved_versions + VERSIONS_AT_ONCE)
            except OSError as error:  # There are hours left in which to try again.
                logger.warning("Cannot write to %s: %s.", self._folder.path, error)

    def try_export(self) -> None:
        """The first export traces the module. That takes seconds, and disturbs another thread that uses PyTorch."""
        with tempfile.TemporaryDirectory() as scratch:
            self._export(self._algorithm, Path(scratch))

    def _tidy(self) -> None:
        """What follows each save, and may be left undone by a trainer that was killed."""
        try:
            self._folder.delete_old_saves(self._keep)  # First, since it makes room.
            self._folder.publish_policies()
        except OSError as error:
            logger.warning("Cannot bring the policy files in %s up to date: %s.", self._folder.path, error)

    def _reserve_versions(self, below: int) -> None:
        self._folder.reserve_versions(below)
        self._reserved_versions = below

    def _restore_learned(self, save: Save) -> None:
        with rollback.restoring(self._algorithm.learner_group):
            state.restore_learned(self._algorithm, self._folder.path_of(save))

    def _write(self, path: Path) -> Save:
        algorithm = self._algorithm
        rollback.finish_updates(algorithm)
        version, score = rollback.weights_version(algorithm), self._scorer.score()
        save = Save("", time.time(), state.steps_of(algorithm), version, *score, self._rollback_to)
        state.save_learned(algorithm, path)
        state.save_experience(algorithm, self._given_config, self.result, path)
        layout.write(self._layout, path)
        if state.has_diverged(algorithm):
            logger.warning("The weights have diverged, so this save is rejected. A restart takes only its steps.")
            save.rejected = True
        else:
            self._export(path, path)
        return save

    def _export(self, origin: Any, folder: Path) -> None:
        module_ids = list(self._algorithm.learner_group.get_weights())
        for module_id in module_ids:
            name = f"{POLICY}.onnx" if len(module_ids) == 1 else f"{POLICY}.{module_id}.onnx"
            try:
                export_policy(origin, folder / name, module_id=module_id)
            except OSError:
                raise
            except Exception as error:  # A module of the user's may fail in any way, and the save matters more.
                if not self._warned_of_export:
                    self._warned_of_export = True
                    logger.warning("Training goes on and saves, but with no policy file for %s. %s", module_id, error)
