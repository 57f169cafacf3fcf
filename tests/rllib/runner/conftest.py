import pytest

SWITCH = "SAFE_EXTERNAL_ENV_SNAPSHOTS"


@pytest.fixture
def with_snapshots(monkeypatch):
    pytest.importorskip("onnxscript")
    monkeypatch.delenv(SWITCH, raising=False)


@pytest.fixture(params=["connectors", pytest.param("snapshot", marks=pytest.mark.slow)])
def either_path(request, monkeypatch):
    """Runs a test with snapshots turned off, and again with them on. An export takes seconds, so that one is slow."""
    if request.param == "connectors":
        monkeypatch.setenv(SWITCH, "0")
        return
    callspec = request.node.callspec
    if getattr(callspec.params.get("rig"), "__name__", "") == "MultiRig":
        pytest.skip("several agents are always served by the connectors")
    request.getfixturevalue("with_snapshots")
