"""The examples that stand for hardware: the pendulum in its three places, and the servo."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import pytest

from testkit.clock import Call
from testkit.envs import eventually
from testkit.samplers import needs_runner
from testkit.servers import free_port

from .test_docs import ROOT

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


def output_of(process, codes=(0,)):
    process.reader.result(400)
    output = "".join(process.lines)
    assert process.wait(60) in codes, output
    return output


def has_said(process, pattern):
    assert process.poll() is None, "".join(process.lines)
    return re.search(pattern, "".join(process.lines))


def test_the_pendulum_survives_its_faults_and_ctrl_c_and_then_resumes_and_plays(tmp_path):
    take_ctrl_c = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"  # A background job doesn't.
    with example("pendulum", "--faults", "--folder", tmp_path, before=take_ctrl_c) as trainer:
        eventually(lambda: has_said(trainer, "Saved 0001"), patience=300)
        os.killpg(trainer.pid, signal.SIGINT)  # As a terminal does.
        output = output_of(trainer, (-signal.SIGINT, 1))  # Ray's imports at exit can make Python forget the signal.
    assert "\nKeyboardInterrupt\n" in output
    assert re.search("Episode aborted .* Motor: off", output) and re.search("Episode reaped .* Motor: off", output)
    assert "Motor: ON" not in output and "Playing" not in output

    short = "import pendulum_rig; pendulum_rig.EPISODE_SECONDS = 0.2"
    with example("pendulum", "--folder", tmp_path, "--steps", 1, before=short) as trainer:
        assert re.search(r"(?s)Resumed from save .*The deployed policy stayed upright for 0\.", output_of(trainer))


def test_the_pendulum_trains_and_plays_on_a_computer_without_ray(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    with (
        example("pendulum", "--listen", address, "--folder", tmp_path, "--steps", 1) as trainer,
        example("pendulum", "--connect", f"ws://{address}", before=WITHOUT_RAY) as rig,
    ):
        assert "Saved 0001" in output_of(trainer)
        assert has_said(rig, "Motor: off") and not has_said(rig, "Motor: ON")  # It waits for the next trainer.
    with example("pendulum", "--play", tmp_path / "best.onnx", before=WITHOUT_RAY) as rig:
        assert re.search(r"The deployed policy stayed upright for \d\.\d of 5 s", output_of(rig))


def test_the_servo_trains_behind_its_safeguards_and_evaluates(tmp_path):
    with example("servo", "--plot", tmp_path / "curve.png", changes="servo.LEARNED = -100") as process:
        output = output_of(process)
    assert len(re.findall("evaluation return", output)) == 2
    assert re.search(r"Motor: off\nCommands: [1-9]\d* rate-limited", output), output
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
