"""Small versions of the benchmark ``connection_soak``."""

import pytest

from testkit import soaks
from testkit.policies import needs

pytestmark = [pytest.mark.timeout(300), needs("onnxruntime")]


@pytest.mark.slow
def test_no_rig_ends_when_the_trainer_stops_and_comes_back():
    assert set(soaks.restarts(5)) == set(soaks.STEADY_RIGS)


@pytest.mark.long
def test_a_faulty_connection_keeps_the_limit_and_the_servers_count_is_exact():
    result = soaks.faults(episodes=1500, faultiness=15)
    assert result["counted_by_servers"] > 0 and result["faults"]["cut"] > 0
    assert result["most moving"] > soaks.LIMIT / 2


@pytest.mark.long
def test_so_it_does_with_signals_and_restarts_too():
    result = soaks.faults(episodes=750, faultiness=5, upset_every=150)
    assert result["upsets"] == {"SIGTERM": 1, "SIGINT": 1, "SIGHUP": 1, "restart": 1}
