"""A child process that cannot import Ray or PyTorch, as on a device, and that reports to its parent in JSON."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from pathlib import Path

from .servers import PATIENCE

ROOT = Path(__file__).parents[1]


def say(**facts):
    """From a child, to its ``hear``."""
    sys.__stdout__.write(json.dumps(facts) + "\n")
    sys.__stdout__.flush()


class ChildProcess:
    """Runs a function of ``module``, which a subclass names."""

    module: str

    def __init__(self, function, *args, **kwargs):
        code = (
            f"import json, sys; sys.modules.update(ray=None, torch=None); "
            f"import {self.module} as module; args, kwargs = json.loads(sys.argv[1]); "
            f"module.{function}(*args, **kwargs)"
        )
        command = [sys.executable, "-c", code, json.dumps([args, kwargs])]
        self.process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._lines = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def hear(self, patience=PATIENCE):
        facts = self._lines.get(timeout=patience)
        assert facts is not None, f"the child ended with {self.process.wait()}"
        return facts

    def heard(self):
        """What it has said so far."""
        return [facts for facts in (self._lines.get() for _ in range(self._lines.qsize())) if facts]

    def tell(self, line=""):
        """Give it the line that it is waiting for."""
        print(line, file=self.process.stdin, flush=True)

    def signal(self, name):
        os.kill(self.process.pid, getattr(signal, name))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self._reader.join()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                if line.endswith("\n"):
                    self._lines.put(json.loads(line))
        self._lines.put(None)
