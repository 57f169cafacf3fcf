"""When the server runs: only inside ``sample()``, or all the time on a thread of its own."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

from ...core.capabilities import Capabilities
from ...core.clock import Signal
from ...core.records import Record, Step
from ...port import STOPS, Port
from . import freezing
from .server import Order, Server, Waiting

# How many decided steps gather before they are written. Few, if the writing must fit between two ticks, or
# callbacks wait for it. With many more, steps live long enough to bring on full collections of garbage.
_BULK, _PROMPT_BULK = 256, 8


class Collector:
    """Serves in the thread that calls ``sample()``, so the driver waits while the learner updates."""

    def __init__(self, server: Server, port: Port) -> None:
        self.server = server
        self._port = port
        self._lock = threading.RLock()
        self._deferred: list[Waiting] = []
        self._awaits_endings = True
        port.attach(Capabilities("The runner", closed=self._closed))

    def collect(self, order: Order) -> list[Any]:
        try:
            with self.between_steps():
                self.server.begin(order)
            self._fill(order)
        except STOPS:
            chunks = self._hand_over(order)
            if not chunks:  # Otherwise the next call raises, once these are delivered.
                raise
            return chunks
        else:
            return self._hand_over(order)
        finally:
            with self.between_steps():
                self.server.end(order)

    def recover(self, error: BaseException) -> None:
        """``sample()`` has failed, and the open episodes have been aborted."""
        with self.between_steps():
            self.server.backlog.lose_last_batch()
            if not isinstance(error, Exception):  # Ctrl-C may have come between taking steps and writing them.
                self._deferred = []
                self.server.cut_short()

    def between_steps(self) -> contextlib.AbstractContextManager[Any]:
        """Keep the server from running, to touch what it uses. Ctrl-C cannot come between a lock and its release."""
        return self._lock

    def give_way(self) -> None:
        """Between two pieces of a long job, let a waiting action through."""

    def release(self) -> None:
        """Undo what was done to the process."""

    def _hand_over(self, order: Order) -> list[Any]:
        chunks: list[Any] = []
        # Counted first, since a real-time server goes on adding.
        for _ in range(len(self.server.backlog) if order.episodes is None else order.episodes):
            with self.between_steps():
                chunk = self.server.hand_over(finished_only=order.episodes is not None)
            if chunk is None:
                break
            chunks.append(chunk)
            self.give_way()
        return chunks

    def _fill(self, order: Order) -> None:
        port, server = self._port, self.server
        waiting, self._deferred = self._deferred, []
        self._awaits_endings = order.episodes is not None or server.has_callbacks
        serve = self._serve_with_snapshot if server.snapshots.reader else self._serve_alone
        try:
            self._allow(order, waiting)
            port.begin()
            while not self._filled(order):
                waiting = serve(order, waiting)
                if order.deadline is not None and port.clock.now() >= order.deadline:
                    break
        finally:
            server.snapshots.pause()
        # The next batch's first actions are for the next weights to choose.
        self._deferred = waiting

    def _serve_alone(self, order: Order, waiting: list[Waiting]) -> list[Waiting]:
        """Answer the steps that are waiting, and return the next."""
        with self._lock:
            self.server.answer(waiting)
        steps = self._port.take(order.deadline)
        with self._lock:
            return self.server.absorb(steps)

    def _serve_with_snapshot(self, order: Order, waiting: list[Waiting]) -> list[Waiting]:
        """The same, while drivers decide most steps themselves."""
        port, server = self._port, self.server
        with self._lock:
            server.snapshots.decider.batch = min(_PROMPT_BULK if server.has_callbacks else _BULK, self._lacking(order))
            server.answer(waiting)
        port.take(order.deadline, limit=0)  # Only waits.
        with self._lock:
            server.catch_up(None if order.steps is None else self._lacking(order))
            waiting = [] if self._filled(order) else server.absorb(port.take(deadline=0))
            if waiting:
                self._allow(order, waiting)
        return waiting

    def _closed(self, episode: Record) -> None:
        if self._awaits_endings:
            self._port.wake()

    def _allow(self, order: Order, waiting: list[Waiting]) -> None:
        """Let drivers decide what this batch has room for, and no more, so that the data stays on-policy."""
        decider = self.server.snapshots.decider
        if order.steps is None:
            decider.allow(0 if self._filled(order) else None, starts=False)
        else:
            decider.allow(self._lacking(order) - sum(len(group.steps) for group in waiting))

    def _lacking(self, order: Order) -> int:
        return _BULK if order.steps is None else order.steps - self.server.backlog.steps

    def _filled(self, order: Order) -> bool:
        backlog = self.server.backlog
        return backlog.steps >= order.steps if order.steps is not None else backlog.episodes >= (order.episodes or 0)


class RealtimeCollector(Collector):
    """Serves without a pause from the first ``sample()`` on, into a backlog of at most ``limit`` steps."""

    def __init__(self, server: Server, port: Port, limit: int) -> None:
        super().__init__(server, port)
        self._limit = limit
        self._order: Order | None = None
        self._serving = False
        self._wanted = False  # ``sample()`` is collecting ``_order``, so nothing may be dropped.
        self._news = Signal()
        self._failure: BaseException | None = None
        self._stop: BaseException | None = None
        self._contended = False

    def collect(self, order: Order) -> list[Any]:
        try:
            return super().collect(order)
        finally:
            self._wanted = False

    def recover(self, error: BaseException) -> None:
        with self.between_steps():
            self._wanted = False
            self.server.backlog.lose_last_batch()

    def between_steps(self) -> contextlib.AbstractContextManager[Any]:
        self._contended = True
        with self._lock:
            self._contended = False
        return self._lock

    def give_way(self) -> None:
        # A forward pass gives up the GIL at each operation, and would wait a switch interval to get it
        # back each time. So let the driver run, and then stay out until the server's round is over.
        time.sleep(0)
        with self.between_steps():
            pass

    def release(self) -> None:
        freezing.thaw(self)

    def _fill(self, order: Order) -> None:
        if not self._serving:
            self._begin(order)
        with self.between_steps():
            self._after_round()  # For the decided steps that have just been caught up with.
            self._order, self._wanted = order, True
            # Overflow is dropped by the chunk, so no chunk may be a large part of the backlog.
            self.server.longest_chunk = None if order.steps is None else max(self._room(order) // 4, 1)
            self._set_bulk(order)
        self._port.wake()
        clock = self._port.clock
        while True:
            with self.between_steps():
                failure, self._failure = self._failure, None
                if failure is not None:
                    raise failure
                if self._filled(order):
                    return
                if order.deadline is not None and clock.now() >= order.deadline:
                    self.server.catch_up()
                    return
                if self._stop is not None:
                    raise self._stop.with_traceback(None)
            clock.wait(self._news, order.deadline)

    def _begin(self, order: Order) -> None:
        freezing.freeze(self)
        self._port.begin()
        self._order = order
        self._port.spawn(self._serve, "server")

    def _room(self, order: Order) -> int:
        return max(self._limit, order.steps or 0)

    def _serve(self) -> None:
        with self._lock:
            if self._serving:  # An interrupted ``sample()`` had started one already.
                return
            self._serving = True
        while True:
            try:
                # Steps are taken only under the lock, so that another thread can catch up without changing their order.
                self._port.take(limit=0)
            except STOPS as stop:
                self._stop = stop
                self._news.put()
                return
            except Exception as error:  # The snapshot's, in a driver's thread.
                self._fail(error)
                continue
            if self._contended:  # Python's locks are not fair, and a busy driver would starve them.
                time.sleep(0)
            with self._lock:
                try:
                    self.server.catch_up()
                    self.server.answer(self.server.absorb(self._take_now()))
                    self._after_round()
                except BaseException as error:
                    self._fail(error)

    def _take_now(self) -> list[Step]:
        try:
            return self._port.take(deadline=0)
        except STOPS:  # The next wait raises it again.
            return []

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            self._failure = self._failure or error
            if self._wanted:
                self._news.put()

    def _set_bulk(self, order: Order) -> None:
        lacking = self._lacking(order) if self._wanted else 0
        self.server.snapshots.decider.batch = lacking if 0 < lacking < _PROMPT_BULK else _PROMPT_BULK

    def _after_round(self) -> None:
        order = self._order
        assert order is not None
        self._set_bulk(order)
        if not self._wanted:
            self.server.backlog.trim(self._room(order), finished_only=order.steps is None)
        elif self._filled(order) and self._news.empty():
            self._news.put()
