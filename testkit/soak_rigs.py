"""The rigs of ``soaks``, each in a process of its own."""

import contextlib
import itertools
import json
import logging
import os
import random
import signal
import sys
import threading
import time
from collections import Counter

from safe_external_env import EnvClosedError, EpisodeClosedError, LinkError, PolicyClient, connect
from safe_external_env.process import shutdown

from .children import say
from .envs import Rig
from .policies import COMMANDS, MIXED
from .servers import PATIENCE, READING

MOST_STEPS = 3  # In an episode of ``busy_rig``.


def steady_rig(address, name, entry, mode, length):
    """The loop that the manual shows, until the server dismisses it. Any other error ends the process."""
    errors, hooks = Counter(), Counter()

    def drive(env):
        while True:
            try:
                with env.episode() as episode:
                    for _ in range(length):
                        episode.get_action(READING)
                        episode.log_returns(1)
                        time.sleep(0.001)
                    episode.end(READING)
            except EpisodeClosedError as error:
                errors["lost connection" if isinstance(error, ConnectionError) else str(error)] += 1

    def hook(report):
        hooks[report.episode_id] += 1

    logging.getLogger("safe_external_env").setLevel(logging.ERROR)
    options = {"inference_mode": mode, "name": name, "link_timeout": PATIENCE}
    if entry == "connect":
        stats = connect(Rig(drive, actions=COMMANDS, observations=MIXED, hook=hook), address, **options)
    else:
        with PolicyClient(address, on_episode_closed=hook, **options) as client, contextlib.suppress(LinkError):
            drive(client)
        stats = client.episode_stats()
    say(errors=errors, started=stats.started, hooks=[len(hooks), max(hooks.values())])


class Journal(logging.Handler):
    """A file of JSON lines, which is whole however the process ends. It also counts the client's connections."""

    def __init__(self, path):
        super().__init__()
        self.connections = 0
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def emit(self, record):
        if record.getMessage().startswith("Connected to the server"):
            self.connections += 1
        elif record.levelno >= logging.ERROR:
            self.write("error", text=self.format(record))

    def write(self, kind, **facts):
        os.write(self._file, f"{json.dumps({'kind': kind, **facts})}\n".encode())


class LastWords:
    """Passes for a second client, so that at a signal it is called once the real one has hung up."""

    def __init__(self, client, journal):
        self.hang_up = lambda patience: journal.write("stats", **vars(client.episode_stats()))


def rewards_of(episode_id, count):
    """Each step of the whole soak has a reward of its own."""
    return [(MOST_STEPS + 1) * int(episode_id) + t for t in range(count)]


def busy_rig(address, mode, link_timeout, number, threads, path):
    """Short episodes on many threads, with a hook that is sometimes slow.

    The first line of input stops them. After the second, it runs one more, which tells the server what was lost.
    """
    journal, stop, ids = Journal(path), threading.Event(), itertools.count((number + 1) * 10**7)
    logger = logging.getLogger("safe_external_env")
    logger.setLevel(logging.INFO)
    logger.addHandler(journal)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background inherits both as ignored.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

    def hook(report):
        chance = random.Random(report.episode_id)
        if chance.random() < 0.1:
            time.sleep(chance.uniform(0, 0.5 if chance.random() < 0.02 else 0.05))
        steps = int(report.total_reward // rewards_of(report.episode_id, 1)[0])
        journal.write("safe", id=report.episode_id, at=time.monotonic(), steps=steps)

    def run_episode(chance):
        connection, asked = journal.connections, time.monotonic()
        with client.episode(str(next(ids))) as episode:
            if connection == journal.connections:  # Otherwise it is not known which one has started the episode.
                journal.write("open", id=episode.id, connection=connection, asked=asked, at=time.monotonic())
            for reward in rewards_of(episode.id, chance.randint(1, MOST_STEPS)):
                episode.get_action(READING)
                episode.log_returns(reward)
            if chance.random() < 0.05:
                raise ZeroDivisionError
            episode.end(READING)

    def work(thread):
        chance = random.Random(f"{number} {thread}")
        with contextlib.suppress(EnvClosedError):  # After a signal.
            while not stop.is_set():
                with contextlib.suppress(EpisodeClosedError, ZeroDivisionError):
                    run_episode(chance)

    threading.excepthook = lambda raised: journal.write("error", text=repr(raised.exc_value))
    client = PolicyClient(address, mode, link_timeout=link_timeout, on_episode_closed=hook)
    shutdown.watch_client(LastWords(client, journal))
    with contextlib.suppress(KeyboardInterrupt), client:
        workers = [threading.Thread(target=work, args=(thread,), daemon=True) for thread in range(threads)]
        for worker in workers:
            worker.start()
        say(ready=True)
        sys.stdin.readline()
        stop.set()
        for worker in workers:
            worker.join()
        say(stopped=True)
        sys.stdin.readline()
        with client.episode(str(next(ids))) as episode:
            episode.end(None)
