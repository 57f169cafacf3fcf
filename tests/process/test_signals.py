"""What the library does with the process's signals, and ``close_all()``. Each case is a process that has no Ray."""

import contextlib
import subprocess
import sys
from signal import SIGHUP, SIGTERM

import pytest

from .program import ROOT

START = """
import asyncio, ctypes, os, signal, socket, sys, threading, time
sys.modules["ray"] = None
signal.signal(signal.SIGHUP, signal.SIG_DFL)
from safe_external_env import close_all, play
from tests.support.envs import Rig, endless, eventually

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())

def rig(script=None, **options):
    return Rig(script, hook=lambda report: say("hook", repr(report.error)), **options)

def stick_in_c(*_):
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    say("ready")
    libc.pthread_mutex_lock(mutex)

def wakeup_descriptor():
    descriptor = signal.set_wakeup_fd(-1)
    signal.set_wakeup_fd(descriptor)
    return descriptor
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="a mutex of zeros is unlocked only there")


@contextlib.contextmanager
def started(program, before_the_import=""):
    command = [sys.executable, "-c", before_the_import + START + program]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def run(program, status=0, before_the_import=""):
    """The lines that it printed, and its log."""
    with started(program, before_the_import) as process:
        output, log = process.communicate(timeout=60)
    assert process.returncode == status, log
    return output.splitlines(), log


def signalled(name):
    return f"hook EnvClosedError('The process got {name}.')"


@linux_only
@pytest.mark.parametrize("number", [SIGTERM, SIGHUP], ids=lambda number: number.name)
def test_a_policy_that_is_stuck_in_c_does_not_keep_a_signal_from_the_hook(number):
    with started("play(rig(endless), stick_in_c)") as process:
        assert process.stdout.readline() == "ready\n"
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.1)  # From the print to the lock.
        process.send_signal(number)
        assert process.wait(30) == -number
        assert process.stdout.read().splitlines() == [signalled(number.name)]


LATE_HANDLER = """
from safe_external_env.process import signals
signals._REPEAT_WINDOW = 0.1
env = Rig(hook=lambda report: (time.sleep(0.3), libc.pthread_mutex_unlock(mutex), time.sleep(0.3), say("hook")))
env.start_episode()
libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
libc.pthread_mutex_lock(mutex)
threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGTERM)).start()
libc.pthread_mutex_lock(mutex)
time.sleep(60)
"""


@linux_only
def test_a_main_thread_that_comes_back_late_does_not_take_the_same_signal_for_a_second():
    assert run(LATE_HANDLER, -SIGTERM)[0] == ["hook"]


OWN_DESCRIPTOR = """
def take_it():
    own[1].setblocking(False)
    signal.set_wakeup_fd(own[1].fileno())

own, env = socket.socketpair(), rig()
for step in (take_it, env.start_episode)[::{order}]:
    step()
say(wakeup_descriptor() == own[1].fileno())
env.close()
say(wakeup_descriptor() == own[1].fileno())
"""


@pytest.mark.parametrize("order", [1, -1], ids=["set first", "set later"])
def test_the_users_wakeup_descriptor_is_left_alone(order):
    assert run(OWN_DESCRIPTOR.format(order=order))[0] == ["True", "hook None", "True"]


ASYNCIO = """
async def main():
    heard = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.set)
    rig().start_episode()
    os.kill(os.getpid(), signal.SIGUSR1)
    await heard.wait()
    os.kill(os.getpid(), signal.SIGTERM)
    await asyncio.sleep(60)

asyncio.run(main())
"""


def test_asyncio_keeps_its_signals_and_sigterm_still_runs_the_hook():
    assert run(ASYNCIO, -SIGTERM)[0] == [signalled("SIGTERM")]


UNDONE = """
def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)]
    return handlers, wakeup_descriptor(), threading.active_count(), len(os.listdir("/dev/fd"))

before = state()
for _ in range(2):
    first, second = Rig(), Rig()
    say(state() == before)
    first.start_episode(), second.start_episode()
    first.close()
    say(signal.getsignal(signal.SIGHUP) is signal.SIG_DFL)
    second.close()
    eventually(lambda: state() == before)
"""


def test_the_last_env_to_close_leaves_the_process_as_it_was():
    assert run(UNDONE)[0] == ["True", "False"] * 2


CLOSED_ELSEWHERE = """
env = Rig()
env.start_episode()
closer = threading.Thread(target=env.close)
closer.start(), closer.join()
eventually(lambda: threading.active_count() == 1)
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)
"""


def test_a_handler_that_could_not_be_removed_ends_the_process_as_the_default_would():
    assert run(CLOSED_ELSEWHERE, -SIGTERM) == ([], "")


FORK = """
rig().start_episode()
if not (child := os.fork()):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)
say(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
time.sleep(0.2)
"""


@pytest.mark.parametrize(
    "early",
    ["", "import os; os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), 15))"],
    ids=["later", "before our own fork handler"],
)
def test_a_signal_to_a_forked_child_does_not_reach_the_parent(early):
    assert run(FORK, before_the_import=early)[0] == [str(-SIGTERM.value), "hook None"]


def test_where_no_handler_can_be_set_there_is_one_warning():
    _, log = run("for _ in 'ab': thread = threading.Thread(target=rig().start_episode); thread.start(); thread.join()")
    assert log.count("SIGTERM or SIGHUP will end this process without running on_episode_closed") == 1
    assert "main thread" in log


def test_an_exception_that_ends_the_script_is_the_reason_of_its_aborts():
    assert run("rig().start_episode(); raise OSError('cable')", 1)[0] == ["hook OSError('cable')"]


LISTENER = """
from safe_external_env.core.listeners import Listener
from tests.support.envs import port

class Recorder(Listener):
    def env_closed(self):
        time.sleep(0.1)
        say("flushed")

env = rig()
port(env).listen(Recorder())
env.start_episode()
"""


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("os.kill(os.getpid(), 15); time.sleep(60)", -SIGTERM)])
def test_a_listener_finishes_before_the_process_ends(ending, status):
    assert [line.split()[0] for line in run(LISTENER + ending, status)[0]] == ["hook", "flushed"]


NOTEBOOK = """
from safe_external_env import DeviceClaimedError

def cell(**options):
    class Arm(Rig):
        def run(self):
            self.start_episode()
            self.closing.wait()

        def on_episode_closed(self, report):
            say("hook")

    env = Arm(realtime=True, **options)
    env.start()
    eventually(lambda: env.episode_stats().open)

name, never_started = str(os.getpid()), Rig()
cell(exclusive=name), cell(exclusive=name + " too")
try:
    cell(exclusive=name)
except DeviceClaimedError as error:
    say("close_all()" in str(error))
cell()
print("no warning so far", file=sys.stderr)
cell()
close_all()
say(never_started.closing.is_set(), signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)
cell(exclusive=name), cell()
say("again")
"""


def test_close_all_clears_up_after_a_cell_that_ran_twice():
    lines, log = run(NOTEBOOK)
    assert lines == ["True", *["hook"] * 4, "True True", "again", *["hook"] * 2]
    before, _, after = log.partition("no warning so far")
    assert (before.count("A second Arm"), after.count("A second Arm with realtime=True")) == (0, 1)
