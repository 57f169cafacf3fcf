import argparse
import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from examples import http_server

from .support import samplers
from .support.clock import Call
from .support.envs import eventually
from .support.samplers import needs_runner, rows, sampling

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.timeout(300)


def run(name, *arguments, succeeds=True):
    command = [sys.executable, EXAMPLES / name, *arguments]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=280)
    assert (process.returncode == 0) == succeeds, process.stdout
    return process.stdout


@pytest.mark.slow
@pytest.mark.every_version
def test_after_the_swap_the_driver_trains():
    assert "Iteration 3: mean return -" in run("before_and_after.py")


@pytest.mark.slow
def test_before_the_swap_it_does_not():
    output = run("before_and_after.py", "--before", succeeds=False)
    assert re.search("Too many concurrent episodes|`max_concurrent` argument has been deprecated", output)


@needs_runner
@pytest.mark.slow
def test_the_pendulum_survives_its_faults_and_ctrl_c(tmp_path):
    command = [sys.executable, EXAMPLES / "pendulum.py", "--faults", "--plot", tmp_path / "curve.png"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    reset = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 (a background job ignores it)
    with subprocess.Popen(command, preexec_fn=reset, **options) as process:
        try:
            next(line for line in process.stdout if "upright for" in line)
            os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
            output = process.communicate(timeout=100)[0]
        finally:
            process.kill()
    assert process.returncode == 0, output
    assert "Motor: off" in output
    assert re.search(r"[2-9] aborted, [1-9] reaped, 0 open", output), output
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


@needs_runner
@pytest.mark.slow
def test_self_play():
    assert re.search(r"2: \d+ games, \d+% lost by an illegal move", run("self_play.py", "--iterations", "2"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@needs_runner
@pytest.mark.slow
def test_the_http_server_trains_on_its_own_clients():
    output = run("http_server.py", "--port", str(free_port()), "--iterations", "8")
    assert re.search(r"8: return .* [1-9]\d* reaped", output)


@needs_runner
@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_the_http_server_trains_before_any_episode_has_ended(monkeypatch, capsys):
    def endless_client(port, finished):
        while not finished.wait(0.05):
            with contextlib.suppress(OSError):
                episode = http_server.post(port, "start_episode")
                while True:
                    http_server.post(port, "get_action", **episode, observation=[0])

    monkeypatch.setattr(http_server, "client", endless_client)
    http_server.train(argparse.Namespace(port=free_port(), clients=1, iterations=1))
    assert "1: no return yet; 0 ended" in capsys.readouterr().out


def post(env, path, body=b"{}", length=None):
    connection = http.client.HTTPConnection(*env.server.server_address, timeout=20)
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    try:
        connection.request("POST", path, body, {"Content-Length": str(length or len(body))})
        response = connection.getresponse()
        return response.status, json.load(response)
    finally:
        connection.close()


@pytest.mark.parametrize("sampler", samplers.ALL)
def test_the_http_server_refuses_bad_requests_and_reaps_a_client_that_vanishes(sampler):
    env = http_server.PolicyServer({"port": 0, "slots": 1, "idle_timeout": 2})
    with sampling(sampler, env, rollout_fragment_length=1, batch_mode="complete_episodes") as worker:
        sample = Call(worker.sample)
        env.listening.wait(20)
        status, episode = post(env, "/start_episode")
        assert (status, post(env, "/start_episode")[0]) == (200, 429)
        for path, body, says in [
            ("/get_action", {**episode, "observation": [1, 2]}, "Bad observation: expected shape (1,)"),
            ("/log_returns", {**episode, "reward": "high"}, "Bad reward"),
            ("/get_action", {"episode_id": "other", "observation": [0]}, "not found"),
            ("/get_action", episode, "observation"),
            ("/start_episode", {"timeout": 10**400}, ""),
            ("/get_action", b"{", "Expecting"),
            ("/get_action", b"[]", "mapping"),
        ]:
            status, reply = post(env, path, body)
            assert (status, says in reply["error"]) == (400, True), reply
        assert post(env, "/close")[0] == 404
        assert post(env, "/get_action", b"", length=http_server.MAX_BODY + 1)[0] == 413
        status, reply = post(env, "/get_action", {**episode, "observation": [0.5]})
        assert post(env, "/log_returns", {**episode, "reward": 2}) == (200, {})

        assert [row[:6] for row in rows(sample.result())] == [([0.5], reply["action"], 2, [0.5], False, True)]
        eventually(lambda: post(env, "/start_episode")[0] == 200)
    assert not env.is_alive()


@pytest.fixture
def server():
    with http_server.PolicyServer({"port": 0, "slots": 60, "idle_timeout": None}) as env:
        env.start()
        env.listening.wait(20)
        yield env


def test_the_http_server_serves_sixty_clients_that_connect_while_it_is_busy(server):
    busy, go = threading.Event(), threading.Event()
    server.server.service_actions = lambda: (busy.set(), go.wait(20))
    busy.wait(20)
    connections = [http.client.HTTPConnection(*server.server.server_address, timeout=5) for _ in range(60)]
    try:
        for connection in connections:
            connection.request("POST", "/start_episode", b"{}")
        go.set()
        assert [connection.getresponse().status for connection in connections] == [200] * 60
    finally:
        go.set()
        for connection in connections:
            connection.close()


def test_the_http_server_asks_for_the_length_of_a_chunked_body(server):
    def slowly():
        for part in (b'{"episode_id"', b":", b'"mine"}'):
            time.sleep(0.02)  # So that the answer is on its way first.
            yield part

    with contextlib.closing(http.client.HTTPConnection(*server.server.server_address, timeout=20)) as connection:
        connection.request("POST", "/start_episode", slowly())
        assert (connection.getresponse().status, server.episode_stats().started) == (411, 0)
