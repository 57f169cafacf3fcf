"""The motor stops first, and then the trainer saves."""

import contextlib
import io
import os
import pickle
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from safe_external_env.rllib.exit import sigterm_watcher
from safe_external_env.rllib.training.progress import Progress, say
from safe_external_env.saves.folder import Folder
from testkit.envs import eventually

from ...cli.commands import run
from .files import contents
from .support import Valve, config_of, connected, free_address, saves_in, served_by, trainer, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def noting_saves(config, log, hold_after=None):
    """Each iteration and each save adds a line to the env's log. Saves after so many never finish."""

    class Noting(config.algo_class):
        def log_result(self, result):
            with open(log, "a") as file:
                print("iteration", file=file)

        def save_to_path(self, path):
            super().save_to_path(path)
            with open(log, "a") as file:
                print("saving", file=file)
            while hold_after is not None and self.iteration > hold_after:
                time.sleep(0.01)

    config.algo_class = Noting
    return config


def lines(log):
    return log.read_text().splitlines() if log.exists() else []


def signal_the_group(process, number):
    """A SIGTERM comes in the worst order: Ray's head never acts on it, and so would report its raylet's end."""
    if number != signal.SIGTERM:
        os.killpg(process.pid, number)
        return
    children = psutil.Process(process.pid).children()
    [raylet] = [child for child in children if child.name() == "raylet"]
    [watcher] = [child for child in children if sigterm_watcher.__file__ in child.cmdline()]
    watcher.terminate()
    eventually(lambda: raylet.status() == psutil.STATUS_STOPPED)
    for each in [process, raylet, *raylet.children()]:
        each.terminate()


class Stalling(Valve):
    """After 50 steps it keeps an episode open and gives no more, so that the runner stays inside sample()."""

    def play(self, number):
        if number <= 10:
            return super().play(number)
        with self.episode() as episode:
            self.note("stalled")
            while True:
                episode.log_returns(0)
                time.sleep(0.01)


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, 130), pytest.param(signal.SIGTERM, None, marks=pytest.mark.long)],
    ids=["Ctrl-C", "SIGTERM to Ray too"],
)
def test_a_remote_drivers_hook_runs_before_the_save(number, status, tmp_path):
    log = tmp_path / "log"
    config = noting_saves(config_of("SAC", Stalling, log=log, realtime=True, tick=0.02), log)
    config.env_runners(num_env_runners=3, sample_timeout_s=None)
    with trainer(config, tmp_path / "run", own_ray=True) as process:
        wait_for(lambda: {"stalled", "iteration"} <= set(lines(log)), process)
        signal_the_group(process, number)
        process.join(45)
        assert process.exitcode not in (None, 0, 1) and status in (None, process.exitcode)
    hook, last = [line for line in lines(log) if line != "iteration"][-2:]
    assert hook.startswith("aborted") and last == "saving"
    assert lines(log).count("built") == 1
    assert Folder(tmp_path / "run").is_whole(saves_in(tmp_path / "run")[-1])


@pytest.mark.long
@pytest.mark.parametrize("listens", [False, True])
def test_a_sigterm_that_ends_ray_during_an_update_stops_the_motor_at_once_and_is_saved_after_it(listens, tmp_path):
    log, address = tmp_path / "log", free_address() if listens else None
    settings = {"log": log, "realtime": True, "tick": 0.02, "length": 10**6}
    config = noting_saves(config_of("PPO", **settings), log)

    class WaitsForRaysEnd(config.get_default_learner_class()):
        def after_gradient_based_update(self, **options):
            with open(log, "a") as file:
                print("updating", file=file)
            [raylet] = [child for child in psutil.Process().children() if child.name() == "raylet"]
            while raylet.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.02)
            time.sleep(1)  # Told of that end, Ray's own code would exit this process within a tenth of a second.
            super().after_gradient_based_update(**options)

    config.learners(learner_class=WaitsForRaysEnd)
    with (
        connected(Valve(settings), address) if listens else contextlib.nullcontext(),
        trainer(config, tmp_path / "run", own_ray=True, listen=address) as process,
    ):
        wait_for(lambda: "updating" in lines(log), process)
        signal_the_group(process, signal.SIGTERM)
        wait_for(lambda: saves_in(tmp_path / "run"), process)
        events = [line.split()[0] for line in lines(log) if line != "built"]
    assert events == ["updating", "aborted", "saving"] and lines(log).count("built") == 1 + listens
    assert saves_in(tmp_path / "run")[0].weights_version == 1


