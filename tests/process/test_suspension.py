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


def test_an_env_that_begins_during_the_hooks_starts_nothing_until_the_process_goes_on():
    program = """
hook_may_return = threading.Event()
env, later = Rig(hook=lambda report: hook_may_return.wait()), Rig()
env.start_episode()
signal.raise_signal(signal.SIGTSTP)
eventually(lambda: env.reports)
threading.Thread(target=later.start_episode).start()
eventually(lambda: later.episode_stats().waiting or later.episode_stats().open)
say("open:", later.episode_stats().open)
signal.raise_signal(signal.SIGCONT)
hook_may_return.set()
eventually(later.open_episodes)
"""
    assert run(program, before_the_import=JOB)[0] == ["open: 0"]


def test_the_end_of_one_suspension_does_not_let_starts_into_the_next():
    program = """
def end_after_the_next_ctrl_z():
    del supervisor.end_suspension
    signal.raise_signal(signal.SIGTSTP)
    next_has_begun.wait(0.2)
    supervisor.end_suspension()
    first_has_ended.set()

def continue_at_once():
    if suspensions:
        next_has_begun.set()
        first_has_ended.wait()
        say("held:", supervisor.lifecycle.starts_held)
    suspensions.append(1)
    shutdown._suspension._continued = True

from safe_external_env.process import shutdown
env, suspensions, next_has_begun, first_has_ended = Rig(), [], threading.Event(), threading.Event()
supervisor = env._safe_external_env.supervisor
supervisor.wait_until_devices_stop, supervisor.end_suspension = continue_at_once, end_after_the_next_ctrl_z
env.start_episode()
signal.raise_signal(signal.SIGTSTP)
eventually(lambda: len(suspensions) == 2 and not supervisor.lifecycle.starts_held)
"""
    assert run(program, before_the_import=JOB)[0] == ["held: True"]
