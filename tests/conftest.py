import os
import threading

import pytest

from .support import loopback

loopback.apply()  # Before Ray is imported, since it reads some of these settings then.

from .support.clock import FakeClock  # noqa: E402
from .support.leaks import find_leaks  # noqa: E402


@pytest.fixture(autouse=True)
def no_leaks():
    """Fails any test that leaves a thread or an open episode."""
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
    import ray

    root = os.path.dirname(os.path.dirname(__file__))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    ray.init(num_cpus=4, include_dashboard=False, object_store_memory=300_000_000)
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    yield
    ray.shutdown()
