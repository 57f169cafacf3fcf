"""Either end of a link may still be of release 0.2.0, whose source is taken from the repository's history."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from safe_external_env import EpisodeClosedError, PolicyClient
from safe_external_env.core.turns import SOLO

from ...support.envs import eventually
from ..ends import COMMAND, MODES, PATIENCE, READING, ROOT, Child, local_server

RELEASE = "c426505"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    if not (ROOT / ".git").exists():
        pytest.skip("the release is taken from the repository's history")
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", RELEASE, "safe_external_env"], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)

    class OldEnd(Child):
        module = "tests.remote.client.old_ends"
        library = folder

    return OldEnd


def run_episode(client):
    client.tell()
    assert [client.hear(), client.hear()] == [{"pump": 2}, {"hook": "ended"}]


@pytest.mark.parametrize("mode", MODES)
def test_an_old_client_trains_on_this_server_and_can_be_paused(old, mode):
    with local_server(mode, max_concurrent=1) as server, old("client", server.address, mode, READING) as client:
        run_episode(client)
        run_episode(client)  # It never says that its device is safe, and gets the one slot again all the same.
        eventually(lambda: len(server.steps) == 8)
        assert [step.turns[SOLO].reward for step in server.steps[1:4]] == [0, 1, 2]
        assert (server.steps[0].decisions is not None) == (mode == "local")

        client.tell("stay open")
        assert client.hear() == {"pump": 2}
        server.pause(abort=True)
        assert client.hear() == {"hook": "aborted"}
        client.tell()
        assert client.hear() == {"closed": True}
        client.tell()
        eventually(lambda: server.episode_stats().waiting)
        assert (server.episode_stats().open, client.heard()) == (0, [])
        server.resume()
        assert [client.hear(), client.hear()] == [{"pump": 2}, {"hook": "ended"}]


@pytest.mark.parametrize("mode", MODES)
def test_this_client_trains_on_an_old_server_and_takes_its_stop_for_a_broken_link(old, mode, port):
    reports = []
    options = {"name": "left", "link_timeout": PATIENCE, "on_episode_closed": reports.append}
    with PolicyClient(f"127.0.0.1:{port}", mode, **options) as client, ThreadPoolExecutor(1) as pool:
        with old("server", port, mode, COMMAND) as server:
            for _ in range(2):  # It would refuse a request that it does not know.
                with client.episode(timeout=PATIENCE) as episode:
                    for t in range(3):
                        episode.get_action(READING)
                        episode.log_returns(t)
                    episode.end(READING)
                steps = [server.hear() for _ in range(4)]
                assert [step["reward"] for step in steps[1:]] == [0, 1, 2] and steps[-1]["last"]
                assert steps[0]["decided"] == (mode == "local")
            episode = client.start_episode()
            server.tell()
            eventually(lambda: len(reports) == 3)
            closed = pytest.raises(EpisodeClosedError, client.get_action, episode, READING)
            assert isinstance(closed.value, ConnectionError) and isinstance(reports[-1].error, ConnectionError)
            start = pool.submit(client.start_episode, timeout=PATIENCE)
            assert server.process.wait(PATIENCE) == 0
        with local_server(mode, port=port):
            assert client.get_action(start.result(PATIENCE), READING)["pump"].shape == (2,)
