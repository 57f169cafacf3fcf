"""A policy server on 127.0.0.1 that trains on its clients' episodes, and reaps those of clients that vanish.

    python examples/http_server.py [--clients 0 --port 9900]

Each request is a POST of JSON, such as:

    /start_episode  {}                                              -> {"episode_id": "..."}
    /get_action     {"episode_id": "...", "observation": [0.5]}     -> {"action": 1}
    /log_returns    {"episode_id": "...", "reward": 1, "info": {}}  -> {}
    /end_episode    {"episode_id": "...", "observation": [0.0]}     -> {}

There is no authentication: any program on this machine may connect.
"""

import argparse
import contextlib
import json
import random
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import ray
from gymnasium.spaces import Box, Discrete
from ray.rllib.algorithms.ppo import PPOConfig

from safe_external_env import ExternalEnvRunner, SafeExternalEnv, SafeExternalEnvError, TooManyEpisodesError

MAX_BODY = 64 * 1024


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=9900)
    parser.add_argument("--clients", type=int, default=6, help="how many unreliable clients to simulate")
    parser.add_argument("--iterations", type=int, default=10)
    return parser.parse_args()


class PolicyServer(SafeExternalEnv):
    def __init__(self, config):
        self.port = config["port"]
        self.server, self.listening = None, threading.Event()
        limits = {"max_concurrent": config.get("slots", 4), "idle_timeout": config.get("idle_timeout", 1.0)}
        super().__init__(Discrete(2), Box(-1, 1, (1,), np.float32), **limits)

    def run(self):
        # Bound here and not in __init__, so that only a copy that is sampled takes the port.
        with Listener(("127.0.0.1", self.port), Handler) as self.server:
            self.server.env = self
            self.listening.set()
            self.server.serve_forever(poll_interval=0.1)

    def close(self):
        if self.listening.is_set():
            self.server.shutdown()


class Listener(ThreadingHTTPServer):
    request_queue_size = 512  # With the default of 5, a burst of clients has its connections reset.


class Handler(BaseHTTPRequestHandler):
    timeout = 10  # A client that stalls in mid-request does not keep its thread.

    def do_POST(self):
        try:
            status, reply = self.dispatch()
        except TooManyEpisodesError:
            # Not the library's message, which lists other clients' ids.
            status, reply = 429, {"error": "Too many concurrent episodes. Try again shortly."}
        except (ValueError, TypeError, OverflowError, RecursionError) as error:  # Bad input, and bad JSON.
            status, reply = 400, {"error": str(error)}
        except SafeExternalEnvError as error:
            status, reply = 503, {"error": str(error)}
        body = json.dumps(reply).encode()
        with contextlib.suppress(OSError):  # The client is gone, and its episode will be reaped.
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
            if status in (411, 413):  # Closing with the body unread would reset the connection, and lose the reply.
                self.rfile.read(16 * MAX_BODY)

    def dispatch(self):
        if "Transfer-Encoding" in self.headers:
            return 411, {"error": "Send the body in one piece, with a Content-Length."}
        length, name = int(self.headers.get("Content-Length", 0)), self.path.removeprefix("/")
        if not 0 <= length <= MAX_BODY:
            return 413, {"error": f"The body must be 0 to {MAX_BODY} bytes."}
        arguments = json.loads(self.rfile.read(length) or "{}")
        if name not in ("start_episode", "get_action", "log_returns", "end_episode"):
            return 404, {"error": f"There is no {self.path}."}
        method = getattr(self.server.env, name)
        result = method(**arguments)
        if name == "start_episode":
            return 200, {"episode_id": result}
        return 200, {"action": result.tolist()} if name == "get_action" else {}

    def log_message(self, *args):
        pass


def post(port, name, **arguments):
    request = urllib.request.Request(f"http://127.0.0.1:{port}/{name}", json.dumps(arguments).encode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
        return json.load(response)


def client(port, finished):
    """Guesses the sign of a number, ten times an episode. One episode in thirty, it vanishes midway."""
    while not finished.is_set():
        try:
            episode = post(port, "start_episode")
            for turn in range(10):
                number = random.uniform(-1, 1)
                action = post(port, "get_action", **episode, observation=[number])["action"]
                if turn == 5 and random.random() < 1 / 30:
                    break
                post(port, "log_returns", **episode, reward=float(action == (number > 0)))
            else:
                post(port, "end_episode", **episode, observation=[0])
        except OSError:  # At the limit, or the server is not up.
            time.sleep(0.05)


def train(options):
    algorithm = (
        PPOConfig()
        .environment(PolicyServer, env_config={"port": options.port})
        .env_runners(env_runner_cls=ExternalEnvRunner, num_env_runners=0)
        .training(train_batch_size_per_learner=500, num_epochs=4, lr=1e-3)
        .build_algo()
    )
    finished = threading.Event()
    for _ in range(options.clients):
        threading.Thread(target=client, args=(options.port, finished), daemon=True).start()
    try:
        for iteration in range(1, options.iterations + 1):
            result = algorithm.train()["env_runners"]
            health, mean = result["external_env"], result.get("episode_return_mean", np.nan)
            score = "no return yet" if np.isnan(mean) else f"return {mean:.1f} of 10"
            print(
                f"{iteration:3}: {score}; {health['episodes_ended']:.0f} "
                f"ended, {health['episodes_reaped']:.0f} reaped, {health['starts_rejected']:.0f} turned away"
            )
    finally:
        finished.set()
        algorithm.stop()


def main():
    options = parse_options()
    ray.init(include_dashboard=False)
    train(options)


if __name__ == "__main__":
    main()
