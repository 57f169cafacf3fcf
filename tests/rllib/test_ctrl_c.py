"""Ctrl-C at a random moment of ``sample()``, on RLlib's own two samplers."""

import contextlib
import random
import signal
import threading

import pytest

from safe_external_env import EpisodeClosedError
from safe_external_env.rllib.old_stack import stalls
from testkit import samplers
from testkit.envs import Rig, endless, eventually
from testkit.samplers import needs_face, rows, sampling


def persistent(env):
    while True:
        with contextlib.suppress(EpisodeClosedError):
            endless(env)


def interrupt(sample, chance):
    def strike(*arguments):
        raise KeyboardInterrupt

    main, previous = threading.get_ident(), signal.signal(signal.SIGUSR1, strike)
    done = threading.Event()

    def send():  # Again and again, since a finalizer or a broad `except` may swallow one.
        while not done.wait(chance.uniform(0, 0.01) if not struck else 1):
            struck.append(signal.pthread_kill(main, signal.SIGUSR1))

    struck, sender = [], threading.Thread(target=send)
    try:
        sender.start()
        while True:
            sample()
    except BaseException as error:  # A context manager of RLlib's may raise its own on the way out.
        if not struck and not isinstance(error, KeyboardInterrupt):
            raise
    finally:
        done.set()
        sender.join()
        signal.signal(signal.SIGUSR1, previous)


def interrupt_the_face(times):
    env, chance = Rig(persistent), random.Random(0)
    with sampling("face", env, rollout_fragment_length=8) as runner:
        runner.sample()
        for _ in range(times):
            interrupt(runner.sample, chance)
            for row in rows(runner.sample(force_reset=True)):
                assert (row.next_observation[0], row.reward) == (row.observation[0] + 1, 1)
    assert len(env.reports) == len(env.outcomes) == env.episode_stats().started


def interrupt_the_base_env(times, sampler="base_env"):
    """Returns how often RLlib could sample again."""
    chance, resumed = random.Random(0), 0
    while times:
        env = Rig(persistent)
        with sampling(sampler, env, rollout_fragment_length=8) as worker:
            worker.sample()
            while times:
                times -= 1
                interrupt(worker.sample, chance)
                try:
                    worker.sample()
                    resumed += 1
                except StopIteration:
                    eventually(lambda: not env.is_alive())  # noqa: B023 (called at once)
                    break
        assert len(env.reports) == env.episode_stats().started
    return resumed


@needs_face
def test_the_face_samples_again():
    interrupt_the_face(30)


@pytest.mark.parametrize("sampler", samplers.BASE_ENVS)
def test_the_base_env_samples_again_or_lets_its_driver_go(sampler, monkeypatch):
    monkeypatch.setattr(stalls, "LOOK_EVERY", 0.005)
    interrupt_the_base_env(5, sampler)
