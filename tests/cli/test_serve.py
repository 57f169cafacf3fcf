"""The command serve, in a process that cannot import Ray.

Both policies have CartPole's spaces, and square the observation, so that a huge one gives NaN. ``always_right`` is
recurrent, so a step that one decided does not have the other's shape.
"""

import contextlib
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from safe_external_env import InvalidStepError, LinkError, PolicyClient, load_recording
from safe_external_env.remote import tokens
from testkit.envs import eventually
from testkit.policies import SAMPLE, needs

from .commands import ROOT, command, run, status_of

pytestmark = needs("onnxruntime")
LEFT, RIGHT = (Path(__file__).with_name(f"always_{side}.onnx") for side in ("left", "right"))
LEVEL = [0, 0, 0, 0]


@contextlib.contextmanager
def serving(path, *arguments, **variables):
    with command("serve", path, "--port", 0, *arguments, **variables) as process:
        line = process.stdout.readline()
        assert line.startswith("Serving ")
        process.address = line.split()[-1]
        yield process


def one_episode(client, steps=5):
    with client.episode() as episode:
        actions = [int(episode.get_action(LEVEL)) for _ in range(steps)]
        episode.end(LEVEL)
    return actions


def test_replacing_the_file_under_load_loses_no_request_and_changes_only_new_episodes(tmp_path, caplog):
    path, played, stop = tmp_path / "policy.onnx", {"local": [], "remote": []}, threading.Event()
    shutil.copy(LEFT, path)

    def drive(mode):
        while not stop.is_set():
            played[mode].append(tuple(one_episode(clients[mode])))

    def both_play(action):
        eventually(lambda: all(episodes[-1:] == [(action,) * 5] for episodes in played.values()))

    def refusals():
        return log.read_text().count("refused, and the earlier policy goes on")

    log = tmp_path / "log"  # To poll capfd would lose what is written during a read.
    with log.open("w") as stderr, serving(path, stderr=stderr) as server, contextlib.ExitStack() as stack:
        clients = {mode: stack.enter_context(PolicyClient(server.address, mode, name=mode)) for mode in played}
        long = {client: client.start_episode() for client in clients.values()}
        assert [client.get_action(episode, LEVEL) for client, episode in long.items()] == [0, 0]
        drivers = [threading.Thread(target=drive, args=(mode,)) for mode in played]
        for driver in drivers:
            driver.start()
            stack.callback(driver.join)
        stack.callback(stop.set)
        both_play(0)
        os.replace(shutil.copy(RIGHT, tmp_path / "new"), path)
        both_play(1)
        assert [client.get_action(episode, LEVEL) for client, episode in long.items()] == [0, 0]

        for bad in (LEFT.read_bytes()[:100], SAMPLE.read_bytes()):  # Half written, and with other spaces.
            before = refusals()
            path.write_bytes(bad)
            eventually(lambda before=before: refusals() > before)
            both_play(1)
        shutil.copy(LEFT, path)
        both_play(0)
        status = status_of(server.address)
    assert (status["trains"], status["weights_version"]) == (False, 2)
    assert [status["counts"][name] for name in ("aborted", "lost_steps", "rejected")] == [0, 0, 0]
    assert {name: rig["mode"] for name, rig in status["rigs"].items()} == {"local": "local", "remote": "remote"}
    assert [set(episodes) for episodes in played.values()] == [{(0,) * 5, (1,) * 5}] * 2
    assert "asked of the server" not in caplog.text


def test_one_clients_nan_ends_only_its_own_episode_and_the_steps_are_recorded(tmp_path):
    with serving(RIGHT, "--record", tmp_path, **{tokens.CLIENT: "secret"}) as server:
        with PolicyClient(server.address, "remote") as stranger:
            pytest.raises(LinkError, stranger.start_episode).match("token")
        with PolicyClient(server.address, "remote", token="secret", name="left") as client:
            with pytest.raises((InvalidStepError, ValueError), match="NaN"), client.episode() as episode:
                episode.get_action([1e38] * 4)
            assert one_episode(client) == [1] * 5
        server.terminate()
        server.wait(30)
    failed, whole = load_recording(tmp_path)
    assert (failed.outcome, whole.outcome, whole.rig, list(whole.actions)) == ("aborted", "ended", "left", [1] * 5)


def test_several_agents_can_share_the_policy():
    with serving(RIGHT, "--multi-agent") as server, PolicyClient(server.address, "remote") as client:
        assert client.get_action(client.start_episode(), {"x": LEVEL, "y": LEVEL}) == {"x": 1, "y": 1}


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_the_javascript_client_is_served_with_a_token_and_no_tls(monkeypatch):
    monkeypatch.setenv(tokens.CLIENT, "secret")
    with serving(LEFT, "--no-tls") as server:
        script = ["node", "--experimental-websocket", ROOT / "examples" / "cartpole_client.mjs", server.address]
        with subprocess.Popen(script, stdout=subprocess.PIPE, text=True) as client:
            try:
                lines = [client.stdout.readline() for _ in range(3)]
            finally:
                client.kill()
    assert all(line.startswith("balanced for") and 7 <= int(line.split()[2]) <= 12 for line in lines)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["missing.onnx"], "missing.onnx"),
        ([__file__], "test_serve.py"),
        ([LEFT, "--host", "0.0.0.0"], tokens.CLIENT),
        ([LEFT, "--port", "70000"], "port must be"),
        ([LEFT, "--record", __file__], "test_serve.py"),
    ],
)
def test_bad_input_gets_one_line_and_a_status_of_two(monkeypatch, arguments, says):
    monkeypatch.delenv(tokens.CLIENT, raising=False)
    status, out, err = run("serve", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and says in err
    assert (tokens.CLIENT in err) == (says == tokens.CLIENT)
