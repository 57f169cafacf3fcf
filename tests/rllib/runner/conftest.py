import pytest


@pytest.fixture
def with_snapshots():
    pytest.importorskip("onnxscript")


@pytest.fixture
def without_snapshots(monkeypatch):
    """For a test of the connector path, or one that spies on the module's forward passes."""
    monkeypatch.setenv("SAFE_EXTERNAL_ENV_SNAPSHOTS", "0")


@pytest.fixture(params=["snapshot", pytest.param("connectors", marks=pytest.mark.slow)])
def either_path(request):
    """Runs a test with snapshots, as is the default, and again with them turned off."""
    if request.param == "snapshot":
        request.getfixturevalue("with_snapshots")
    elif getattr(request.node.callspec.params.get("rig"), "__name__", "") == "MultiRig":
        pytest.skip("several agents are always served by the connectors")
    else:
        request.getfixturevalue("without_snapshots")
