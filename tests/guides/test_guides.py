"""Each page of docs/guides/, from start to end, with its own files and commands and with smaller sizes."""

import contextlib
import json
import re
import shutil
import signal

import pytest

from safe_external_env import load_recording
from testkit.envs import eventually
from testkit.samplers import needs_runner
from testkit.terminal import PATIENCE

from ..test_docs import ROOT
from .reader import Reader

pytestmark = [needs_runner, pytest.mark.slow, pytest.mark.timeout(900)]

SMALL_UPDATES = {".build_algo()": ".training(num_epochs=1).build_algo()"}


@pytest.fixture
def reader(tmp_path):
    with contextlib.closing(Reader(tmp_path)) as reader:
        yield reader


def returns(output):
    return [float(number) for number in re.findall(r"^(-?\d+\.\d+)\b", output, re.MULTILINE)]


def test_swap(reader):
    reader.open("swap", {"range(10)": "range(2)", **SMALL_UPDATES})
    [mean] = returns(reader.run("python thermostat.py"))
    assert mean < 0

    client = reader.start("python client.py")
    means = returns(reader.run("python server.py"))
    assert len(means) == 2 and min(means) > 8
    # The dismissal finds the client in an episode, or starting one. Either error is a ConnectionError.
    assert re.search(r"(LinkLost|Dismissed)Error: .*dismissed its clients", client.finish(code=1))
    assert reader.commands_left() == set()


def test_one_machine(reader):
    reader.open("one-machine", {"episodes=10": "episodes=3", "range(10)": "range(1)", **SMALL_UPDATES})
    assert "ended=3" in reader.run("python demonstrate.py")
    assert reader.run("safe-external-env show demonstrations").count("ended") >= 3
    assert len(returns(reader.run("python train.py"))) == 1
    assert "ended=3" in reader.run("python deploy.py")

    reader.run("python filtered.py")
    episodes = list(load_recording(reader.folder / "filtered"))
    assert [episode.training_enabled for episode in episodes] == [False, True, True]
    assert all(abs(episode.actions).max() <= 0.5 for episode in episodes)
    assert all(abs(episode.observations[-1, 0]) < 0.2 for episode in episodes), "it does not do what the PID did"
    assert reader.commands_left() == set()


def test_own_computer_and_then_overnight(reader):
    for file in (ROOT / "examples").glob("pendulum*.py"):
        shutil.copy(file, reader.folder)
    reader.open("own-computer", {"range(20)": "range(1)"})
    reader.open("overnight", {"% 10": "% 1"})
    make_token = 'python -c "import secrets; print(secrets.token_urlsafe())"'
    reader.export("export SAFE_EXTERNAL_ENV_TOKEN=THAT_TOKEN", reader.run(make_token).strip())

    # One rig outlasts all three trainers.
    rig = reader.start("python rig.py ws://trainer:9900 left")
    assert len(returns(reader.run("python trainer.py"))) == 1
    assert "The deployed policy stayed upright" in reader.run("python pendulum.py --play pendulum.onnx")

    reader.export("export SAFE_EXTERNAL_ENV_OPERATOR_TOKEN=ANOTHER_TOKEN", reader.run(make_token).strip())
    night = reader.start("python night.py")
    first_save = night.wait_for(r"Saved (\S+)")[1]
    watch = "safe-external-env status ws://trainer:9900 --watch"
    reader.start(watch).wait_for("left")

    def paused_rigs():
        status = json.loads(reader.run(watch, {"--watch": "--json"}))
        return [rig["name"] for rig in status["rigs"] if rig["paused"]]

    reader.run("safe-external-env pause ws://trainer:9900 left --abort")
    assert paused_rigs() == ["left"]
    reader.run("safe-external-env resume ws://trainer:9900 left")
    assert paused_rigs() == []
    night.wait_for(r"(?s)Saved .*Saved ")
    night.send(signal.SIGKILL)

    save = {"20270114-020500-return480": first_save}
    night = reader.start("python night.py saves/20270114-020500-return480", save)
    night.wait_for(f"(?s)Resumed from {first_save} at iteration 1\n.*Saved \\S+-rollback\n.*Saved ")
    night.send(signal.SIGKILL)
    rig.send(signal.SIGTERM)
    rig.finish(code=-signal.SIGTERM)

    aborted = next(episode for episode in load_recording(reader.folder / "runs") if episode.outcome == "aborted")
    assert re.search("left +aborted", reader.run("safe-external-env show runs --failed"))
    reader.run("safe-external-env show runs --at 03:12 --plot crash.png", {"03:12": aborted.began.isoformat()})
    assert (reader.folder / "crash.png").read_bytes().startswith(b"\x89PNG")
    assert aborted.reason in reader.run("python aborts.py")

    policy = reader.folder / "pendulum.onnx"
    policy.unlink()
    [export] = [command for command in reader.commands if "export_policy" in command]
    reader.run(export, save)
    assert policy.exists()
    assert reader.commands_left() == set()


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_service(reader):
    reader.open("service", {"range(10)": "range(3)"})
    shop = reader.start("python shop.py")
    assert len(returns(reader.run("python trainer.py"))) == 3

    before = len(shop.lines)
    server = reader.start("safe-external-env serve offers.onnx --port 9900")
    eventually(lambda: len(shop.lines) > before + 250 or server.process.poll() is not None, patience=PATIENCE)
    assert shop.lines[-200:].count("bought\n") > 140, "the late rewards taught it nothing"
    assert "offer 1" in reader.run("node --experimental-websocket visit.mjs")
    assert reader.commands_left() == set()
