"""A clock that only the test moves, and that knows which threads are blocked on it."""

import queue
import threading
import time

from safe_external_env.core.threads import ReserveThread
from safe_external_env.process import shutdown

PATIENCE = 20.0


class FakeClock:
    def __init__(self):
        self._now = 1000.0
        self._changed = threading.Condition()
        self._waits = {}
        self._held = set()
        self._alarms = set()
        self._bystanders = set(threading.enumerate())
        self._owner, self._gave_up = threading.current_thread(), False

    def now(self):
        return self._now

    def wait(self, signal, deadline):
        me, give_up = threading.current_thread(), time.monotonic() + PATIENCE
        with self._changed:
            self._waits[me] = (signal, deadline)
            self._changed.notify_all()
            while self._blocked(me):
                if self._gave_up and deadline is not None:
                    self._now = max(self._now, deadline)
                elif me is self._owner and time.monotonic() > give_up:  # Nobody moves the time for it.
                    del self._waits[me]
                    self.give_up()
                    raise AssertionError("the test's own thread is blocked on the clock")
                self._changed.wait(0.001)  # A signal cannot notify the condition.
            del self._waits[me]
            if not signal.empty():
                signal.get()

    def alarm(self, loop, deadline, callback):
        alarm = _Alarm(self._alarms, deadline, lambda: loop.call_soon_threadsafe(callback))
        if deadline <= self._now:
            alarm.ring()
        return alarm

    def advance(self, seconds):
        """Move the time, and let every thread do what it then would."""
        self.settle()
        with self._changed:
            self._now += seconds
        for alarm in list(self._alarms):
            if alarm.deadline <= self._now:
                alarm.ring()
        self.settle()

    def settle(self):
        """Return when every thread that the test started has finished, or is blocked on this clock."""
        give_up = time.monotonic() + PATIENCE
        with self._changed:
            while True:
                threads = {t for t in own_threads() if not _works_only_at_exit(t)} - self._bystanders
                busy = [t for t in threads if t not in self._waits]
                busy = busy or [t for t in threads if not self._blocked(t)]
                if not busy:
                    return
                assert time.monotonic() < give_up, f"never blocked: {busy}"
                self._changed.notify_all()
                self._changed.wait(0.001)

    def hold(self, thread):
        """Keep a thread in its wait, though it is signalled or overdue, as if it were not scheduled."""
        self.settle()
        assert thread in self._waits
        self._held.add(thread)

    def release(self, thread):
        self._held.remove(thread)
        self.settle()

    def call(self, function, *args, **kwargs):
        """Run a call in a thread, until it returns or blocks."""
        call = Call(function, *args, **kwargs)
        self.settle()
        return call

    def give_up(self):
        """After a failure, let every timeout pass, so that the clean-up cannot hang."""
        self._gave_up = True

    def _blocked(self, thread):
        signal, deadline = self._waits[thread]
        return thread in self._held or (signal.empty() and (deadline is None or self._now < deadline))


def own_threads():
    """Leaves out the threads that a cluster of an earlier test may start at any moment, and that never end.

    On an old Ray, gRPC starts one after each line that a worker logs. A dummy stands for a thread of Ray's C++ code.
    """
    return {
        thread
        for thread in threading.enumerate()
        if not isinstance(thread, threading._DummyThread)
        and not (getattr(getattr(thread, "_target", None), "__module__", None) or "").startswith("grpc.")
    }


def _works_only_at_exit(thread):
    return isinstance(thread, ReserveThread) or thread is shutdown._signals._reader.thread


class _Alarm:
    def __init__(self, alarms, deadline, ring):
        self.deadline, self.ring, self.cancel = deadline, ring, lambda: alarms.discard(self)
        alarms.add(self)


class Latch:
    """Blocks threads, in a way that the clock can see, until it is opened."""

    def __init__(self, clock):
        self._clock = clock
        self._signal = queue.SimpleQueue()
        self._open = False

    def wait(self):
        while not self._open:
            self._clock.wait(self._signal, None)
        self._signal.put(None)

    def open(self, settle=True):
        self._open = True
        self._signal.put(None)
        if settle:
            self._clock.settle()


class Call(threading.Thread):
    def __init__(self, function, *args, **kwargs):
        super().__init__(daemon=True)
        self._work = lambda: function(*args, **kwargs)
        self._value = self._error = None
        self.start()

    def run(self):
        try:
            self._value = self._work()
        except BaseException as error:
            self._error = error

    @property
    def blocked(self):
        return self in threading.enumerate()  # As in settle(). On Python 3.13, is_alive() stays true a little longer.

    def result(self, timeout=PATIENCE):
        self.join(timeout)
        assert not self.is_alive(), "the call did not return"
        if self._error is not None:
            raise self._error
        return self._value
