"""Two long trials of the connection. The tests run them small, and the benchmark ``connection_soak`` at full size."""

import contextlib
import itertools
import json
import random
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from safe_external_env.core.turns import SOLO

from .children import ChildProcess
from .envs import eventually
from .proxy import Proxy
from .servers import PATIENCE, local_server, reserved_port
from .soak_rigs import rewards_of

STEADY_RIGS = {
    "a": ("connect", "local", 2),
    "b": ("connect", "remote", 10**6),
    "c": ("PolicyClient", "remote", 2),
    "d": ("PolicyClient", "local", 10**6),
}
BUSY_RIGS = ("local", "local", "remote")
LIMIT, LINK_TIMEOUT, THREADS = 48, 1.0, 24
LONG_PATIENCE = 10 * PATIENCE  # A full soak may have the lowest priority on a busy machine.


class SoakRig(ChildProcess):
    module = "testkit.soak_rigs"


def restarts(times, seed=0):
    """The trainer stops cleanly under four rigs, and comes back. No rig may end until it is dismissed."""
    chance = random.Random(seed)

    def all_have_stepped(server):
        assert [rig.process.poll() for rig in rigs] == [None] * len(rigs), "a rig has ended"
        return {step.episode.rig for step in list(server.steps)} == set(STEADY_RIGS)

    with contextlib.ExitStack() as stack:
        port = stack.enter_context(reserved_port())
        rigs = [
            stack.enter_context(SoakRig("steady_rig", f"127.0.0.1:{port}", name, *kind))
            for name, kind in STEADY_RIGS.items()
        ]
        for left in range(times, -1, -1):
            with local_server(port=port, max_concurrent=4, on_limit="wait", dismiss_clients=not left) as server:
                eventually(lambda server=server: all_have_stepped(server), LONG_PATIENCE)
                time.sleep(chance.uniform(0, 0.03))
        told = dict(zip(STEADY_RIGS, [rig.hear(LONG_PATIENCE) for rig in rigs]))
        assert [rig.process.wait(LONG_PATIENCE) for rig in rigs] == [0] * len(rigs)

    for own in told.values():
        assert set(own["errors"]) <= {"lost connection"}, own
        assert own["hooks"] == [own["started"], 1], own
    assert told["b"]["errors"]["lost connection"] >= times <= told["d"]["errors"]["lost connection"]
    return {name: {"episodes": own["started"], **own["errors"]} for name, own in told.items()}


class Trainer:
    """A server that can be restarted on its port, and what all its lives have seen."""

    def __init__(self, port):
        self.rewards, self.finished_lives, self.most_open = [], [], 0
        self._port, self._life = port, contextlib.ExitStack()

    def start(self):
        options = {"port": self._port, "max_concurrent": LIMIT, "on_limit": "wait"}
        self.server = self._life.enter_context(local_server(on_step=self._count, **options))

    def stop(self):
        self._life.close()
        if self.server not in self.finished_lives:
            self.finished_lives.append(self.server)

    @property
    def started(self):
        return sum(server.episode_stats().started for server in {*self.finished_lives, self.server})

    def _count(self, step):
        turn = step.turns[SOLO]
        if not (turn.first or turn.padding):
            self.rewards.append(turn.reward)
        stats = self.server.episode_stats()
        self.most_open = max(self.most_open, stats.open)
        assert stats.started == stats.open + stats.ended + stats.aborted


