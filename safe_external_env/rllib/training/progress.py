"""What the user sees: a bar in a terminal, and a line for each event, which suits a log file too."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Callable

from tqdm import tqdm

_WAIT_WORTH_A_LINE = 90.0  # A remote runner reports at least every 45 s, but an iteration may need several reports.


def say(line: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # A closed terminal, or a full disk, must not prevent the save.
        tqdm.write(line, file=sys.stderr)


class Progress:
    """The trainer sets the attributes, and another thread calls ``refresh``, since the trainer may wait for long.

    Args:
        rigs: With a server, returns the names of the rigs that are connected.
    """

    def __init__(self, steps: int, goal: int | None, address: str | None, rigs: Callable[[], list[str]] | None) -> None:
        self.steps = steps
        self.mean_return: float | None = None
        self.last_save: str | None = None
        self._address, self._rigs = address, rigs
        self._waiting_for: str | None = None
        self._steps_changed_at = time.monotonic()
        self._bar = tqdm(initial=steps, total=goal, unit=" steps", disable=None, dynamic_ncols=True, smoothing=0.1)
        self._shown_steps = steps

    def refresh(self) -> None:
        steps, rigs = self.steps, self._rigs() if self._rigs else None
        if steps != self._shown_steps:
            self._steps_changed_at = time.monotonic()
        waiting_for = None
        if rigs == []:
            waiting_for = f"a rig to connect to {self._address}"
        elif time.monotonic() > self._steps_changed_at + _WAIT_WORTH_A_LINE:
            waiting_for = "enough steps for the next update"
        if waiting_for and waiting_for != self._waiting_for:
            say(f"Waiting for {waiting_for}.")
        facts = [
            None if self.mean_return is None else f"return {self.mean_return:.4g}",
            None if rigs is None else f"{len(rigs)} rig{'' if len(rigs) == 1 else 's'}",
            f"last save {self.last_save}" if self.last_save else "no save yet",
            waiting_for and f"waiting for {waiting_for}",
        ]
        new_steps, self._shown_steps, self._waiting_for = steps - self._shown_steps, steps, waiting_for
        with contextlib.suppress(OSError):
            if new_steps:
                self._bar.update(new_steps)
            self._bar.set_postfix_str(", ".join(filter(None, facts)))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._bar.close()
