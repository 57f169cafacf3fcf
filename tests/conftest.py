import importlib.util
import os
import signal
import threading

import pytest

from testkit import loopback

loopback.apply()  # Before Ray is imported, since it reads some of these settings then.
os.environ.setdefault("RAY_worker_niceness", "0")  # By default, a busy machine starves the workers.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # Or gRPC may abort a subprocess between its fork and its exec.
pytest.register_assert_rewrite("tests.process.program")

from testkit.clock import FakeClock  # noqa: E402
from testkit.leaks import find_leaks  # noqa: E402

_COME_WITH_RAY = ("ray", "torch", "tree")


class _ModuleWithoutRay(pytest.Module):
    """A module that imports Ray is skipped. Any other failure to import is still an error."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name in _COME_WITH_RAY:
                pytest.skip("Ray is not installed", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    if importlib.util.find_spec("ray") is None:
        return _ModuleWithoutRay.from_parent(parent, path=module_path)


@pytest.fixture(autouse=True)
def no_leaks():
    """Fails any test that leaves a thread or an open episode, or PyTorch without gradients."""
    before = set(threading.enumerate())
    yield
    leaks = find_leaks(before)
    assert not leaks, leaks


@pytest.fixture
def clock(request):
    clock, failures = FakeClock(), request.session.testsfailed
    yield clock
    if request.session.testsfailed > failures:
        clock.give_up()


@pytest.fixture(scope="session")
def ray_cluster():
    ray = pytest.importorskip("ray")
    root = os.path.dirname(os.path.dirname(__file__))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # Under nohup. Ray's workers would ignore it too.
        signal.signal(signal.SIGHUP, lambda number, frame: None)
    ray.init(num_cpus=4, include_dashboard=False, object_store_memory=300_000_000)
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    yield
    ray.shutdown()
