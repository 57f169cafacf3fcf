"""The mark on a step that a trainer has stored, though its action came after the episode had closed."""

from __future__ import annotations

from ..core.records import Step

ACTION_APPLIED = "action_applied"


def never_delivered(step: Step) -> bool:
    report = step.episode.report
    return report is not None and report.steps <= step.number
