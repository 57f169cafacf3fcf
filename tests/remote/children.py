"""What the child processes of these tests do."""

import contextlib
import itertools
import logging
import random
import sys
import threading
import time
from collections import Counter

from safe_external_env import EpisodeClosedError, PolicyClient, connect

from ..support.envs import Rig
from ..support.policies import COMMANDS, MIXED
from .ends import READING, local_server, say

LONGEST = 3600  # No child outlives this, whatever becomes of its parent.


warnings = []
logging.getLogger("safe_external_env").addFilter(lambda record: warnings.append(record.getMessage()) or True)


def is_local(mode):
    return mode == "local" and not any("asked of the server" in warning for warning in warnings)


def serve(mode, port=0):
    with local_server(mode, port=port, on_step=lambda step: None) as server:
        say(port=server.port)
        time.sleep(LONGEST)


def drive(address, mode, link_timeout):
    """Step one episode beside an idle one, and begin again when they close."""

    def script(env):
        for _ in range(100):
            with contextlib.suppress(EpisodeClosedError), env.episode(), env.episode() as episode:
                episode.get_action(READING)
                say(started=True)
                for _ in range(100 * LONGEST):
                    episode.log_returns(1)
                    episode.get_action(READING)
                    time.sleep(0.01)

    def hook(report):
        say(hook=report.episode_id, outcome=report.outcome, error=type(report.error).__name__, at=time.monotonic())

    env = Rig(script, actions=COMMANDS, observations=MIXED, hook=hook)
    connect(env, address, inference_mode=mode, link_timeout=link_timeout)


def churn(address, mode, link_timeout, seed, episodes, threads):
    """Short episodes, in which each step has a reward of its own. Then, once told to, one more connection."""
    hooks, rewards, tickets = Counter(), itertools.count(seed * 2**32), itertools.count()
    made = [0] * threads

    def work(thread):
        chance = random.Random(f"{seed} {thread}")
        while next(tickets) < episodes:
            with contextlib.suppress(EpisodeClosedError, ZeroDivisionError), client.episode() as episode:
                for _ in range(chance.randrange(1, 4)):
                    episode.get_action(READING)
                    episode.log_returns(next(rewards))
                    made[thread] += 1
                if chance.random() < 0.05:
                    raise ZeroDivisionError
                episode.end(READING)

    with PolicyClient(
        address, mode, link_timeout=link_timeout, on_episode_closed=lambda report: hooks.update([report.episode_id])
    ) as client:
        workers = [threading.Thread(target=work, args=(thread,), daemon=True) for thread in range(threads)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(LONGEST)
        say(finished=True)
        sys.stdin.readline()
        with client.episode() as episode:
            episode.end(None)
    stats = client.episode_stats()
    say(made=sum(made), hooks=[len(hooks), max(hooks.values())], **vars(stats))


def turn_based(address, mode):
    """Two players take turns, each to name the card that it is shown. One is paid for the card, one for the next."""
    chance = random.Random(0)
    with PolicyClient(address, mode, link_timeout=60) as client, contextlib.suppress(EpisodeClosedError):
        for _ in range(100_000):
            with client.episode() as episode:
                for player in (0, 1, 0, 1):
                    card = chance.randrange(3)
                    action = episode.get_action({player: [card == n for n in range(3)]})[player]
                    episode.log_returns({player: float(action == (card + player) % 3)})
                episode.end({})


def cartpole(*arguments):
    from examples import cartpole_client

    sys.argv[1:] = arguments
    cartpole_client.make_safe = lambda report: say(steps=report.steps, local=is_local(arguments[-1]))
    with contextlib.redirect_stdout(sys.stderr):
        cartpole_client.main()


def ported(address):
    """As written for RLlib's client: it is never closed, and its thread outlives the main one."""

    def work():
        client = PolicyClient(address)
        episode = client.start_episode()
        started.set()
        threading.main_thread().join()
        client.update_policy_weights()
        for _ in range(5):
            client.get_action(episode, READING)
        client.end_episode(episode, READING)

    started = threading.Event()
    threading.Thread(target=work).start()
    started.wait()
