"""Two ways in which RLlib's old API stack stops making batches, without a word to the env."""

from __future__ import annotations

import inspect
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Generator
from types import FrameType
from typing import Any

from ..core.records import Record, Step
from ..port import Port

LOOK_EVERY = 0.2
WALK_AWAY_PERIOD = 30.0
_FEWEST_WALK_AWAYS = 3


class SamplerWatch:
    """Closes the env once the sampler that is polling it has died, since its driver would wait for ever.

    That sampler is a generator, so any exception ends it for good. Most are raised in RLlib's own code, between
    two of its calls to us, which leaves no way to learn of them but to look.
    """

    def __init__(self, port: Port) -> None:
        self._port = port
        self._excused = threading.Event()
        generator = _polling_generator()
        if generator is not None:
            self._generator = weakref.ref(generator)
            port.spawn(self._watch, "sampler-watch")

    def excuse(self) -> None:
        """The env has stopped first, and the sampler is being told why."""
        self._excused.set()

    def _watch(self) -> None:
        port = self._port
        while not port.stopped.wait(LOOK_EVERY) and not self._excused.is_set():
            if getattr(self._generator(), "gi_frame", None) is None and not self._excused.is_set():
                port.notices.once(
                    "dead sampler",
                    "RLlib's old API stack cannot sample again after Ctrl-C or an error in sample(), so the env is "
                    "closed. Build the algorithm again; you can save a checkpoint first.",
                )
                port.close()
                return


def _polling_generator() -> Generator[Any, Any, Any] | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "get_data":
            generator = getattr(frame.f_locals.get("self"), "_env_runner", None)
            if inspect.isgenerator(generator):
                return generator
        frame = frame.f_back
    return None


class WalkAwayWatch:
    """Warns of a driver that keeps starting episodes, and leaves earlier ones open.

    Silence is measured in steps of the other episodes, so that a long update does not count.
    """

    def __init__(self, port: Port) -> None:
        self._port = port
        self._steps = self._steps_before = 0
        self._seen_at: dict[Record, int] = {}
        self._since: float | None = None

    def note(self, step: Step) -> None:
        self._steps += 1
        if step.last:
            self._seen_at.pop(step.episode, None)
            return
        self._seen_at[step.episode] = self._steps
        if step.number == 0:
            now = self._port.clock.now()
            if self._since is None:
                self._since = now
            elif now - self._since >= WALK_AWAY_PERIOD:
                self._look()
                self._since, self._steps_before = now, self._steps

    def _look(self) -> None:
        stats, halfway = self._port.stats(), (self._steps_before + self._steps) / 2
        silent = Counter(episode.started_at for episode, seen_at in self._seen_at.items() if seen_at < halfway)
        count = sum(silent.values())
        if stats.reaped or stats.evicted or count < max(_FEWEST_WALK_AWAYS, len(self._seen_at) / 3):
            return
        self._port.notices.once(
            "walk-aways",
            f"{count} of {len(self._seen_at)} open episodes have gone silent while new ones begin, most of them "
            f"started at {silent.most_common(1)[0][0]}. RLlib's old API stack may hold an episode's steps until it "
            "ends, and then train() does not return. Call end_episode for each, or use `with env.episode()`, or "
            "set idle_timeout to a few seconds.",
        )