def faults(episodes, seed=0, faultiness=1, upset_every=None):
    """Three clients drive episodes through a proxy that delays, stalls and cuts.

    Args:
        upset_every: After so many episodes, a client gets a signal and is replaced, or the trainer restarts.
    """
    chances = {"jitter": 1e-2 * faultiness, "stall": 5e-4 * faultiness, "cut": 2e-3 * faultiness}
    upsets, done, journals = itertools.cycle(["SIGTERM", "restart", "SIGINT", "SIGHUP", "restart"]), Counter(), []

    def start_rig(mode):
        journals.append(folder / f"{len(journals)}.jsonl")
        arguments = (proxy.address, mode, LINK_TIMEOUT, 1000 * seed + len(journals), THREADS, str(journals[-1]))
        rig = stack.enter_context(SoakRig("busy_rig", *arguments))
        rig.hear(LONG_PATIENCE)
        return rig

    def wait_for_episodes(count):
        while (before := trainer.started) < count:
            eventually(lambda: time.sleep(0.05) or trainer.started > before, LONG_PATIENCE)

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        port = stack.enter_context(reserved_port())
        trainer = Trainer(port)
        trainer.start()
        stack.callback(trainer.stop)
        proxy = stack.enter_context(Proxy(port, seed=seed, stall_for=LINK_TIMEOUT, **chances))
        rigs = [start_rig(mode) for mode in BUSY_RIGS]
        for count in range(upset_every, episodes, upset_every) if upset_every else ():
            wait_for_episodes(count)
            upset, index = next(upsets), sum(done.values()) % len(rigs)
            done[upset] += 1
            if upset == "restart":
                trainer.stop()
                trainer.start()
            else:
                rigs[index].signal(upset)
                rigs[index].process.wait(LONG_PATIENCE)
                rigs[index] = start_rig(BUSY_RIGS[index])
        wait_for_episodes(episodes)
        # Until rigs are known to have moved together, the check of the limit could not fail. A busy machine takes long.
        while _most_moving(map(_read, journals))[0] <= THREADS:
            wait_for_episodes(trainer.started + 100)

        for rig in rigs:
            rig.tell()
        for rig in rigs:
            rig.hear(LONG_PATIENCE)
        proxy.chances = {}
        time.sleep(2.5 * LINK_TIMEOUT)  # The last stall passes.
        for rig in rigs:
            rig.tell()
        assert [rig.process.wait(LONG_PATIENCE) for rig in rigs] == [0] * len(rigs)
        eventually(lambda: not trainer.server.episode_stats().open)
        trainer.stop()
        result = _check(trainer, [_read(path) for path in journals], exact=not upset_every)
    return {**result, "faults": proxy.faults, "upsets": dict(done)}


def _read(path):
    journal = defaultdict(list)
    for line in path.read_text().split("\n")[:-1]:  # A living rig may be in the middle of a line.
        facts = json.loads(line)
        journal[facts["kind"]].append(facts)
    return journal


def _check(trainer, journals, exact):
    """With ``exact``, every client has lived to tell the one server of its losses, so that server's count is exact."""
    arrived, counts = set(trainer.rewards), Counter()
    assert len(arrived) == len(trainer.rewards), "a step came twice"
    for journal in journals:
        assert not journal["error"], journal["error"]
        stats, hooks = journal["stats"][-1], Counter(safe["id"] for safe in journal["safe"])
        assert len(hooks) == stats["started"] == stats["ended"] + stats["aborted"], (len(hooks), stats)
        assert set(hooks.values()) <= {1}, "a hook ran twice"
        made = {reward for safe in journal["safe"] for reward in rewards_of(safe["id"], safe["steps"])}
        assert len(made - arrived) <= stats["lost_steps"], (len(made - arrived), stats)
        counts.update(episodes=len(hooks), steps=len(made), arrived=len(made & arrived))
        counts.update(counted_by_clients=stats["lost_steps"])
    assert counts["arrived"] == len(arrived), "a step came that no client made"

    for server in trainer.finished_lives:
        assert len(server.reports) == server.episode_stats().started
        counts.update(counted_by_servers=server.episode_stats().lost_steps)
    if exact:
        assert counts["arrived"] + counts["counted_by_servers"] == counts["steps"], counts
        assert counts["counted_by_clients"] >= counts["counted_by_servers"], counts

    most_moving, checked = _most_moving(journals)
    assert trainer.most_open <= LIMIT and most_moving <= LIMIT, (trainer.most_open, most_moving)
    return {**counts, "most open on the server": trainer.most_open, "most moving": most_moving, "timed": checked}


def _most_moving(journals):
    """The most episodes that were at once between their start and their hook's return, while connected.

    A connection is known to have been whole until the last start that it served was asked for.
    """
    changes = []
    for journal in journals:
        safe_at, whole_until = {safe["id"]: safe["at"] for safe in journal["safe"]}, defaultdict(float)
        for opened in journal["open"]:
            whole_until[opened["connection"]] = max(whole_until[opened["connection"]], opened["asked"])
        for opened in journal["open"]:
            until = min(safe_at.get(opened["id"], 0), whole_until[opened["connection"]])
            if opened["at"] < until:
                changes += [(opened["at"], 1), (until, -1)]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0), len(changes) // 2
