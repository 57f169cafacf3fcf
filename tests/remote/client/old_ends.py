"""Programs that run with the library of release 0.2.0. So they cannot use the helpers that import its insides."""

import json
import sys
import threading

import safe_external_env
from safe_external_env import EpisodeClosedError, PolicyClient, PolicyServer
from safe_external_env.policies import Snapshot

from ...support.policies import COMMANDS, MIXED, SAMPLE

assert safe_external_env.__version__ == "0.2.0"


def say(**facts):
    print(json.dumps(facts), flush=True)


def client(address, mode, reading):
    """One episode of three steps for each line of input. After a line with text, it waits for another to end."""
    with PolicyClient(address, mode, link_timeout=30, on_episode_closed=lambda report: say(hook=report.outcome)) as own:
        for line in sys.stdin:
            try:
                with own.episode() as episode:
                    for t in range(3):
                        action = episode.get_action(reading)
                        episode.log_returns(t)
                    say(pump=len(action["pump"]))
                    if line.strip():
                        sys.stdin.readline()
                    episode.end(reading)
            except EpisodeClosedError:
                say(closed=True)


def server(port, mode, command):
    """Says what each step holds, until a line of input closes it."""
    env = PolicyServer(COMMANDS, MIXED, 1, port=port)
    sampler = env._safe_external_env.port
    sampler.publish(Snapshot.from_bytes(SAMPLE.read_bytes()) if mode == "local" else None, True)

    def sample():
        sampler.begin()
        threading.Thread(target=lambda: (sys.stdin.readline(), env.close()), daemon=True).start()
        while True:
            for step in sampler.take(sampler.clock.now() + 0.02):
                [(agent, turn)] = step.turns.items()
                say(reward=turn.reward, decided=step.decisions is not None, last=step.last)
                if step.needs_answer:
                    sampler.answer([step], [{agent: command}])

    sampler.run_to_end(sample)
