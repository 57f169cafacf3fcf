"""The commands status, pause and resume, against real servers and clients."""

import contextlib
import json
import signal
import socket
import threading

import pytest

from safe_external_env import EpisodeClosedError, PolicyClient, TooManyEpisodesError
from safe_external_env.remote import tokens
from safe_external_env.samplers.interface import handle_of
from testkit import samplers
from testkit.envs import eventually, obs
from testkit.policies import needs
from testkit.servers import Server, answering

from ..conformance.linear_policy import linear_snapshot
from .commands import child, command, run, status_of

NASTY = "left\x1b[2J\nforged\x9b"


@pytest.fixture(autouse=True)
def no_tokens(monkeypatch):
    for variable in (tokens.CLIENT, tokens.OPERATOR):
        monkeypatch.delenv(variable, raising=False)


def test_status_shows_each_rig_with_its_last_abort():
    with answering(Server(max_concurrent=5)) as server, PolicyClient(server.address, "remote", name="left") as client:
        with contextlib.suppress(OSError), client.episode() as episode:
            episode.get_action(obs(1))
            raise OSError("the cable is pulled")
        client.get_action(client.start_episode(), obs(1))
        eventually(lambda: server.episode_stats().aborted)
        status, out, _ = run("status", server.address)
    [row] = [line.split() for line in out.splitlines() if line.startswith("left ")]
    assert (status, row[1], row[3:5]) == (0, "connected", ["remote", "1"])
    assert out.startswith("Training;") and "1 of 5 open" in out and "1 aborted" in out
    assert "left: last aborted at " in out and "the cable is pulled" in out


def test_status_warns_of_a_rig_that_moves_during_a_pause_and_of_a_shared_name():
    with answering(Server()) as server, contextlib.ExitStack() as stack:
        for name in ("left", "left", "right"):
            stack.enter_context(PolicyClient(server.address, "remote", name=name)).start_episode()
        run("pause", server.address)
        assert run("status", server.address).out.startswith("Training, PAUSED;")
        run("resume", server.address, "left")
        out = run("status", server.address).out
    assert out.startswith("Training, paused EXCEPT FOR left;")
    assert "left: 2 clients are connected" in out and "right:" not in out


@needs("onnxruntime")
def test_status_shows_how_old_the_weights_are(monkeypatch):
    with answering(Server()) as server:
        handle = handle_of(server)
        handle.snapshots.publish(linear_snapshot(server.observation_space, server.action_space, 21), True)
        eventually(lambda: status_of(server.address)["weights_version"] == 21)
        later = handle.clock.now() + 180
        monkeypatch.setattr(handle.clock, "now", lambda: later)
        assert "weights' version 21, from 3 min ago" in run("status", server.address).out


def test_pausing_one_rig_with_abort_runs_its_hook_and_leaves_the_other_moving():
    stops = []
    with (
        answering(Server()) as server,
        PolicyClient(server.address, "remote", name="left", on_episode_closed=stops.append) as left,
        PolicyClient(server.address, "remote", name="right", on_episode_closed=stops.append) as right,
    ):
        stopped, moving = left.start_episode("stopped"), right.start_episode()
        assert "may finish: 1" in run("pause", server.address, "left").out
        assert run("pause", server.address, "left", "--abort") == (0, "Paused rig left.\n", "")
        eventually(lambda: stops)
        assert [(report.episode_id, report.outcome) for report in stops] == [("stopped", "aborted")]
        pytest.raises(EpisodeClosedError, left.get_action, stopped, obs(1)).match("pause")
        pytest.raises(TooManyEpisodesError, left.start_episode, timeout=0.05).match("paused")
        assert right.get_action(moving, obs(2)) == 2
        assert {name: rig["paused"] for name, rig in status_of(server.address)["rigs"].items()} == {
            "left": True,
            "right": False,
        }
        assert run("resume", server.address, "left").status == 0
        assert left.get_action(left.start_episode(timeout=30), obs(3)) == 3


@pytest.mark.parametrize("name", ["status", "pause", "resume"])
@pytest.mark.parametrize("token", ["for clients", "wrong", ""])
def test_only_the_operators_token_is_accepted(monkeypatch, name, token):
    with answering(Server(token="for clients", operator_token="for operators")) as server:
        if name == "resume":
            server.pause()
        before = server.episode_stats().paused
        monkeypatch.setenv(tokens.CLIENT, "for clients")
        monkeypatch.setenv(tokens.OPERATOR, token)
        status, out, err = run(name, server.address)
        assert (status, out, server.episode_stats().paused) == (1, "", before) and tokens.OPERATOR in err
        monkeypatch.setenv(tokens.OPERATOR, "for operators")
        assert (run(name, server.address).status, server.episode_stats().paused) == (0, name == "pause")


