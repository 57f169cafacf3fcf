"""What the child processes of these tests do."""

import asyncio
import contextlib
import ctypes
import logging
import os
import random
import signal
import sys
import threading
import time

from safe_external_env import EpisodeClosedError, PolicyClient, connect
from testkit.children import say
from testkit.envs import Rig, obs
from testkit.policies import COMMANDS, MIXED
from testkit.servers import PATIENCE, READING, Server, local_server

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


def worker_after_main(address):
    """The client is built on the main thread, which ends while another still uses it."""

    def work():
        threading.main_thread().join()
        say(actions=[int(client.get_action(episode, obs(t))) for t in range(5)])

    client = PolicyClient(address, "remote", link_timeout=PATIENCE, on_episode_closed=say_hook)
    episode = client.start_episode()
    threading.Thread(target=work).start()


def say_hook(report):
    say(hook=report.outcome, error=str(report.error))


def terminated_in_mid_episode(address, steps):
    """The signal comes while most steps are still on their way."""

    def script(env):
        with env.episode() as episode:
            for t in range(steps):
                episode.get_action(READING)
                episode.log_returns(t)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(LONGEST)

    connect(Rig(script, actions=COMMANDS, observations=MIXED), address, link_timeout=PATIENCE)


def forks(address, connected):
    """Say what each call does in a forked child, and then go on in the parent."""
    client = PolicyClient(address, "local", link_timeout=PATIENCE, on_episode_closed=say_hook)
    episode = client.start_episode() if connected else "none"

    async def start_as_a_task():
        async with client.episode():
            pass

    calls = {
        "start_episode": client.start_episode,
        "episode": lambda: client.episode().__enter__(),
        "async episode": lambda: asyncio.run(start_as_a_task()),
        "get_action": lambda: client.get_action(episode, obs(1)),
        "update_policy_weights": client.update_policy_weights,
    }
    if not (child := os.fork()):
        signal.alarm(PATIENCE)
        errors = {}
        for name, call in calls.items():
            try:
                call()
            except Exception as error:
                errors[name] = type(error).__name__
        client.close()
        say(**errors)
        return  # The usual way out, with its exit handlers.
    say(status=os.waitpid(child, 0)[1])
    say(action=int(client.get_action(episode if connected else client.start_episode(), obs(7))))


def forks_a_helper(fate):
    """The helper outlives its server, until a line of input comes."""
    server = Server()
    server.start()
    if not os.fork():
        say(port=server.port)
        sys.stdin.readline()
        os._exit(0)
    if fate == "closed":
        server.close()
    os._exit(0)


def holds_the_gil(address, link_timeout):
    with PolicyClient(address, "remote", link_timeout=link_timeout) as client:
        episode = client.start_episode()
        ctypes.PyDLL(None).usleep(int(2e6 * link_timeout))
        try:
            while True:
                client.get_action(episode, obs(1))
        except ConnectionError as error:
            say(error=str(error))
