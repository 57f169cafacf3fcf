"""The real clock's wait."""

import signal
import threading
import time
from concurrent.futures import Future

import pytest

from safe_external_env.core.clock import Clock, Signal, wait_for_event, wait_for_future


@pytest.mark.timeout(10)
def test_a_wait_ends_though_its_thread_was_held_up_past_the_deadline():
    clock, held_up = Clock(), []
    deadline = clock.now() + 0.2

    def hold_up(*_):
        time.sleep(max(deadline - clock.now(), 0) + 0.01)
        held_up.append(True)

    previous = signal.signal(signal.SIGUSR1, hold_up)
    sender = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    try:
        sender.start()
        while not held_up:
            clock.wait(Signal(), deadline)
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, previous)
    assert clock.now() > deadline


@pytest.mark.timeout(10)
def test_calls_that_come_before_the_wait_are_one_call():
    call = Signal()
    call.put()
    call.put()
    assert not call.empty()
    Clock().wait(call, None)
    assert call.empty()


WAITS = {
    "with no deadline": lambda: Clock().wait(Signal(), None),
    "with a far deadline": lambda: Clock().wait(Signal(), Clock().now() + 1000),
    "for an event": lambda: wait_for_event(threading.Event()),
    "for a future": lambda: wait_for_future(Future()),
}


@pytest.mark.timeout(10)
@pytest.mark.parametrize("kind", WAITS)
def test_a_signal_that_goes_to_another_thread_is_handled_during_a_wait(kind):
    """That handler stops the motor, and the system may give a signal to any thread."""
    previous = signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    sender = threading.Timer(0.05, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGUSR1))
    began = time.monotonic()
    try:
        with pytest.raises(ZeroDivisionError):
            sender.start()
            while True:
                WAITS[kind]()
        assert time.monotonic() < began + 9, "only the signal of the test's timeout ended the wait"
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, previous)
