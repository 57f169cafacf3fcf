"""The real clock's wait."""

import signal
import threading
import time

import pytest

from safe_external_env.core.clock import Clock, Signal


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
