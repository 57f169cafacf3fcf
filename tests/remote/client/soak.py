"""Three clients, through a proxy that delays, stalls and cuts. The server's port must account for every step.

python -m tests.remote.client.soak 100000
"""

import contextlib
import sys
import time

from safe_external_env.core.turns import SOLO

from ...support.envs import eventually
from ..ends import Child, local_server
from ..proxy import Proxy

LIMIT, LINK_TIMEOUT, THREADS = 48, 1.0, 24
CLIENTS = ("local", "local", "remote")


def soak(episodes, seed, faultiness=1):
    rewards, most_open, unbalanced = [], [0], []

    def on_step(step):
        turn, stats = step.turns[SOLO], server.episode_stats()
        if not (turn.first or turn.padding):
            rewards.append(turn.reward)
        most_open[0] = max(most_open[0], stats.open)
        if stats.started != stats.open + stats.ended + stats.aborted:
            unbalanced.append(stats)

    chances = {"jitter": 1e-2 * faultiness, "stall": 5e-4 * faultiness, "cut": 2e-3 * faultiness}
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(local_server(on_step=on_step, max_concurrent=LIMIT, on_limit="wait"))
        proxy = stack.enter_context(Proxy(server.port, seed=seed, stall_for=LINK_TIMEOUT, **chances))
        share = -(-episodes // len(CLIENTS))
        clients = [
            stack.enter_context(Child("churn", proxy.address, mode, LINK_TIMEOUT, 3 * seed + number, share, THREADS))
            for number, mode in enumerate(CLIENTS)
        ]
        for client in clients:
            client.hear(100 + episodes / 50)
        proxy.chances = {}
        time.sleep(2.5 * LINK_TIMEOUT)  # The last stall passes.
        for client in clients:
            client.process.stdin.close()
        told = [client.hear() for client in clients]
        eventually(lambda: not server.episode_stats().open)
    stats, made = server.episode_stats(), sum(own["made"] for own in told)

    assert most_open[0] == LIMIT and not unbalanced and len(server.reports) == stats.started
    assert len(rewards) == len(set(rewards)), "a step came twice"
    assert len(rewards) + stats.lost_steps == made, (len(rewards), stats.lost_steps, made)
    assert sum(own["lost_steps"] for own in told) >= stats.lost_steps
    for own in told:
        assert own["hooks"] == [own["started"], 1] and own["started"] == own["ended"] + own["aborted"] == share + 1
    counts = {"episodes": sum(own["started"] for own in told), "steps": made, "arrived": len(rewards)}
    return {**counts, "lost": stats.lost_steps, "faults": proxy.faults}


if __name__ == "__main__":
    print(soak(int(sys.argv[1]), seed=1))