def test_a_rollback_and_then_a_sigterm_reach_two_drivers_whose_runners_wait_for_steps(tmp_path, ray_cluster):
    log, folder = tmp_path / "log", tmp_path / "run"
    config = config_of("PPO", Stalling, log=log, realtime=True, tick=0.02).env_runners(sample_timeout_s=None)

    class Noting(config.algo_class):
        def save_to_path(self, path):
            super().save_to_path(path)
            (path / "served").write_bytes(pickle.dumps(served_by(self)))

        def training_step(self):
            try:
                super().training_step()
            except KeyboardInterrupt:  # The runners would be told of a Ctrl-C, and might hear of it first.
                (tmp_path / "taken for Ctrl-C").touch()
                raise

    def served_at(save):
        return pickle.loads((folder / "saves" / save.name / "served").read_bytes())

    config.algo_class = Noting
    with trainer(config, folder, drivers=2, save_every=1e-9, keep=99) as process:
        wait_for(lambda: lines(log).count("stalled") == 2 and len(saves_in(folder)) >= 2, process)
        assert run("rollback", folder, "0001").status == 0
        wait_for(lambda: saves_in(folder)[-1].rollback_to == "0001", process)
        good, *_, marker = saves_in(folder)
        assert lines(log)[-1] == "stalled"  # Their episodes go on.
        process.terminate()
        process.join(45)
        assert process.exitcode not in (None, 0, 1)
    assert lines(log).count("built") == 2 and lines(log)[-2:] == ["aborted The trainer got SIGTERM."] * 2
    assert not (tmp_path / "taken for Ctrl-C").exists()
    expected = (served_at(good)[0][0], marker.weights_version)
    np.testing.assert_equal([served[:2] for served in served_at(marker)], [expected] * 2)


def test_sigterm_stops_the_rigs_while_the_output_is_blocked(tmp_path, ray_cluster):
    """As after Ctrl-S, or when nothing reads the pipe."""
    log, address = tmp_path / "log", free_address()

    class Blocked(io.StringIO):
        def write(self, text):
            with open(log, "a") as file:
                print("blocked", file=file)
            threading.Event().wait()

    def block_output(**_):
        Progress.refresh = lambda progress: say("A line.")
        sys.stderr = Blocked()

    config = config_of("PPO").callbacks(on_train_result=block_output)
    with (
        connected(Valve({"log": log, "tick": 0.01, "length": 10**6}), address) as rig,
        trainer(config, tmp_path / "run", listen=address) as process,
    ):
        wait_for(lambda: "blocked" in lines(log), process)
        assert rig.open_episodes()
        process.terminate()
        eventually(lambda: not rig.open_episodes(), patience=30)
        assert process.is_alive()


def test_rigs_stop_before_the_save_and_a_second_ctrl_c_leaves_the_earlier_saves_whole(tmp_path, ray_cluster):
    log, folder, address = tmp_path / "log", tmp_path / "run", free_address()
    with connected(Valve({"log": log, "tick": 0.01, "length": 10**6}), address) as rig:
        with trainer(config_of("SAC"), folder, listen=address, steps=20) as process:
            wait_for(lambda: process.exitcode == 0, process)
        before = contents(folder / "saves")
        log.write_text("")
        with trainer(noting_saves(config_of("SAC"), log, hold_after=0), folder, listen=address) as process:
            wait_for(lambda: "iteration" in lines(log), process)
            os.killpg(process.pid, signal.SIGINT)
            wait_for(lambda: "saving" in lines(log) and not rig.open_episodes(), process)
            os.killpg(process.pid, signal.SIGINT)
            process.join(45)
            assert process.exitcode == 130
    assert contents(folder / "saves") == before and len(saves_in(folder)) == 1
