"""A user's program: ``script.py PLACE ROUTE LOG``. It starts an env in that place, and ends by that route."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

place, route, log = sys.argv[1:]
if place == "local":
    sys.modules["ray"] = None  # As on a rig that has none; and it takes seconds to import.

from testkit.envs import Rig, eventually, obs  # noqa: E402


def note(text):
    with open(log, "a") as file:
        file.write(f"{time.time()} {os.getpid()} {text}\n")


class Device(Rig):
    def __init__(self, config=None):
        evaluates = route == "evaluate" and config.worker_index == 0
        self.note = (lambda text: None) if evaluates else note
        super().__init__(exclusive=None if evaluates else log, realtime=place == "realtime")

    def run(self):
        self.note("running")
        self.start_episode("idle")
        with self.episode("busy") as episode:
            while route != "run raises":
                episode.get_action(obs(0))
                time.sleep(0.005)
            self.closing.wait()
            raise OSError("the cable is out")

    def on_episode_closed(self, report):
        time.sleep(2 if route == "slow hooks" else 0.2)  # A motor takes a moment to ramp down.
        self.note(report.episode_id)

    def close(self):
        self.note("closed")
        time.sleep(60 if route == "stuck close" else 0)


def started():
    env = Device()
    env.start()
    eventually(lambda: env.episode_stats().open == 2)
    return env


class Runner:
    """Holds an env as RLlib's runners do, and needs no PyTorch."""

    def start(self):
        self.env = started()

    def break_the_driver(self):
        self.env.closing.set()


class Owner:
    """Owns the runner, as a Tune trial or a user's actor does."""

    def start(self):
        self.runner = ray.remote(Runner).remote()
        ray.get(self.runner.start.remote())

    def start_in_a_task(self):
        self.runner = ray.get(ray.remote(new_runner).remote())[0]


def new_runner():
    runner = ray.remote(Runner).remote()
    ray.get(runner.start.remote())
    return [runner]


def logged(text):
    with open(log) as file:
        return [int(line.split()[1]) for line in file if line.endswith(f" {text}\n")]


def carry_on():
    """Until the test sends its signal."""
    note("ready")
    for _ in range(1200):
        algorithm.train() if algorithm else time.sleep(0.05)


# A background job starts with SIGINT ignored, and nohup's with SIGHUP.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_IGN if route == "nohup" else signal.SIG_DFL)
algorithm = None
if place != "local":
    import ray

    if "RAY_ADDRESS" in os.environ:
        ray.init(namespace=log)
    else:
        ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100_000_000)
    assert ray.util.get_node_ip_address() == "127.0.0.1"
if route == "own handler":
    signal.signal(signal.SIGTERM, lambda *_: (signal.signal(signal.SIGTERM, signal.SIG_IGN), sys.exit(7)))
elif route == "os._exit at SIGTERM":
    signal.signal(signal.SIGTERM, lambda *_: os._exit(3))

if place in ("local", "local with ray"):
    env = None if route.startswith("trainer") else started()
elif place == "actor":
    [runner] = new_runner()
elif place == "task":
    [runner] = ray.get(ray.remote(new_runner).remote())
elif place in ("trial", "detached", "task of a detached actor"):
    options = {} if place == "trial" else {"name": "owner", "lifetime": "detached"}
    owner = ray.remote(Owner).options(**options).remote()
    ray.get((owner.start_in_a_task if "task" in place else owner.start).remote())
else:
    from testkit.samplers import configure

    sampler, _, where = place.partition(", ")
    config = configure("runner" if sampler == "realtime" else sampler, Device, runners=0 if where else 1)
    if route == "evaluate":
        config.evaluation(evaluation_interval=1, evaluation_duration=8, evaluation_duration_unit="timesteps")
    algorithm = (getattr(config, "build_algo", None) or config.build)()
    algorithm.train()
    group = getattr(algorithm, "env_runner_group", None) or algorithm.workers
    manager = getattr(group, "_worker_manager", None) or group._WorkerSet__worker_manager
    runner = next(iter(manager.actors().values()), None)

if route in ("wait", "own handler", "os._exit at SIGTERM", "nohup", "stuck close", "slow hooks"):
    carry_on()
elif route == "wait, then stop":
    try:
        carry_on()
    finally:
        algorithm.stop()
elif route == "wait, then linger":
    try:
        carry_on()
    finally:
        time.sleep(60)
elif route == "next env":
    note("ready")
    eventually(lambda: env.episode_stats().open == 0)
    Rig().start_episode()
    note("a motor was started")
elif route.startswith("trainer"):

    def train():
        env = started()
        if route == "trainer and a blocked thread":
            threading.Thread(target=env.get_action, args=("idle", obs(0))).start()
        ready.set()
        threading.main_thread().join()
        time.sleep(0.3)
        note(f"still open: {env.episode_stats().open}")

    ready = threading.Event()
    threading.Thread(target=train).start()
    ready.wait()

note("ending")
if route == "stop":
    algorithm.stop()
    note("stopped")
elif route == "exception":
    raise RuntimeError("the program's own")
elif route == "os._exit":
    os._exit(3)
elif route == "run raises":
    env.closing.set() if place == "local" else runner.break_the_driver.remote()
    eventually(lambda: logged("busy") and logged("idle"))
    note("went on")
elif route == "sigterm in a hook":
    env.on_episode_closed = lambda report: (
        report.episode_id == "idle" and os.kill(os.getpid(), signal.SIGTERM),
        Device.on_episode_closed(env, report),
    )
    env.end_episode("idle", None)
    time.sleep(60)
elif route == "hooks wait for each other":
    extras = [env.start_episode() for _ in range(3)]  # More than the main thread and the driver's could run.
    everyone = threading.Barrier(5)
    env.on_episode_closed = lambda report: (everyone.wait(20), report.episode_id in extras or note(report.episode_id))
elif route == "blocked executor":
    ThreadPoolExecutor().submit(env.get_action, "idle", obs(0))
elif route == "fork":
    if os.fork() == 0:
        try:
            env.get_action("idle", obs(0))
        except RuntimeError as error:
            note("the child was refused" if "fork" in str(error) else repr(error))
        env.close()
        sys.exit()
    os.wait()
elif route == "ray.shutdown":
    ray.shutdown()
elif route == "ray.kill":
    ray.kill(runner)
elif route.startswith("runner"):
    if route == "runner ends":
        runner.__ray_terminate__.remote()
    else:
        os.kill(logged("running")[0], getattr(signal, route.split()[-1]))
    eventually(lambda: logged("closed"))
    note("went on")
