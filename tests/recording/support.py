"""Drivers that record, and a comparison to the bit."""

import contextlib
import struct

import numpy as np

from safe_external_env import load_recording
from safe_external_env.core.clock import Clock
from testkit.envs import obs

from ..conformance.places import PLAY


class SetClock(Clock):
    """``FakeClock`` would wait for the recorder's thread, which keeps real time."""

    seconds = 0.0

    def now(self):
        return self.seconds


@contextlib.contextmanager
def recording(record, **options):
    """An env under ``play`` that the test drives. Its files are finished when the block ends."""
    with PLAY.open(record=record, **options) as site:
        yield site.driver


def drive(env, episode_id, steps, first=0):
    """Steps that tell their own number: it is the observation and the reward, and its last digit is the action."""
    for number in range(first, first + steps):
        env.log_action(episode_id, obs(number), number % 10)
        env.log_returns(episode_id, float(number))


def run_episode(env, steps, episode_id=None):
    episode_id = env.start_episode(episode_id)
    drive(env, episode_id, steps)
    env.end_episode(episode_id, obs(steps))


def steps_in(folder):
    return sum(map(len, load_recording(folder)))


def bits(value):
    """A form of ``value`` that equals another only if types, shapes and every bit do: NaN and -0.0 too."""
    if isinstance(value, dict):
        return {key: bits(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(bits, value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [bits(item) for item in value]
    if isinstance(value, np.ndarray):
        return (value.dtype.name, value.shape, value.tobytes())
    return ("float", struct.pack("<d", value)) if isinstance(value, float) else (type(value), value)


def stacked(values):
    """Values of one space, as a recording gives them: time first, and nested as they are."""
    first = values[0]
    if isinstance(first, dict):
        return {key: stacked([value[key] for value in values]) for key in first}
    if isinstance(first, tuple):
        return tuple(stacked(parts) for parts in zip(*values))
    return np.stack(values)
