"""The motor stops first, and then the trainer saves. Each trainer here starts a Ray of its own, if it needs one."""

import os
import signal
import time

import psutil
import pytest

from safe_external_env.saves.folder import Folder

from ...cli.commands import run
from .files import contents
from .support import Valve, config_of, connected, free_address, saves_in, trainer, wait_for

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
    ("number", "send", "status"),
    [(signal.SIGINT, os.killpg, 130), (signal.SIGTERM, os.kill, None), (signal.SIGTERM, os.killpg, None)],
    ids=["Ctrl-C", "SIGTERM", "SIGTERM to Ray too"],
)
def test_a_remote_drivers_hook_runs_before_the_save(number, send, status, tmp_path):
    log = tmp_path / "log"
    config = noting_saves(config_of("SAC", Stalling, log=log, realtime=True, tick=0.02), log)
    config.env_runners(num_env_runners=3, sample_timeout_s=None)
    with trainer(config, tmp_path / "run") as process:
        wait_for(lambda: {"stalled", "iteration"} <= set(lines(log)), process)
        send(process.pid, number)
        process.join(45)
        assert process.exitcode not in (None, 0, 1) and status in (None, process.exitcode)
    hook, last = [line for line in lines(log) if line != "iteration"][-2:]
    assert hook.startswith("aborted") and last == "saving"
    assert lines(log).count("built") == 1
    assert Folder(tmp_path / "run").is_whole(saves_in(tmp_path / "run")[-1])


def test_a_sigterm_that_ends_ray_during_an_update_stops_the_motor_at_once_and_is_saved_after_it(tmp_path):
    log = tmp_path / "log"
    config = noting_saves(config_of("PPO", log=log, realtime=True, tick=0.02, length=10**6), log)

    class WaitsForRaysEnd(config.get_default_learner_class()):
        def after_gradient_based_update(self, **options):
            with open(log, "a") as file:
                print("updating", file=file)
            [raylet] = [child for child in psutil.Process().children() if child.name() == "raylet"]
            while raylet.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.02)
            super().after_gradient_based_update(**options)

    with trainer(config.learners(learner_class=WaitsForRaysEnd), tmp_path / "run") as process:
        wait_for(lambda: "updating" in lines(log), process)
        os.killpg(process.pid, signal.SIGTERM)
        wait_for(lambda: saves_in(tmp_path / "run"), process)
    assert [line.split()[0] for line in lines(log)] == ["built", "updating", "aborted", "saving"]
    assert saves_in(tmp_path / "run")[0].weights_version == 1


def test_a_rollback_reaches_a_remote_runner_that_waits_for_steps(tmp_path):
    log, folder = tmp_path / "log", tmp_path / "run"
    config = config_of("PPO", Stalling, log=log, realtime=True, tick=0.02).env_runners(sample_timeout_s=None)
    with trainer(config, folder, save_every=1e-9) as process:
        wait_for(lambda: "stalled" in lines(log) and saves_in(folder), process)
        assert run("rollback", folder, "0001").status == 0
        wait_for(lambda: saves_in(folder)[-1].rollback_to == "0001", process)
        assert lines(log)[-1] == "stalled"  # Its episode goes on.


def test_rigs_stop_before_the_save_and_a_second_ctrl_c_leaves_the_earlier_saves_whole(tmp_path):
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
