"""The one way to start a thread, and a pool for jobs that must not wait for each other."""

from __future__ import annotations

import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Callable, Protocol

Job = Callable[[], object]

# Python 3.12 starts no thread once the process is exiting, which is when the hooks need them.
RESERVE_SIZE = 16 if sys.version_info[:2] == (3, 12) else 0

_PAUSE = 0.001
_TRIES = 30  # To start a thread, one pause apart.


class Running(Protocol):
    """A job that has been started. These methods are those of ``threading.Thread``."""

    def is_alive(self) -> bool: ...

    def join(self, timeout: float | None = None) -> None: ...


def start_thread(job: Job, role: str, *, daemon: bool = True, tries: int = _TRIES) -> Running:
    """Run ``job`` on a thread of its own, which has ``role`` in its name. A signal handler may call this.

    Raises:
        RuntimeError: The system, or an interpreter that is exiting, has no thread to give.
    """
    for _ in range(tries):
        try:
            return _start(job, role, daemon)
        except (RuntimeError, MemoryError) as error:
            refusal = error
        if "shutdown" in str(refusal) and (running := reserve.run(job)):
            return running
        time.sleep(_PAUSE)
    raise RuntimeError(f"Cannot start the {role} thread: the system has none left.") from refusal


def _start(job: Job, role: str, daemon: bool) -> threading.Thread:
    thread = threading.Thread(target=job, name=f"safe_external_env-{role}", daemon=daemon)
    thread.start()
    return thread


class _ReserveJob:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.finished = threading.Event()

    def is_alive(self) -> bool:
        return not self.finished.is_set()

    def join(self, timeout: float | None = None) -> None:
        self.finished.wait(timeout)


class ReserveThread(threading.Thread):
    """Runs each job that is put in its inbox, and then goes back into ``idle``. None ends it."""

    def __init__(self, idle: list[ReserveThread]) -> None:
        super().__init__(name="safe_external_env-reserve", daemon=True)
        self.inbox: queue.SimpleQueue[_ReserveJob | None] = queue.SimpleQueue()
        self._idle = idle

    def run(self) -> None:
        while running := self.inbox.get():
            try:
                running.job()
            finally:
                running.finished.set()
            self._idle.append(self)


class Reserve:
    """Idle threads, started while Python still allows it, for the jobs that come at exit.

    It takes no lock, since a signal handler calls ``run``. The caller must not ``fill`` and ``release`` at once.
    """

    def __init__(self) -> None:
        self._all: list[ReserveThread] = []
        self._idle: list[ReserveThread] = []

    def fill(self) -> None:
        while len(self._all) < RESERVE_SIZE:
            thread = ReserveThread(self._idle)
            try:
                thread.start()
            except (RuntimeError, MemoryError):
                return
            self._all.append(thread)
            self._idle.append(thread)

    def release(self) -> None:
        if threading.main_thread().is_alive():  # Afterwards they could not be replaced.
            threads, self._all, self._idle = self._all, [], []
            for thread in threads:
                thread.inbox.put(None)

    def run(self, job: Job) -> Running | None:
        """None if no thread is idle."""
        try:
            thread = self._idle.pop()
        except IndexError:
            return None
        running = _ReserveJob(job)
        thread.inbox.put(running)
        return running


reserve = Reserve()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=reserve.release)  # The child has none of its parent's threads.


class Workers:
    """A pool that grows. While jobs are queued, one thread, the manager, adds another whenever none finishes.

    ``ThreadPoolExecutor`` does not serve: it has a ceiling, behind which a hook would wait for stuck
    ones, and it refuses work at interpreter exit, when the hooks matter most. Nor does a thread for each
    job: ten thousand quick hooks would then take seconds, spent fighting over the GIL.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._jobs: deque[Job] = deque()
        self._manager: int | None = None  # Its thread's id.
        self._progressed = False  # A job has finished since the manager last looked.
        self._threads: set[Running] = set()
        self._prune_at = 0  # The size of ``_threads`` at which the finished ones are next removed.

    def submit(self, jobs: Sequence[Job]) -> None:
        """Have the jobs run on other threads, or on this one if none can be started."""
        if not jobs:
            return
        # The manager marks itself. If the caller did, Ctrl-C could leave a mark with no thread behind it.
        with self._lock:
            self._jobs.extend(jobs)
            if self._manager is not None:
                return
        if not self.spawn(self._manage, "hook"):
            self._run_jobs()

    def needs_this_thread(self) -> bool:
        """Whether jobs would be held up if a signal handler or finalizer blocked here."""
        return self._lock._is_owned() or self._manager == threading.get_ident()  # type: ignore[attr-defined]

    def spawn(self, target: Job, role: str) -> bool:
        """Start a thread that ``join`` waits for. False if there is none to be had."""

        def run() -> None:
            self._remember(threading.current_thread())  # It may finish a hook before its starter gets to this.
            target()

        try:
            self._remember(start_thread(run, role))
        except RuntimeError:
            return False
        return True

    def join(self, timeout: float) -> None:
        """Wait for every thread but the caller's, also for those that start meanwhile."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            with self._lock:
                alive = [t for t in list(self._threads) if t.is_alive() and t is not threading.current_thread()]
            if not alive:
                return
            for thread in alive:
                thread.join(max(deadline - time.monotonic(), 0.0))

    def _remember(self, thread: Running) -> None:
        if isinstance(thread, (ReserveThread, _ReserveJob)):
            return  # The process is exiting, and such a thread never ends.
        with self._lock:
            if len(self._threads) >= self._prune_at:
                self._threads -= {t for t in list(self._threads) if not t.is_alive()}
                self._prune_at = 2 * len(self._threads)
            self._threads.add(thread)

    def _manage(self) -> None:
        me = threading.get_ident()
        with self._lock:
            if self._manager is not None:
                return  # Two callers each started one at the same moment.
            self._manager, self._progressed = me, False
        job: Job | None = self._run_jobs  # If it cannot go on adding threads, it does the work itself.
        try:
            while True:
                with self._lock:
                    # Step down before looking at the queue. A finalizer may submit a job between these lines,
                    # and would leave it to a manager that has already found the queue empty.
                    self._manager = None
                    if len(self._jobs) <= 1:  # The last one has nothing behind it to hold up.
                        job = self._take()
                        return
                    self._manager = me
                    progressed, self._progressed = self._progressed, False
                if progressed:
                    time.sleep(_PAUSE)
                elif not self.spawn(self._run_jobs, "hook"):
                    return
        finally:
            if self._manager == me:
                self._manager = None
            if job:
                job()

    def _run_jobs(self) -> None:
        while job := self._take():
            job()
            self._progressed = True

    def _take(self) -> Job | None:
        with self._lock:
            return self._jobs.popleft() if self._jobs else None
