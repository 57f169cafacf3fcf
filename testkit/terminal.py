"""A command in a process group of its own, whose output can be read while it runs."""

import contextlib
import os
import re
import shlex
import signal
import subprocess

from .clock import Call
from .envs import eventually

PATIENCE = 300


class Terminal:
    def __init__(self, arguments, folder, variables):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        self.process = subprocess.Popen(arguments, cwd=folder, env=variables, preexec_fn=take_ctrl_c, **options)
        self.lines = []
        self.reading = Call(self.read)

    def read(self):
        for line in self.process.stdout:
            self.lines.append(line)

    @property
    def output(self):
        return "".join(self.lines)

    def wait_for(self, pattern):
        eventually(lambda: re.search(pattern, self.output) or not self.reading.is_alive(), patience=PATIENCE)
        match = re.search(pattern, self.output)
        assert match, self.output
        return match

    def finish(self, code=0):
        self.reading.result(PATIENCE)
        assert self.process.wait(PATIENCE) == code, self.output
        return self.output

    def send(self, number):
        os.killpg(self.process.pid, number)

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            self.send(signal.SIGKILL)
        self.process.wait()
        self.reading.join(60)
        self.process.stdout.close()
        print(f"$ {shlex.join(self.process.args)}\n{self.output}")  # Shown if the test fails.


def take_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job ignores it.
