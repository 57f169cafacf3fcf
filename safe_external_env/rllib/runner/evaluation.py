"""Which episodes go into a batch, and under which returns, given that the runner cannot reset any."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from typing import Any

from ...core.records import Record
from .backlog import Backlog
from .metrics import Score
from .tracks import Track


def comes_from_evaluate(config: Any, worker_index: int | None, steps: int | None, episodes: int | None) -> bool:
    """With no evaluation runners, RLlib asks the local runner for ``evaluation_duration``. Training gives no count."""
    asked = episodes if config.evaluation_duration_unit == "episodes" else steps
    return worker_index == 0 and not config.in_evaluation and asked == config.evaluation_duration


class Evaluation:
    """RLlib's evaluation: ``permanent`` on a runner of its own, else from ``begin`` to ``end``."""

    def __init__(self, backlog: Backlog, tracks: Iterable[Track], scores: deque[Score], permanent: bool) -> None:
        self._backlog = backlog
        self._tracks = tracks  # A live view of the open ones.
        self._scores = scores
        self._permanent = self._active = permanent
        self._left_out = False
        #: The scores of the evaluation that has just ended on a training runner, until they are reported.
        self.result: list[Score] | None = None

    def keeps(self, record: Record) -> bool:
        return self._active or record.training_enabled

    def passed_over(self, record: Record, steps: int) -> None:
        """Count steps that go into no batch, if they were meant for training."""
        if record.training_enabled and not self._permanent:
            self._backlog.dropped += steps

    def score(self, track: Track) -> None:
        if not (track.scored and track.length):
            return
        if track.chosen_by_policy <= 0:
            self._scores.append(Score("driver", track.score()))
        elif self._active or track.record.explore or track.record.training_enabled:
            self._scores.append(Score("policy", track.score()))
        else:
            self._scores.append(Score("evaluation", track.score()))

    def begin(self, whole_episodes: bool) -> None:
        """Count only what the present weights play."""
        self._active = True
        self._scores.clear()
        self.start_afresh(whole_episodes)

    def end(self, episodes: int | None) -> None:
        self.result = list(self._scores)[:episodes]
        self._scores.clear()
        self._active, self._left_out = False, True
        self._clear()
        self.readmit()

    def start_afresh(self, whole_episodes: bool) -> None:
        """In place of the stock runner's reset: leave out the steps so far, and perhaps the episodes under way."""
        self._clear()
        self._left_out = True
        for track in self._tracks:
            left_out = whole_episodes and bool(track.decisions or track.written > 1)
            self._keep(track, self.keeps(track.record) and not left_out)
            track.scored = not left_out

    def readmit(self) -> None:
        if self._left_out:
            self._left_out = False
            for track in self._tracks:
                self._keep(track, self.keeps(track.record))
                track.scored = True

    def _clear(self) -> None:
        steps = self._backlog.clear()
        if not self._permanent:
            self._backlog.dropped += steps

    def _keep(self, track: Track, kept: bool) -> None:
        if kept != track.kept and track.has_rows:
            self._backlog.seal(track)
        track.kept = kept
