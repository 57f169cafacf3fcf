"""RLlib behind the server, and clients in processes that have no Ray."""

import contextlib
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

from safe_external_env import EpisodeClosedError, LinkError, PolicyClient, PolicyServer
from testkit import samplers
from testkit.children import ROOT
from testkit.policies import needs
from testkit.samplers import built, configure, mean_return, needs_ray, needs_runner, sampling, steps_sampled
from testkit.servers import MultiServer, Server, answering

from ..child import Child

pytestmark = needs_ray
NEWEST = samplers.CONCURRENT[-1] if samplers.CONCURRENT else None
CARTPOLE = spaces.Box(-np.inf, np.inf, (4,), np.float32)
LOCAL = pytest.param("local", marks=[needs_runner, needs("onnxruntime", "onnxscript")])


def test_rllibs_own_client_is_told_which_import_to_change():
    theirs = pytest.importorskip("ray.rllib.env.policy_client")
    with answering(Server()) as server:
        client = theirs.PolicyClient(f"http://127.0.0.1:{server.port}", inference_mode="remote")
        pytest.raises(OSError, client.start_episode).match("from safe_external_env import PolicyClient")


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.usefixtures("ray_cluster")
def test_each_runner_takes_a_port_of_its_own(port, other_port):
    def make(config):
        return PolicyServer(spaces.Discrete(2), CARTPOLE, port=(port, port, other_port)[config.worker_index])

    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Child("cartpole", f"127.0.0.1:{own}")) for own in (port, other_port)]
        with built(configure(NEWEST, make, runners=2, train_batch_size=400)) as algorithm:
            assert steps_sampled(algorithm.train()) >= 400
        assert all(client.hear()["steps"] for client in clients)


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(command, cwd=ROOT, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def train_cartpole(port, goal):
    command = [sys.executable, "examples/cartpole_server.py", f"--port={port}", f"--goal={goal}", "--iterations=20"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=840)
    assert done.returncode == 0 and "Learned." in done.stdout, done.stdout + done.stderr


@needs_runner
@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("mode", ["remote", LOCAL])
def test_ppo_learns_cartpole_from_three_clients(mode, port):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Child("cartpole", f"127.0.0.1:{port}", "--inference", mode)) for _ in range(3)]
        train_cartpole(port, goal=80)
        for client in clients:
            best = max(client.heard(), key=lambda episode: episode["steps"])
            assert best["steps"] > 80 and best["local"] == (mode == "local")


@needs_runner
@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_a_client_in_javascript_trains_a_policy(port):
    client = "examples/cartpole_client.mjs"
    assert len((ROOT / client).read_text().splitlines()) < 60
    with running("node", "--experimental-websocket", client, f"ws://127.0.0.1:{port}", stdout=subprocess.DEVNULL):
        train_cartpole(port, goal=60)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.usefixtures("ray_cluster")
def test_a_turn_based_game_trains_two_policies_from_a_client_in_each_mode(port):
    def make(config):
        return MultiServer(spaces.Discrete(3), spaces.Box(0, 1, (3,), np.float32), port=port)

    players = {"policies": {"first", "second"}, "mapping": lambda agent: ("first", "second")[agent]}
    config = configure(NEWEST, make, **players, train_batch_size=200, minibatch=50, epochs=4, lr=0.01, gamma=0.1)
    address = f"127.0.0.1:{port}"
    with Child("turn_based", address, "remote"), Child("turn_based", address, "local"), built(config) as algorithm:
        # The players want different actions for one card, so one policy for both could earn 2 at most.
        assert any(mean_return(algorithm.train()) > 3.3 for _ in range(40))


def test_rllibs_own_server_is_named_in_the_hint(port):
    theirs = pytest.importorskip("ray.rllib.env.policy_server_input")
    context = pytest.importorskip("ray.rllib.offline.io_context").IOContext()
    context.worker = SimpleNamespace(sampler=None)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(theirs.PolicyServerInput(context, "127.0.0.1", port))
        stack.callback(server.shutdown)
        with PolicyClient(f"http://127.0.0.1:{port}", "remote") as client:
            pytest.raises(LinkError, client.start_episode).match("HTTP 200.*give the trainer a PolicyServer")


@needs_runner
@needs("onnxruntime", "onnxscript")
@pytest.mark.slow
@pytest.mark.timeout(300)
def test_nan_weights_make_the_trainer_raise_and_a_local_rig_does_not_abort_in_a_loop(port):
    def rig():
        while True:
            with contextlib.suppress(EpisodeClosedError), client.episode() as episode:
                for _ in range(5):
                    episode.get_action([0, 0, 0, 0])
                episode.end(None)

    server = Server(spaces.Discrete(2), CARTPOLE, port=port)
    with (
        ThreadPoolExecutor(1) as pool,
        PolicyClient(server.address, "local", link_timeout=120) as client,
        sampling("runner", server) as runner,
    ):
        pool.submit(rig)
        runner.sample(num_timesteps=20)
        weights = {name: np.full_like(own, np.nan) for name, own in runner.module.get_state().items()}
        runner.set_state({"rl_module": weights, "weights_seq_no": 1})
        with pytest.raises(ValueError, match="diverged"):
            for _ in range(1000):  # Steps that the good weights decided come first.
                runner.sample(num_timesteps=20)
        # The episode that met the error, and one that the rig may have started before the error left sample().
        assert client.episode_stats().aborted <= 2
