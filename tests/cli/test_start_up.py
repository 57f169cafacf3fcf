"""On a busy trainer, importing Ray takes so long that ``pause --abort`` would come many seconds late."""

import subprocess
import sys
from pathlib import Path

from testkit.policies import needs

from .commands import ROOT

# Ray is not hidden, as it is in the other tests of commands. The server that ``serve`` builds is an env.
PROGRAM = """
import sys
from safe_external_env.cli import main
from safe_external_env.samplers.interface import EnvHandle

def interrupt(handle):
    raise KeyboardInterrupt

EnvHandle.begin = interrupt
status = main()
print(status, *(name for name in ("ray", "torch") if sys.modules.get(name)))
"""


@needs("ray", "onnxruntime")
def test_no_command_imports_ray_or_pytorch():
    # Every command's module is imported before any runs, and this one goes on to import the most.
    arguments = ["serve", Path(__file__).with_name("always_left.onnx"), "--port", "0"]
    said = subprocess.check_output([sys.executable, "-c", PROGRAM, *arguments], cwd=ROOT, text=True, timeout=100)
    assert said.split() == ["130"]
