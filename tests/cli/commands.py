"""Running the command, in this process or in one that cannot import Ray."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from safe_external_env.cli import main

ROOT = Path(__file__).parents[2]
NO_RAY = "import sys; sys.modules.update(ray=None, torch=None)\n"


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
    return Result(status, out.getvalue(), err.getvalue())


def status_of(address):
    """The reply, with its rigs by name."""
    result = run("status", address, "--json")
    assert result.status == 0, result.err
    status = json.loads(result.out)
    return {**status, "rigs": {rig["name"]: rig for rig in status["rigs"]}}


@contextlib.contextmanager
def child(code, *arguments, stderr=None, **variables):
    command = [sys.executable, "-u", "-c", NO_RAY + code, *map(str, arguments)]
    variables = {**os.environ, **variables}
    with subprocess.Popen(
        command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, stderr=stderr, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def command(*arguments, **variables):
    code = """
import runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background inherits it as ignored.
runpy.run_module("safe_external_env", run_name="__main__")
"""
    return child(code, *arguments, **variables)
