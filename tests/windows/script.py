"""A user's program on Windows: ``script.py PLACE EVENT ADDRESS``. It moves a motor until the event ends it."""

import asyncio
import ctypes
import os
import signal
import sys
import threading
import time

from safe_external_env import PolicyClient, connect, play
from testkit.envs import Rig, obs

place, event, address = sys.argv[1:]
moving = threading.Event()


def say(text):
    os.write(1, f"{text}\n".encode())


def hook(report):
    time.sleep(0.1)  # A motor takes a moment to ramp down.
    say(f"hook {report.error!r}")


def drive(env):
    with env.episode() as episode:
        while True:
            episode.get_action(obs(0), timeout=0.02, fallback=0)
            moving.set()
            time.sleep(60 if place == "play, frozen driver" else 0.005)


async def drive_async(env):
    async with env.episode() as episode:
        await episode.get_action(obs(0))
        moving.set()
        await asyncio.sleep(60)


class AsyncRig(Rig):
    run = drive_async


def strike():
    """A console, too, delivers its events on a thread of their own."""
    moving.wait()
    time.sleep(0.2)  # Until the main thread is in its wait.
    if event == "closed console":
        from safe_external_env.process import signals

        signals._console._handler(2)  # What Windows calls. It ends the process as soon as this returns.
        os._exit(99)
    signal.raise_signal(getattr(signal, event))
    time.sleep(20)
    os._exit(98)


signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=strike, daemon=True).start()
if place in ("play", "play, frozen driver"):
    play(Rig(drive, hook=hook), lambda observation: 0)
elif place == "play, policy stuck in C":
    play(Rig(drive, hook=hook), lambda observation: ctypes.windll.kernel32.Sleep(60_000))
elif place == "play, asyncio":
    play(AsyncRig(hook=hook), lambda observation: 0)
elif place == "connect":
    connect(Rig(drive, hook=hook), address, inference_mode="remote")
elif place == "client":
    drive(PolicyClient(address, "remote", on_episode_closed=hook))
elif place == "waiting for an action":
    env = Rig(hook=hook)
    episode_id = env.start_episode()
    moving.set()
    env.get_action(episode_id, obs(0))
time.sleep(60)  # After SIGBREAK, play() and connect() return while the process is being ended.
