"""The examples that stand for hardware: the pendulum in its three places, and the servo."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from .support.clock import Call
from .support.envs import eventually
from .support.samplers import needs_runner
from .test_docs import ROOT
from .test_examples import free_port

pytestmark = [needs_runner, pytest.mark.slow, pytest.mark.timeout(600)]

WITHOUT_RAY = "import sys; sys.modules.update(ray=None, torch=None, matplotlib=None)"


@contextlib.contextmanager
def example(name, *arguments, before="", changes=""):
    """The example's process, whose ``lines`` fill as it prints."""
    code = f"{before}\nimport {name}\n{changes}\n{name}.main()"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    path = [str(ROOT / "examples"), str(ROOT), os.environ.get("PYTHONPATH", "")]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    with subprocess.Popen(
        [sys.executable, "-u", "-c", code, *map(str, arguments)], env=variables, **options
    ) as process:
        process.lines = []
        process.reader = Call(lambda: [process.lines.append(line) for line in process.stdout])
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.reader.join(60)


def output_of(process, code=0):
    process.reader.result(400)
    output = "".join(process.lines)
    assert process.wait(60) == code, output
    return output


def motor(process):
    return re.findall(r"^Motor: (\w+)", "".join(process.lines), re.MULTILINE)


def test_the_pendulum_saves_its_policy_and_plays_it_without_ray(tmp_path):
    files = ("--policy", tmp_path / "policy.onnx", "--plot", tmp_path / "curve.png")
    with example("pendulum", *files, changes="pendulum.BALANCED = 0") as trainer:
        assert "Balanced after" in output_of(trainer)
    with example("pendulum", "--play", files[1], "--episodes", 2, before=WITHOUT_RAY) as rig:
        assert re.search(r"The deployed policy stayed upright for \d\.\d of 5 s", output_of(rig))
    assert motor(rig) == ["on", "off", "on", "off", "off"]


def test_killing_the_rig_or_its_trainer_stops_the_motor(tmp_path):
    port = free_port()
    connecting = ("pendulum", "--connect", f"ws://127.0.0.1:{port}")
    with example("pendulum", "--serve", "--port", port, "--seconds", 900, changes="pendulum.BALANCED = 9") as trainer:
        with example(*connecting, before=WITHOUT_RAY) as rig:
            eventually(lambda: any("upright for" in line for line in trainer.lines), patience=300)
            eventually(lambda: motor(rig)[-1] == "on")
            rig.terminate()
            output_of(rig, -signal.SIGTERM)
        assert motor(rig)[-1] == "off"

        with example(*connecting, before=WITHOUT_RAY) as rig:
            eventually(lambda: motor(rig)[-1:] == ["on"], patience=100)
            os.killpg(trainer.pid, signal.SIGKILL)

            def stays_off():
                seen = motor(rig)
                time.sleep(1)
                return seen[-1] == "off" and motor(rig) == seen

            eventually(stays_off)
            assert rig.poll() is None, "it should wait for the trainer to come back"


def test_the_servo_trains_behind_its_safeguards_and_evaluates(tmp_path):
    with example("servo", "--plot", tmp_path / "curve.png", changes="servo.LEARNED = -100") as process:
        output = output_of(process)
    assert len(re.findall("evaluation return", output)) == 2
    assert re.search(r"Motor: off\nCommands: [1-9]\d* rate-limited", output), output
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
