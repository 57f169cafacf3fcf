"""The shutdown table under Ray. A bare actor stands in for the runner, so these need no PyTorch."""

import time
from signal import SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM

import pytest
import ray

from safe_external_env.rllib.versions import RAY
from testkit.envs import eventually

from ...process.program import PATIENCE, SAFE_STOP, Program

pytestmark = pytest.mark.slow
long, every_version = pytest.mark.long, pytest.mark.every_version
idle_workers_hear_signals = pytest.mark.skipif(RAY < (2, 3), reason="an idle worker of Ray 2.2 handles no signal")


@pytest.fixture
def address(ray_cluster):
    """Of a cluster that the script joins, and that outlives it."""
    return ray._private.worker.global_worker.node.gcs_address


def name(value):
    return getattr(value, "name", None)


def assert_safe_stop(program, *afterwards):
    program.finish()
    program.assert_hooks_ran(*afterwards)


@pytest.mark.parametrize(
    ("number", "target"),
    [
        pytest.param(SIGINT, "script", marks=long),
        (SIGINT, "group"),
        (SIGTERM, "script"),
        pytest.param(SIGTERM, "group", marks=every_version),
        pytest.param(SIGHUP, "script", marks=long),
        pytest.param(SIGHUP, "group", marks=long),
    ],
    ids=name,
)
def test_a_signal_to_a_script_that_started_ray(tmp_path, number, target):
    with Program(tmp_path, "actor") as program:
        program.send(number, target)
        assert_safe_stop(program)


def test_the_script_waits_for_the_hooks_though_a_closed_terminal_ended_its_ray_first(tmp_path):
    with Program(tmp_path, "actor", "slow hooks") as program:
        program.send(SIGSTOP)
        assert len(program.ray_processes()) == 2
        program.send(SIGHUP, "group")
        eventually(lambda: not program.ray_processes())
        program.send(SIGCONT)
        assert program.process.wait(PATIENCE) == -SIGHUP
        assert program.events == SAFE_STOP


@pytest.mark.parametrize("number", [SIGINT, SIGTERM, pytest.param(SIGHUP, marks=long)], ids=name)
def test_a_signal_to_a_script_that_joined_a_cluster(tmp_path, address, number):
    with Program(tmp_path, "actor", address=address) as program:
        program.send(number)  # The script is alone in its group.
        assert_safe_stop(program)


@pytest.mark.parametrize(
    ("number", "target"),
    [(SIGTERM, "group"), pytest.param(SIGTERM, "script", marks=long), pytest.param(SIGHUP, "group", marks=long)],
    ids=name,
)
def test_a_signal_with_a_local_env(tmp_path, number, target):
    with Program(tmp_path, "local with ray") as program:
        program.send(number, target)
        assert_safe_stop(program)


def test_the_users_handler_is_left_alone(tmp_path, address):
    with Program(tmp_path, "actor", "own handler", address) as program:
        program.send(SIGTERM)
        assert_safe_stop(program)
        assert program.process.returncode == 7


@long
def test_a_script_that_lingers_after_its_ray_has_gone(tmp_path):
    with Program(tmp_path, "actor", "wait, then linger") as program:
        program.send(SIGTERM, "group")
        program.wait_for("closed")
        program.assert_hooks_ran()


@long
def test_the_script_takes_its_ray_with_it(tmp_path):
    with Program(tmp_path, "detached", "end") as program:
        assert_safe_stop(program)


@pytest.mark.parametrize(
    ("route", "number", "status"),
    [
        pytest.param("wait", SIGKILL, -SIGKILL, marks=every_version),
        pytest.param("os._exit at SIGTERM", SIGTERM, 3, marks=long),
    ],
    ids=["SIGKILL", "os._exit"],
)
def test_the_hooks_run_when_the_script_dies_unless_ray_ends_the_runner_first(tmp_path, route, number, status):
    with Program(tmp_path, "actor", route, raylet_check=3600) as program:
        program.suspend_ray()
        program.send(number)
        assert program.process.wait(PATIENCE) == status
        program.assert_hooks_run_soon()


@pytest.mark.parametrize(("place", "route"), [("actor", "end"), ("trial", "exception"), ("task", "end")])
def test_the_script_ends_and_the_cluster_goes_on(tmp_path, address, place, route):
    with Program(tmp_path, place, route, address) as program:
        assert_safe_stop(program)


@pytest.mark.parametrize(
    "route",
    [
        "runner ends",
        pytest.param("runner gets SIGTERM", marks=idle_workers_hear_signals),
        pytest.param("runner gets SIGHUP", marks=[idle_workers_hear_signals, long]),
    ],
)
def test_the_runner_ends_and_the_script_goes_on(tmp_path, address, route):
    with Program(tmp_path, "actor", route, address) as program:
        assert_safe_stop(program, "went on")


def test_run_raises(tmp_path, address):
    with Program(tmp_path, "actor", "run raises", address) as program:
        program.finish()
        assert program.events == ["busy", "idle", "went on", "closed"]
        assert program.delay < 3


@pytest.mark.parametrize(
    "route", ["ray.kill", *(pytest.param(own, marks=long) for own in ("ray.shutdown", "os._exit"))]
)
def test_a_runner_that_ray_kills_outright_frees_its_device_and_does_not_hold_up_the_script(tmp_path, address, route):
    with Program(tmp_path, "actor", route, address) as program:
        assert program.finish() == (3 if route == "os._exit" else 0)
        assert len(set(program.events)) == len(program.events)


@pytest.mark.parametrize("target", ["script", pytest.param("group", marks=long)])
def test_sigkill_ends_the_runner_and_frees_the_device(tmp_path, target):
    with Program(tmp_path, "actor") as program:
        program.send(SIGKILL, target)
        assert program.finish() == -SIGKILL
        assert len(set(program.events)) == len(program.events)  # Ray may end the runner at any point of its hooks.


@pytest.mark.parametrize("place", ["detached", pytest.param("task of a detached actor", marks=long)])
def test_an_env_under_a_detached_actor_outlives_the_script(tmp_path, address, place):
    with Program(tmp_path, place, "end", address) as program:
        program.wait_for("ending")
        owner = ray.get_actor("owner", namespace=str(program.log))
        try:
            assert program.process.wait(30) == 0
            time.sleep(1)
            assert program.events == []
            assert program.env_lives() or place != "detached"  # Some Rays end a job's tasks with the job.
        finally:
            ray.kill(owner)


@long
def test_a_script_that_stands_still_is_not_taken_for_dead(tmp_path, address):
    with Program(tmp_path, "trial", address=address) as program:
        program.send(SIGSTOP)
        time.sleep(4)
        assert program.events == []
        program.send(SIGCONT)
        program.send(SIGTERM)
        program.finish()
        assert program.events == SAFE_STOP
