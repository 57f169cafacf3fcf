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

from ..test_docs import ROOT, page_of_release
from .reader import Reader, files_of, guide

pytestmark = [needs_runner, pytest.mark.slow, pytest.mark.timeout(900)]

MAKE_TOKEN = 'python -c "import secrets; print(secrets.token_urlsafe())"'
SMALL_UPDATES = {".build_algo()": ".training(num_epochs=1).build_algo()"}


@pytest.fixture
def reader(tmp_path):
    with contextlib.closing(Reader(tmp_path)) as reader:
        yield reader


def returns(output):
    return [float(number) for number in re.findall(r"^(-?\d+\.\d+)\b", output, re.MULTILINE)]


def test_swap(reader):
    reader.open(guide("swap"), {"range(10)": "range(2)", **SMALL_UPDATES})
    [mean] = returns(reader.run("python thermostat.py"))
    assert mean < 0

    client = reader.start("python client.py")
    means = returns(reader.run("python server.py"))
    assert len(means) == 2 and min(means) > 8
    # The dismissal finds the client in an episode, or starting one. Either error is a ConnectionError.
    assert re.search(r"(LinkLost|Dismissed)Error: .*dismissed its clients", client.finish(code=1))
    assert reader.commands_left() == set()


def test_one_machine(reader):
    smaller = {"episodes=10": "episodes=3", "steps=2560": "steps=256", "learner=256": "learner=256, num_epochs=1"}
    reader.open(guide("one-machine"), smaller)
    assert "ended=3" in reader.run("python demonstrate.py")
    assert reader.run("safe-external-env show demonstrations").count("ended") >= 3
    assert "Warm start from 150 steps" in reader.run("python learn.py")
    assert "latest, best" in reader.run("safe-external-env show arm-run")
    assert "ended=3" in reader.run("python deploy.py")

    reader.run("python filtered.py")
    episodes = list(load_recording(reader.folder / "filtered"))
    assert [episode.training_enabled for episode in episodes] == [False, True, True]
    assert all(abs(episode.actions).max() <= 0.5 for episode in episodes)
    assert all(abs(episode.observations[-1, 0]) < 0.2 for episode in episodes), "it does not do what the PID did"
    assert reader.commands_left() == set()


def test_the_night_from_a_pid_to_a_deployed_policy_takes_at_most_15_lines():
    files = files_of(guide("one-machine"))
    lines = "".join(files[name] for name in ("demonstrate.py", "learn.py", "deploy.py")).splitlines()
    assert len([line for line in lines if line and not line.startswith("#")]) <= 15


def prepare_pendulum(reader, own_computer, smaller):
    for file in (ROOT / "examples").glob("pendulum*.py"):
        shutil.copy(file, reader.folder)
    reader.open(own_computer, smaller)
    reader.export("export SAFE_EXTERNAL_ENV_TOKEN=THAT_TOKEN", reader.run(MAKE_TOKEN).strip())
    return reader.start("python rig.py ws://trainer:9900 left")


def test_own_computer_and_then_overnight(reader):
    rig = prepare_pendulum(reader, guide("own-computer"), {"12_000": "600"})  # It outlasts all three trainers.
    reader.open(guide("overnight"), {"save_every=300": "save_every=1"})
    assert "Saved 0001" in reader.run("python trainer.py")
    assert "The deployed policy stayed upright" in reader.run("python pendulum.py --play pendulum/best.onnx")

    reader.export("export SAFE_EXTERNAL_ENV_OPERATOR_TOKEN=ANOTHER_TOKEN", reader.run(MAKE_TOKEN).strip())
    night = reader.start("python night.py")
    night.wait_for("Saved 0001")
    watch = "safe-external-env status ws://trainer:9900 --watch"
    reader.start(watch).wait_for("left")

    def paused_rigs():
        status = json.loads(reader.run(watch, {"--watch": "--json"}))
        return [rig["name"] for rig in status["rigs"] if rig["paused"]]

    reader.run("safe-external-env pause ws://trainer:9900 left --abort")
    assert paused_rigs() == ["left"]
    night.send(signal.SIGKILL)
    night.finish(code=-signal.SIGKILL)

    night = reader.start("python night.py")
    night.wait_for("Resumed from save")
    # The port opens later, with the first iteration.
    eventually(lambda: rig.output.count("Connected to the server") >= 3, patience=PATIENCE)
    reader.start(watch).wait_for("left")
    assert paused_rigs() == ["left"]
    reader.run("safe-external-env resume ws://trainer:9900 left")
    assert paused_rigs() == []
    night.wait_for("Saved ")

    assert "best" in reader.run("safe-external-env show night")
    reader.run("safe-external-env rollback night best")
    night.wait_for("Rolled back to save")
    night.send(signal.SIGKILL)
    rig.send(signal.SIGTERM)
    rig.finish(code=-signal.SIGTERM)

    aborted = next(episode for episode in load_recording(reader.folder / "runs") if episode.outcome == "aborted")
    assert re.search("left +aborted", reader.run("safe-external-env show runs --failed"))
    reader.run("safe-external-env show runs --at 03:12 --plot crash.png", {"03:12": aborted.began.isoformat()})
    assert (reader.folder / "crash.png").read_bytes().startswith(b"\x89PNG")
    assert aborted.reason in reader.run("python aborts.py")
    assert reader.commands_left() == set()


def test_the_save_loop_that_users_copied_from_release_0_3_0_still_runs(reader):
    prepare_pendulum(reader, page_of_release("0.3.0", "guides/own-computer"), {})
    reader.open(page_of_release("0.3.0", "guides/overnight"), {"% 10": "% 1"})
    night = reader.start("python night.py")
    first_save = night.wait_for(r"Saved (\S+)")[1]
    night.send(signal.SIGKILL)
    night.finish(code=-signal.SIGKILL)
    night = reader.start("python night.py saves/20270114-020500-return480", {"20270114-020500-return480": first_save})
    night.wait_for(f"(?s)Resumed from {first_save} at iteration 1\n.*Saved \\S+-rollback\n.*Saved ")


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_service(reader):
    reader.open(guide("service"), {"steps=2560": "steps=768"})
    shop = reader.start("python shop.py")
    assert "Saved 0001" in reader.run("python trainer.py")

    before = len(shop.lines)
    server = reader.start("safe-external-env serve offers/latest.onnx --port 9900")
    eventually(lambda: len(shop.lines) > before + 250 or server.process.poll() is not None, patience=PATIENCE)
    assert shop.lines[-200:].count("bought\n") > 140, "the late rewards taught it nothing"
    assert "offer 1" in reader.run("node --experimental-websocket visit.mjs")
    assert reader.commands_left() == set()
