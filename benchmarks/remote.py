"""A driver in another process, beside RLlib's own client and server, which need Ray 2.38.

python -m benchmarks.remote --old-python PYTHON_WITH_RAY_2_38 [actions] [tls] [delay] [clients]

Each server samples PPO's default model for CartPole's spaces, and never updates it.
"""

import argparse
import asyncio
import contextlib
import json
import resource
import signal
import socket
import statistics
import subprocess
import sys
import time

import numpy as np
from gymnasium import spaces

from testkit.proxy import Proxy

ACTIONS, OBSERVATIONS = spaces.Discrete(2), spaces.Box(-10, 10, (4,), np.float32)
READING = np.zeros(4, np.float32)
EPISODE = 200
TOKEN = "a token for the benchmark"
LONGEST = 900  # No child outlives this.


def say(value):
    print("=", json.dumps(value), flush=True)


def orders():
    return map(json.loads, sys.stdin)


# The children


def our_server(port, token=None):
    from safe_external_env import PolicyServer
    from testkit import samplers

    server, sampler = PolicyServer(ACTIONS, OBSERVATIONS, port=port, token=token), samplers.CONCURRENT[-1]
    with samplers.sampling(sampler, server, hidden=None, train_batch_size=4000, rollout_fragment_length=1000) as worker:
        say("ready")
        while True:
            worker.sample()
            worker.get_metrics()


def rllibs_server(port):
    import ray
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env.policy_server_input import PolicyServerInput

    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100_000_000)
    config = (
        PPOConfig()
        .environment(env=None, action_space=ACTIONS, observation_space=OBSERVATIONS)
        .offline_data(input_=lambda context: PolicyServerInput(context, "127.0.0.1", port))
        .env_runners(num_env_runners=0, enable_connectors=False, rollout_fragment_length=1000)
        .evaluation(off_policy_estimation_methods={})
    )
    worker = config.build().env_runner
    ray.shutdown()  # Its idle processes would only add noise.
    say("ready")
    while True:
        worker.sample()


