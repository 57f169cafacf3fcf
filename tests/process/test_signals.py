"""What the library does with the process's signals, and ``close_all()``. Each case is a process that has no Ray."""

import contextlib
import subprocess
import sys
from signal import SIGHUP, SIGTERM

import pytest

from testkit.servers import Server, answering

from .program import ROOT

START = """
import asyncio, ctypes, os, signal, socket, sys, threading, time
sys.modules["ray"] = None
for number in (signal.SIGHUP, signal.SIGQUIT):  # A background job starts with these ignored.
    signal.signal(number, signal.SIG_DFL)
from safe_external_env import close_all, play
from testkit.envs import Rig, endless, eventually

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
    with started("import logging; logging.basicConfig(level='INFO'); play(rig(endless), stick_in_c)") as process:
        assert process.stdout.readline() == "ready\n"
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.1)  # From the print to the lock.
        process.send_signal(number)
        assert process.wait(30) == -number
        assert process.stdout.read().splitlines() == [signalled(number.name)]
        [line] = [line for line in process.stderr if "was aborted" in line]
        assert line.startswith("INFO:") and f"The process got {number.name}." in line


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


PUT_BACK = """
def graceful(number, frame):
    signal.signal(signal.SIGTERM, kept{get})  # So that a second signal ends the process.

rig().start_episode()
kept = [signal.signal(signal.SIGTERM, graceful)]
sys.setswitchinterval(0.2)  # The handler runs before any other thread does.
os.kill(os.getpid(), signal.SIGTERM)
{work}
say("saved")
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)
"""


@pytest.mark.parametrize(
    ("get", "work"),
    [("[0]", "time.sleep(0.5)"), (".pop()", "; ".join(["time.sleep(0.01)"] * 50))],
    ids=["then blocks", "lets go of it, and works on"],
)
def test_a_handler_that_puts_ours_back_gets_the_first_signal_to_itself(get, work):
    assert run(PUT_BACK.format(get=get, work=work), -SIGTERM)[0] == ["saved", signalled("SIGTERM")]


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
    assert log.count("or SIGQUIT will end this process without running on_episode_closed") == 1
    assert "main thread" in log


def test_an_exception_that_ends_the_script_is_the_reason_of_its_aborts():
    assert run("rig().start_episode(); raise OSError('cable')", 1)[0] == ["hook OSError('cable')"]


LISTENER = """
from safe_external_env.core.listeners import Listener
from testkit.envs import handle

class Recorder(Listener):
    def env_closed(self):
        time.sleep(0.1)
        say("flushed")

env = rig()
handle(env).lifecycle.listen(Recorder())
env.start_episode()
"""


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("os.kill(os.getpid(), 15); time.sleep(60)", -SIGTERM)])
def test_a_listener_finishes_before_the_process_ends(ending, status):
    assert [line.split()[0] for line in run(LISTENER + ending, status)[0]] == ["hook", "flushed"]


IN_A_HANDLER = """
from safe_external_env.core.listeners import Listener
from testkit.envs import handle

class Interrupter(Listener):
    def credited(self, *_):  # In the middle of log_returns, under the env's lock.
        signal.raise_signal(signal.SIGUSR1)
        say("open", env.episode_stats().open)

signal.signal(signal.SIGUSR1, lambda *_: close_all())
env = rig()
handle(env).lifecycle.listen(Interrupter())
env.log_returns(env.start_episode(), 1)
env.closing.wait()
"""


def test_close_all_in_a_signal_handler_lets_the_interrupted_call_finish():
    assert run(IN_A_HANDLER)[0] == ["open 1", "hook None"]


IN_A_CHILD = """
import multiprocessing
from safe_external_env import PolicyClient, PolicyServer
from testkit.envs import ACTIONS, OBSERVATIONS, obs

def child(address, way):
    global client
    client = PolicyClient(address, "remote", on_episode_closed=lambda report: say("hook", way))
    episode_id = client.start_episode()
    if way == "raises":
        raise OSError("cable")
    if way == "leaves a thread":
        threading.Timer(0.2, lambda: say("action", client.get_action(episode_id, obs(0)))).start()

server = PolicyServer(ACTIONS, OBSERVATIONS, port=0)
server.start()
threading.Thread(target=play, args=(server, lambda observation: 7), daemon=True).start()
for way in ("returns", "raises", "leaves a thread"):
    process = multiprocessing.get_context("fork").Process(target=child, args=(server.address, way))
    process.start(), process.join()
"""


def test_a_client_in_a_child_of_multiprocessing_runs_its_hook_when_the_child_ends():
    assert run(IN_A_CHILD)[0] == ["hook returns", "hook raises", "action 7", "hook leaves a thread"]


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


BOTH_ENDS = """
from safe_external_env import EnvClosedError, PolicyClient, PolicyServer
from testkit.envs import ACTIONS, OBSERVATIONS

def serve(port):
    server = PolicyServer(ACTIONS, OBSERVATIONS, port=port)
    server.start()
    return server.address

address = serve(0)
client = PolicyClient({other!r}, "remote", link_timeout=60, on_episode_closed=lambda report: say("hook", report.error))
client.start_episode()
close_all()
say("closed")
say(serve(int(address.rpartition(":")[2])) == address)
try:
    client.start_episode()
except EnvClosedError:
    say("the client stays closed")
"""


def test_close_all_closes_a_client_and_frees_a_servers_port():
    with answering(Server()) as other:  # Out of close_all's reach, so that no lost link runs the client's hook.
        lines, _ = run(BOTH_ENDS.format(other=other.address))
    assert lines == ["hook None", "closed", "True", "the client stays closed"]
