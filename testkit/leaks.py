import sys
import threading

from safe_external_env.process import shutdown

_OTHERS = ("ray", "tensorboardX", "tqdm", "torch", "grpc", "concurrent", "pytest_timeout")

# Hold the signals for the whole run. Otherwise the thread that reads them would come and go with each test's env, and
# the first test to start an env on another thread would log a warning. tests/process covers both, in subprocesses.
shutdown.add_signal_callback(lambda: None)


def find_leaks(threads_before, patience=5.0):
    """Close what was left, and describe what should not have been."""
    leaks = []
    for supervisor in list(shutdown._envs):
        leaks += [f"open episode {episode}" for episode in supervisor.lifecycle.open_episodes()]
        if threading.Thread.is_alive(supervisor.env) and supervisor.lifecycle.stopped is None:
            leaks.append(f"running driver {supervisor.env}")
        supervisor.close_env()
    for thread in set(threading.enumerate()) - threads_before:
        if not isinstance(thread, threading._DummyThread) and not _belongs_to_a_dependency(thread):
            thread._started.wait(5)  # A thread is listed while another is still starting it, and join() would raise.
            thread.join(patience)
            if thread.is_alive():
                leaks.append(f"thread {thread.name}")
    torch = sys.modules.get("torch")
    if torch and not torch.is_grad_enabled():  # Nothing would learn on this thread any more.
        torch.set_grad_enabled(True)
        leaks.append("PyTorch's gradients are off")
    return leaks


def _belongs_to_a_dependency(thread):
    owners = (type(thread), getattr(thread, "_target", None), getattr(thread, "function", None))
    return any((getattr(owner, "__module__", None) or "").partition(".")[0] in _OTHERS for owner in owners)