def client(whose, token=None):
    """For each order, so many steps, as fast as they go or at a rate."""
    if whose == "ours":
        sys.modules.update(ray=None, torch=None)
        from safe_external_env import PolicyClient
    else:
        from ray.rllib.env.policy_client import PolicyClient
    clients = {}
    say("ready")
    for port, mode, steps, length, rate in orders():
        if (port, mode) not in clients:
            clients[port, mode] = PolicyClient(f"http://127.0.0.1:{port}", mode, **({"token": token} if token else {}))
        own, waits, stepping, late = clients[port, mode], [], 0.0, 0
        began = time.perf_counter()
        for _ in range(steps // length):
            episode = own.start_episode()
            first = time.perf_counter()
            for tick in range(length):
                if rate:
                    time.sleep(max(first + tick / rate - time.perf_counter(), 0))
                asked = time.perf_counter()
                own.get_action(episode, READING)
                waits.append(time.perf_counter() - asked)
                late += bool(rate) and waits[-1] > 1 / rate
                own.log_returns(episode, 1.0)
            stepping += time.perf_counter() - first
            own.end_episode(episode, READING)
        step = (time.perf_counter() - began) / steps
        p50, p99 = np.percentile(waits, [50, 99])
        say({"p50": p50, "p99": p99, "mean": np.mean(waits), "step": step, "rate": steps / stepping, "late": late})


def crowd(port, size):
    """Many connections, each asking for its next action as soon as it has the last."""
    sys.modules.update(ray=None, torch=None)
    from safe_external_env.remote.client.dialer import Dialer

    counts = [0] * size

    async def join(number):
        connection = await Dialer(f"127.0.0.1:{port}", None, None, 20).dial({})

        def go_on(reply=None):
            if reply is not None and reply["type"] == "ok":
                return
            assert reply is None or reply["type"] == "action", reply
            episode, tick = divmod(counts[number], 10)
            step = {"episode": str(episode), "observation": READING, "reward": 1.0}
            if tick == 0:
                if episode:
                    connection.send({**step, "type": "end", "episode": str(episode - 1)})
                connection.send({"type": "start", "episode": str(episode)})
            connection.send({**step, "type": "get_action"})
            counts[number] += 1

        connection.deliver_to(go_on)
        return go_on

    async def main():
        for go_on in [await join(number) for number in range(size)]:
            go_on()
        say("ready")
        while await asyncio.to_thread(sys.stdin.readline):
            say([sum(counts), min(counts)])

    asyncio.run(main())


# The parent


@contextlib.contextmanager
def child(python, function, *arguments):
    command = [python, "-m", "benchmarks.remote", "--child", json.dumps([function.__name__, *arguments])]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    quiet = {} if python == sys.executable else {"stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes, **quiet) as process:
        try:
            yield process
        finally:
            process.kill()


def hear(process, *order):
    if order:
        print(json.dumps(order), file=process.stdin, flush=True)
    for line in process.stdout:
        if line.startswith("= "):
            return json.loads(line[2:])
    raise RuntimeError(f"This ended with {process.wait()}; run it to see why: {process.args}")


def free_port(stack):
    """Held but not listened at, so that only our own server can take it."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def verdict(ratio, target):
    return f"ratio {ratio:.3f}, target {target:.3g}: {'met' if ratio <= target else 'MISSED'}"


def actions(port, old_python, rounds):
    with contextlib.ExitStack() as stack:
        their_port, old_port = free_port(stack), free_port(stack)
        children = [
            stack.enter_context(child(*arguments))
            for arguments in [
                (sys.executable, client, "ours"),
                (old_python, client, "RLlib's"),
                (old_python, rllibs_server, their_port),
                (old_python, our_server, old_port),
            ]
        ]
        for each in children:
            hear(each)
        ours, theirs = children[:2]
        contenders = {
            "RLlib's, remote": (theirs, their_port, "remote", EPISODE),
            "ours, remote": (ours, port, "remote", 5 * EPISODE),
            "ours, remote, with the server on Ray 2.38": (ours, old_port, "remote", 2 * EPISODE),
            "RLlib's, local": (theirs, their_port, "local", 5 * EPISODE),
            "ours, local": (ours, port, "local", 20 * EPISODE),
        }
        results = {name: [] for name in contenders}
        for _ in range(rounds + 1):
            for name, (process, *order) in contenders.items():
                results[name].append(hear(process, *order, EPISODE, 0))
                time.sleep(0.2)  # The server finishes with what was sent in the background.
    for name, own in results.items():
        figures = {
            key: 1e6 * statistics.median(each[key] for each in own[1:]) for key in ("p50", "p99", "mean", "step")
        }
        print(f"{name}: get_action", ", ".join(f"{key} {value:.0f} us" for key, value in figures.items()))
    for mode, target in (("remote", 1 / 3), ("local", 1 / 10)):
        pairs = list(zip(results[f"ours, {mode}"], results[f"RLlib's, {mode}"]))[1:]
        p50, mean, step = (statistics.median(a[key] / b[key] for a, b in pairs) for key in ("p50", "mean", "step"))
        print(f"A {mode} action, at p50: {verdict(p50, target)}; mean {mean:.3f}; a whole step {step:.3f}", flush=True)


def tls(port, rounds):
    """The two take turns in short runs, so that whatever else the machine does slows both alike."""
    with contextlib.ExitStack() as stack:
        keyed_port = free_port(stack)
        roles = [(our_server, keyed_port, TOKEN), (client, "ours"), (client, "ours", TOKEN)]
        _, plain, keyed = children = [stack.enter_context(child(sys.executable, *role)) for role in roles]
        for each in children:
            hear(each)
        order = ("remote", EPISODE, EPISODE, 0)
        pairs = [(hear(plain, port, *order), hear(keyed, keyed_port, *order)) for _ in range(10 * rounds + 1)][1:]
    without, with_tls = (1e6 * statistics.median(own["p50"] for own in column) for column in zip(*pairs))
    ratio = statistics.median(keyed["p50"] / plain["p50"] for plain, keyed in pairs)
    print(f"A remote action, at p50: {with_tls:.0f} us with a token, {without:.0f} us plain; {verdict(ratio, 1.2)}")


def delay(port):
    with Proxy(port, delay=0.01) as proxy, child(sys.executable, client, "ours") as ours:
        hear(ours)
        through = int(proxy.address.rpartition(":")[2])
        for mode, steps in (("remote", 50), ("local", 5000)):
            own = hear(ours, through, mode, steps, min(steps, 1000), 500)
            print(
                f"With 20 ms added to the round trip, {mode} at 500 Hz: {own['rate']:.1f} Hz; p50 "
                f"{1e6 * own['p50']:.0f} us, p99 {1e6 * own['p99']:.0f} us; {own['late']} of {steps} took over a tick",
                flush=True,
            )


def clients(port, server, seconds):
    import psutil

    process, costs = psutil.Process(server.pid), {}
    for size in (200, 2000):
        with child(sys.executable, crowd, port, size) as many:
            hear(many)
            time.sleep(seconds / 4)
            (before, _), used, memory = hear(many, "count"), sum(process.cpu_times()[:2]), []
            for _ in range(5):
                time.sleep(seconds / 5)
                memory.append(round(process.memory_info().rss / 1e6))
            steps, fewest = hear(many, "count")
            costs[size] = (sum(process.cpu_times()[:2]) - used) / (steps - before)
        print(
            f"{size} clients: {steps - before} steps at {1e6 * costs[size]:.0f} us of the server's CPU time each; "
            f"the least served had {fewest}; resident MB {memory}",
            flush=True,
        )
    print(f"A step among 2,000 clients, against 200: {verdict(costs[2000] / costs[200], 2)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["actions", "tls", "delay", "clients"])
    parser.add_argument("--old-python", help="the Python of an environment with Ray 2.38 and this package")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=20, help="for each number of clients")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        name, *arguments = json.loads(options.child)
        signal.alarm(LONGEST)
        return globals()[name](*arguments)
    if "actions" in options.parts and not options.old_python:
        parser.error("actions needs --old-python")

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
    with contextlib.ExitStack() as stack:
        port = free_port(stack)
        server = stack.enter_context(child(sys.executable, our_server, port))
        hear(server)
        if "actions" in options.parts:
            actions(port, options.old_python, options.rounds)
        if "tls" in options.parts:
            tls(port, options.rounds)
        if "delay" in options.parts:
            delay(port)
        if "clients" in options.parts:
            clients(port, server, options.seconds)


if __name__ == "__main__":
    main()
