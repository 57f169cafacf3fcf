"""Two ways in which RLlib's old API stack stops making batches, without a word to the env."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from types import FrameType

from ...core.episode_state import EpisodeState, Step
from ...errors import EnvClosedError
from ...samplers.interface import EnvHandle
from .. import callers

LOOK_EVERY = 0.2
ABANDONED_PERIOD = 30.0
_FEWEST_ABANDONED = 3
_DEAD_SAMPLER = (
    "RLlib's old API stack cannot sample again after Ctrl-C or an error in sample(), so the env is closed. Build the "
    "algorithm again; you can save a checkpoint first."
)


class DeadSamplerWatch:
    """Closes the env once the sampler that is polling it has died, since its driver would wait for ever.

    That sampler is a generator, so any exception ends it for good. Most are raised in RLlib's own code, between two of
    its calls to us. Nothing tells us of them, not even the generator's finalizer, since RLlib keeps the generator. So
    a thread has to look.

    Args:
        caller: The frame that called ``poll()``.
    """

    def __init__(self, handle: EnvHandle, caller: FrameType) -> None:
        self._handle = handle
        self._cancelled = threading.Event()
        generator = callers.sampling_generator(caller)
        if generator is not None:
            self._generator = weakref.ref(generator)
            handle.supervisor.spawn(self._watch, "sampler-watch")
        elif callers.is_old_stack_sampler(caller):
            handle.notices.once(
                "unwatched sampler",
                "If this sampler of RLlib's dies, the env cannot tell, and get_action would wait for ever. Give the "
                "env an action_timeout.",
            )

    def cancel(self) -> None:
        self._cancelled.set()

    def _watch(self) -> None:
        handle = self._handle
        while not handle.supervisor.stopped.wait(LOOK_EVERY):
            dead = getattr(self._generator(), "gi_frame", None) is None  # A generator that has ended has no frame.
            if self._cancelled.is_set():  # Read second, since ``cancel`` comes just before the sampler's end.
                return
            if dead:
                handle.notices.once("dead sampler", _DEAD_SAMPLER)
                # With no cause, the hooks would see a clean close, and a server might dismiss its clients.
                handle.supervisor.stop_episodes(EnvClosedError(_DEAD_SAMPLER))
                handle.supervisor.close_env()
                return


class AbandonedEpisodeWatch:
    """Warns of a driver that keeps starting episodes, and leaves earlier ones open.

    Silence is measured in steps of the other episodes, so that a long update does not count.
    """

    def __init__(self, handle: EnvHandle) -> None:
        self._handle = handle
        self._steps = 0  # Of all episodes.
        self._last_heard: dict[EpisodeState, int] = {}  # ``_steps`` at each open episode's latest step.
        self._period_began: float | None = None
        self._steps_before_period = 0

    def note(self, step: Step) -> None:
        self._steps += 1
        if step.last:
            self._last_heard.pop(step.episode, None)
            return
        self._last_heard[step.episode] = self._steps
        if step.first:
            now = self._handle.clock.now()
            if self._period_began is None:
                self._period_began = now
            elif now - self._period_began >= ABANDONED_PERIOD:
                self._warn_if_many_are_silent()
                self._period_began = now
                self._steps_before_period = self._steps

    def _warn_if_many_are_silent(self) -> None:
        stats = self._handle.lifecycle.stats()
        if stats.reaped or stats.evicted:  # Then abandoned episodes do get closed, with a warning of their own.
            return
        halfway = (self._steps_before_period + self._steps) / 2
        silent = Counter(episode.started_at for episode, heard in self._last_heard.items() if heard < halfway)
        count = sum(silent.values())
        if count < max(_FEWEST_ABANDONED, len(self._last_heard) / 3):
            return
        self._handle.notices.once(
            "abandoned episodes",
            f"{count} of {len(self._last_heard)} open episodes have gone silent while new ones begin, most of them "
            f"started at {silent.most_common(1)[0][0]}. RLlib's old API stack may hold an episode's steps until it "
            "ends, and then train() does not return. Call end_episode for each, or use `with env.episode()`, or "
            "set idle_timeout to a few seconds.",
        )
