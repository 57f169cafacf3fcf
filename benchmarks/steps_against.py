"""The time of a sampled step in this tree, beside that at an earlier commit, in two processes that take turns."""

import argparse
import contextlib
import functools
import io
import multiprocessing
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from .side_by_side import race, report

ROOT = Path(__file__).parents[1]
PACKAGE = "safe_external_env"
ROWS = ("snapshot", "snapshot, 64 episodes", "connectors", "Gymnasium env")


def sample_on_request(folder, connection):
    """In a process of its own, which imports the package from ``folder``."""
    sys.path.insert(0, str(folder))
    from . import steps

    assert Path(sys.modules[PACKAGE].__file__).is_relative_to(folder)
    steps.torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        samplers = {
            "snapshot": steps.sampler(stack, steps.ExternalEnvRunner, steps.External),
            "snapshot, 64 episodes": steps.sampler(stack, steps.ExternalEnvRunner, steps.External, width=64),
            "connectors": steps.sampler(stack, steps.Connectors, steps.External),
            "Gymnasium env": steps.sampler(stack, steps.SingleAgentEnvRunner, steps.External),
        }
        for row in iter(connection.recv, None):
            connection.send((samplers[row](), time.process_time()))


class SamplingProcess:
    def __init__(self, folder):
        context = multiprocessing.get_context("spawn")
        self.cpu_time = 0.0
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=sample_on_request, args=(folder, theirs), daemon=True)
        self._process.start()

    def sample(self, row):
        self._connection.send(row)
        steps, self.cpu_time = self._connection.recv()
        return steps

    def close(self):
        with contextlib.suppress(BrokenPipeError):
            self._connection.send(None)
        self._process.join(30)


def unpack(commit, folder):
    archive = subprocess.run(["git", "archive", commit, PACKAGE], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="c426505", help="by default, release 0.2.0")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; it leaves out waits")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        unpack(options.commit, folder)
        processes = {"this tree": SamplingProcess(ROOT), options.commit: SamplingProcess(folder)}
        for process in processes.values():
            stack.callback(process.close)

        def cpu_time():
            return sum(process.cpu_time for process in processes.values())

        for row in ROWS:
            contenders = {name: functools.partial(process.sample, row) for name, process in processes.items()}
            times = race(contenders, options.rounds, cpu_time if options.cpu_time else time.perf_counter)
            print(f"--- {row}")
            report(times, "this tree", options.commit, target=1.15)


if __name__ == "__main__":
    main()
