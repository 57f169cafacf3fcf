"""ONNX Runtime's telemetry is off by the time that it loads, by whichever route."""

import os
import subprocess
import sys

import pytest

from testkit.policies import SAMPLE
from testkit.samplers import needs_runner

# Reports the setting at the first search for one of these packages, and exits, so that none of them ever loads.
WATCH = """
import os, sys

class Watch:
    def find_spec(self, name, path, target=None):
        if name in ("onnxruntime", "onnxscript"):
            print("Setting:", os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)

sys.meta_path.insert(0, Watch())
"""
LOAD = "sys.modules['ray'] = None; import safe_external_env; safe_external_env.load_policy(sys.argv[1])"
EXPORT = "import safe_external_env; safe_external_env.export_policy('a checkpoint', 'policy.onnx')"


@pytest.mark.parametrize(
    ("route", "users_own", "expected"),
    [(LOAD, None, "1"), (LOAD, "0", "0"), pytest.param(EXPORT, None, "1", marks=[needs_runner, pytest.mark.slow])],
    ids=["load", "the user's own setting", "export"],
)
def test_telemetry_is_off_unless_the_user_has_chosen(route, users_own, expected):
    variables = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    if users_own:
        variables["ORT_DISABLE_TELEMETRY"] = users_own
    command = [sys.executable, "-c", WATCH + route, SAMPLE]
    process = subprocess.run(command, env=variables, cwd=SAMPLE.parents[2], capture_output=True, text=True, timeout=100)
    assert process.stdout == f"Setting: {expected}\n", process.stderr
