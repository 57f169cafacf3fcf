"""The examples' own drivers, on hardware that hangs, homes slowly or stays broken."""

import contextlib
import importlib
import threading

import pytest

from safe_external_env import play
from testkit.clock import Call
from testkit.envs import eventually, handle, lifecycle
from testkit.samplers import needs_runner

from .test_docs import ROOT

PATIENCE = 30


@pytest.fixture(params=["pendulum_rig", pytest.param("servo", marks=needs_runner)])
def example(request, monkeypatch):
    """Gives a new env of the example's, and the class of its device."""
    pytest.importorskip("loop_rate_limiters")
    monkeypatch.syspath_prepend(ROOT / "examples")
    module = importlib.import_module(request.param)
    return (module.Servo(None), module.Slide) if request.param == "servo" else (module.Pendulum(), module.Device)


@contextlib.contextmanager
def playing(env):
    call = Call(play, env, lambda observation: [0.5])
    try:
        yield
    finally:
        env.close()
        call.result()


@pytest.mark.parametrize("command", ["drive", "home"])
def test_a_command_that_hangs_neither_delays_the_stop_nor_has_the_last_word(example, monkeypatch, command):
    def hang(device, *arguments):
        original(device, *arguments)
        if not lifecycle(env).open:  # A busy machine had it reaped already, so its stop may have come first.
            return
        devices.append(device)
        released.wait(PATIENCE)
        original(device, *arguments)
        landed.set()

    (env, device_class), devices, released, landed = example, [], threading.Event(), threading.Event()
    original = getattr(device_class, command)
    monkeypatch.setattr(device_class, command, hang)
    with playing(env):
        eventually(lambda: devices)
        handle(env).lifecycle.hold_starts(True)
        if command == "home":
            handle(env).abort(None, None)
        eventually(lambda: not devices[0].on)
        assert not landed.is_set()
        released.set()
        eventually(lambda: env.episode_stats().waiting)
        assert landed.is_set() and not devices[0].on and not lifecycle(env).open


def test_a_fault_that_stays_switches_the_motor_on_ten_times(example, monkeypatch):
    def home_and_fail(device):
        home(device)
        devices.append(device)
        handle(env).abort(None, OSError("the encoder does not answer"))

    (env, device_class), devices = example, []
    home = device_class.home
    monkeypatch.setattr(device_class, "home", home_and_fail)
    with playing(env):
        eventually(lambda: env.episode_stats().paused and env.episode_stats().waiting)
        assert env.episode_stats().started == 10 and not devices[0].on
