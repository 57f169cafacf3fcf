"""Runs ``on_episode_closed`` once for each closed episode, which holds its slot until then."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Callable

from . import messages
from .clock import Clock, Signal
from .notices import Notices
from .records import Record
from .reports import TAKEN_AWAY, EpisodeReport
from .workers import Workers

HOOK_WAIT = 10.0  # How long the main thread, or close(), waits for a hook.


class Hooks:
    """Shares the lifecycle's lock, which guards ``closing``. No method is called with it held."""

    def __init__(
        self,
        hook: Callable[[EpisodeReport], object],
        on_slot_freed: Callable[[], None],
        lock: threading.RLock,
        clock: Clock,
        notices: Notices,
        workers: Workers,
    ) -> None:
        self._hook = hook
        self._on_slot_freed = on_slot_freed
        self._lock = lock
        self._clock = clock
        self._notices = notices
        self._workers = workers
        self._watchers: dict[Record | None, set[Signal]] = {}  # By what they wait for; None is all.
        self._local = threading.local()
        self.closing: OrderedDict[Record, None] = OrderedDict()

    @property
    def running_here(self) -> Record | None:
        """The episode whose hook this thread is in."""
        return getattr(self._local, "record", None)

    def run_elsewhere(self, records: Sequence[Record]) -> None:
        self._workers.submit([partial(self._run, record) for record in records if not record.hook_started])

    def run(self, record: Record) -> None:
        """Run the hook before returning. Not on the main thread, where a signal could cut it short."""
        if threading.current_thread() is threading.main_thread():
            self.run_elsewhere([record])
            self.wait(record, HOOK_WAIT)
        else:
            self._run(record)

    def wait(self, record: Record | None, timeout: float) -> bool:
        """Wait for one episode's hook to return, or for all. False if the time ran out."""
        watcher, deadline = Signal(), self._clock.now() + timeout
        try:
            while True:
                with self._lock:
                    done = record not in self.closing if record else not self.closing
                    if done or self._clock.now() >= deadline:
                        return done
                    self._watchers.setdefault(record, set()).add(watcher)
                self._clock.wait(watcher, deadline)
        finally:
            with self._lock:
                self._watchers.get(record, set()).discard(watcher)

    def _run(self, record: Record) -> None:
        report, outer = record.report, self.running_here
        assert report is not None
        with self._lock:
            if record.hook_started:
                return
            record.hook_started = True
        try:
            self._local.record = record
            try:
                self._hook(report)
            except BaseException as error:
                self._notices.rationed("hook", f"on_episode_closed raised for {record.episode_id!r}.", error)
            # After the hook: a blocked terminal may be what froze the driver, and must not delay the stop.
            if report.outcome in TAKEN_AWAY:
                self._notices.rationed(report.outcome.value, messages.taken_away(record, report.outcome))
        finally:
            self._local.record = outer
            with self._lock:
                del self.closing[record]
                self._on_slot_freed()
                for awaited in [record] if self.closing else [record, None]:
                    for watcher in self._watchers.pop(awaited, ()):
                        watcher.put(None)
