"""Which episodes go into a batch, and under which returns, given that the runner cannot reset any."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from ...core.episode_state import EpisodeState
from ...core.reports import Outcome
from .backlog import Backlog
from .builders import EpisodeBuilder
from .metrics import EpisodeScore


class Evaluation:
    """RLlib's evaluation, which counts every episode, but only what the present weights have played.

    A runner that is ``only_for_evaluation`` evaluates all the time. One that trains does from ``begin`` to ``end``.

    Attributes:
        result: The scores of the evaluation that has just ended on a training runner, until they are reported.
    """

    def __init__(
        self,
        backlog: Backlog,
        builders: Iterable[EpisodeBuilder],
        scores: deque[EpisodeScore],
        only_for_evaluation: bool,
    ) -> None:
        self._backlog = backlog
        self._builders = builders  # A live view, of the open episodes.
        self._scores = scores
        self._only_for_evaluation = only_for_evaluation
        self._evaluating = only_for_evaluation
        self._selection_is_outdated = False  # An open episode's ``in_batch`` may differ from what ``wants`` says.
        self.result: list[EpisodeScore] | None = None

    def wants(self, episode: EpisodeState) -> bool:
        """Whether the episode's steps go into a batch."""
        return self._evaluating or episode.training_enabled

    def count_left_out(self, episode: EpisodeState, steps: int) -> None:
        """Count steps that go into no batch as dropped, if they were meant for training."""
        if episode.training_enabled and not self._only_for_evaluation:
            self._backlog.dropped += steps

    def score(self, builder: EpisodeBuilder) -> None:
        if not (builder.scored and builder.length):
            return
        ended = builder.state.report is not None and builder.state.report.outcome is Outcome.ENDED
        if builder.chosen_by_policy <= 0:
            self._scores.append(EpisodeScore("driver", builder.totals(), ended))
        elif self._evaluating or builder.state.explore or builder.state.training_enabled:
            self._scores.append(EpisodeScore("policy", builder.totals(), ended))
        else:
            self._scores.append(EpisodeScore("evaluation", builder.totals(), ended))

    def begin(self, whole_episodes: bool) -> None:
        self._evaluating = True
        self._scores.clear()
        self.discard_steps_so_far(whole_episodes)

    def end(self, episodes: int | None) -> None:
        self.result = list(self._scores)[:episodes]
        self._scores.clear()
        self._evaluating = False
        self._selection_is_outdated = True
        self._clear_backlog()
        self.include_open_episodes()

    def discard_steps_so_far(self, whole_episodes: bool) -> None:
        """In place of the stock runner's reset. For ``whole_episodes``, also leave out the rest of those under way."""
        self._clear_backlog()
        self._selection_is_outdated = True
        for builder in self._builders:
            has_acted = bool(builder.decisions) or builder.steps_written > 1
            left_out = whole_episodes and has_acted
            self._set_in_batch(builder, self.wants(builder.state) and not left_out)
            builder.scored = not left_out

    def include_open_episodes(self) -> None:
        """From here on, keep the steps of the episodes that were left out."""
        if self._selection_is_outdated:
            self._selection_is_outdated = False
            for builder in self._builders:
                self._set_in_batch(builder, self.wants(builder.state))
                builder.scored = True

    def _clear_backlog(self) -> None:
        steps = self._backlog.clear()
        if not self._only_for_evaluation:
            self._backlog.dropped += steps

    def _set_in_batch(self, builder: EpisodeBuilder, in_batch: bool) -> None:
        if in_batch != builder.in_batch and builder.has_rows:
            self._backlog.cut(builder)  # A chunk is in the backlog whole, or not at all.
        builder.in_batch = in_batch
