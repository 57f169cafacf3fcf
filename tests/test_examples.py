import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from .conformance.linear_policy import linear_snapshot
from .support.policies import needs
from .support.samplers import needs_ray, needs_runner
from .support.terminal import Terminal

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.timeout(300)


def run(name, *arguments, succeeds=True):
    command = [sys.executable, EXAMPLES / name, *arguments]
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=280)
    assert (process.returncode == 0) == succeeds, process.stdout
    return process.stdout


@pytest.mark.slow
@pytest.mark.every_version
@needs_ray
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


@needs("onnxruntime")
@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_the_javascript_client_plays_against_serve_with_the_same_token(tmp_path):
    snapshot = linear_snapshot(Box(-np.inf, np.inf, (4,), np.float32), Discrete(2))
    (tmp_path / "policy.onnx").write_bytes(snapshot.to_bytes())
    variables = {**os.environ, "SAFE_EXTERNAL_ENV_TOKEN": "the same at both ends"}
    serve = [sys.executable, "-m", "safe_external_env", "serve", str(tmp_path / "policy.onnx"), "--port", "0"]
    with contextlib.closing(Terminal(serve, EXAMPLES.parent, variables)) as server:
        client = ["node", "--experimental-websocket", "cartpole_client.mjs", server.wait_for(r"at (ws://\S+)")[1]]
        with contextlib.closing(Terminal(client, EXAMPLES, variables)) as game:
            game.wait_for(r"balanced for \d+ steps")
        with contextlib.closing(Terminal(client, EXAMPLES, {**variables, "SAFE_EXTERNAL_ENV_TOKEN": "x"})) as game:
            assert "token" in game.finish(code=1)