def test_names_and_reasons_stay_plain_text():
    with answering(Server()) as server, PolicyClient(server.address, "remote", name=NASTY) as client:
        with contextlib.suppress(OSError), client.episode():
            raise OSError(NASTY)
        eventually(lambda: server.episode_stats().aborted)
        assert list(status_of(server.address)["rigs"]) == [NASTY]
        results = [
            run("status", server.address),
            run("status", server.address, "--json"),
            run("pause", server.address, NASTY),
            run("pause", server.address, f"other {NASTY}"),
            run(NASTY),
        ]
    assert [result.status for result in results] == [0, 0, 0, 2, 2]
    for _, out, err in results:
        lines = (out + err).split("\n")
        assert all(line.isprintable() and not line.startswith("forged") for line in lines)
        assert "forged" in out + err


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ((), "COMMAND"),
        (("status",), "ADDRESS"),
        (("status", "ftp://trainer"), "ws://trainer:9900"),
        (("pause", "127.0.0.1:1", "--token", "secret"), "unrecognized"),
    ],
)
def test_bad_input_gets_one_line_and_a_status_of_two(arguments, says):
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and says in err


def test_a_server_that_is_not_there_gives_a_status_of_one():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        status, _, err = run("status", f"127.0.0.1:{unused.getsockname()[1]}")
    assert (status, err.count("\n")) == (1, 1) and "cannot be reached" in err


def test_watching_goes_on_while_the_server_is_away_and_ends_at_ctrl_c():
    with answering(Server()) as server, command("status", server.address, "--watch", "--json") as watch:
        assert json.loads(watch.stdout.readline())["type"] == "status"
        server.close()
        assert any(json.loads(watch.stdout.readline())["type"] == "error" for _ in range(30))
        watch.send_signal(signal.SIGINT)
        assert watch.wait(30) == 130


RIG = """
import contextlib, time
from safe_external_env import EpisodeClosedError, connect
from testkit.envs import Rig, obs

def drive(env):
    for _ in range(100_000):
        with contextlib.suppress(EpisodeClosedError), env.episode() as episode:
            for t in range(5):
                episode.get_action(obs(t))
                episode.log_returns(1)
                time.sleep(0.005)
            episode.end(obs(5))

connect(Rig(drive), sys.argv[1], name=sys.argv[2], inference_mode="remote", link_timeout=30)
"""


@samplers.needs_runner
@pytest.mark.slow
def test_three_rigs_that_train_are_shown_during_an_update_after_a_kill_and_after_the_return(ray_cluster):
    updating, go_on, done = threading.Event(), threading.Event(), threading.Event()
    with contextlib.ExitStack() as stack:
        algorithm = stack.enter_context(samplers.built(samplers.configure("runner", lambda context: Server())))
        server = algorithm.env_runner.env.handle.env
        update = algorithm.learner_group.update

        def held_update(*args, **kwargs):
            updating.set()
            assert go_on.wait(100)
            return update(*args, **kwargs)

        def train():
            while not done.is_set():
                algorithm.train()

        def rigs():
            return status_of(server.address)["rigs"]

        algorithm.learner_group.update = held_update
        trainer = threading.Thread(target=train)
        trainer.start()
        eventually(server.is_alive)
        server.pause()  # Until all three are there.
        processes = {name: stack.enter_context(child(RIG, server.address, name)) for name in ("a", "b", "c")}
        stack.callback(trainer.join)
        stack.callback(server.resume)  # Or a failure during the pause would leave the trainer waiting for ever.
        stack.callback(go_on.set)
        stack.callback(done.set)
        eventually(lambda: len(rigs()) == 3)  # Not the count of waiting starts, since a rig may hold its own back.
        assert run("resume", server.address).status == 0

        assert updating.wait(100)
        eventually(lambda: all((rig["since_last_step"] or 0) > 1 for rig in rigs().values()))  # They wait for it.
        status = status_of(server.address)
        assert (status["trains"], status["counts"]["open"], list(status["rigs"])) == (True, 3, ["a", "b", "c"])
        for rig in status["rigs"].values():
            assert (rig["connected"], rig["mode"], rig["open_episodes"]) == (True, "remote", 1)
            assert rig["steps"] > 0

        processes["b"].kill()
        eventually(lambda: not rigs()["b"]["connected"] and rigs()["b"]["last_abort"])
        killed = rigs()["b"]
        assert killed["open_episodes"] == 0 and "is lost" in killed["last_abort"]["reason"]
        assert [rig["connected"] for rig in rigs().values()] == [True, False, True]

        go_on.set()
        stack.enter_context(child(RIG, server.address, "b"))
        eventually(lambda: (rigs()["b"]["weights_version"] or 0) > (status["weights_version"] or 0))
        back = rigs()
        assert list(back) == ["a", "b", "c"] and (back["b"]["connected"], back["b"]["gone"]) == (True, None)
        assert back["b"]["steps"] > killed["steps"] and back["b"]["last_abort"]["time"] == killed["last_abort"]["time"]
