"""What a rig says of its own pause depends on the welcome. ``test_pauses`` has both real ends."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from safe_external_env import PolicyClient
from testkit.servers import PATIENCE

from .scripted import Scripted


@pytest.mark.parametrize("holds_pauses", [True, False])
def test_only_a_server_that_knows_the_message_is_told(holds_pauses):
    """Any other would hang up for good, just as a fault has paused the rig."""

    def fail():
        with client.episode():
            raise OSError("too hot")

    with (
        ThreadPoolExecutor(1) as pool,
        Scripted() as server,
        PolicyClient(server.address, "remote", link_timeout=PATIENCE, max_aborts=1) as client,
    ):
        server.welcome(holds_pauses=holds_pauses)
        failed = pool.submit(fail)
        server.reply("start")
        pytest.raises(OSError, failed.result, PATIENCE).match("too hot")
        heard = {server.receive()["type"] for _ in range(1 + holds_pauses)}
        assert heard == ({"abort", "own_pause"} if holds_pauses else {"abort"})
        client.resume()
        if holds_pauses:
            assert server.expect("own_pause")["reason"] is None
        start = pool.submit(client.start_episode)
        server.reply("start")
        start.result(PATIENCE)
        server.disconnect()
