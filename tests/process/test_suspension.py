"""Ctrl-Z in awkward moments. The conformance suite has the usual case, in every place."""

import os
import signal

from .test_signals import linux_only, run, started

JOB = "import os, signal; os.setpgid(0, 0); signal.signal(signal.SIGTSTP, signal.SIG_DFL)"


@linux_only
def test_it_works_while_the_main_thread_is_stuck_in_c():
    with started("play(rig(endless), stick_in_c)", JOB) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGTSTP)
        assert os.WSTOPSIG(os.waitpid(process.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
        process.kill()
        assert process.stdout.readline() == "hook None\n"


def test_an_fg_that_comes_during_the_hook_is_not_lost():
    program = """
continued = threading.Event()
env = Rig(hook=lambda report: (say("hook"), continued.wait()))
env.start_episode()
signal.raise_signal(signal.SIGTSTP)
eventually(lambda: env.reports)
signal.raise_signal(signal.SIGCONT)
continued.set()
env.start_episode()
say("started")
"""
    assert run(program, before_the_import=JOB)[0] == ["hook", "started", "hook"]


def test_the_signal_is_given_back_and_a_handler_of_the_users_is_left_alone():
    program = """
for handler in (signal.SIG_DFL, signal.SIG_IGN, print):
    signal.signal(signal.SIGTSTP, handler)
    with Rig() as env:
        env.start_episode()
        during = signal.getsignal(signal.SIGTSTP) is handler
    say(during, signal.getsignal(signal.SIGTSTP) is handler, signal.getsignal(signal.SIGCONT) is signal.SIG_DFL)
"""
    assert run(program)[0] == ["False True True", "True True True", "True True True"]
