"""The tests on each supported Ray and Python, with no Ray, and on Windows. ``nox -s "ray(2.9.3)"`` runs one session."""

import os
import shutil
from pathlib import Path

import nox

nox.options.error_on_missing_interpreters = True
nox.options.default_venv_backend = "uv|venv"
# Most of PyTorch and Ray is never imported. Python compiles the rest when it first is, and must keep the result.
os.environ["PIP_COMPILE"] = "0"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def tests(*names):
    """A name that has moved is an error, so that no session can quietly run less, or more, than it should."""
    paths = [f"tests/{name}" for name in names]
    if missing := [path for path in paths if not (Path(__file__).parent / path).exists()]:
        raise FileNotFoundError(f"noxfile.py names tests that are not there: {missing}")
    return paths


def without(paths):
    return [f"--ignore={path}" for path in paths]


# Their scripts hide Ray, so one run on each Python is enough.
HIDE_RAY = tests("process/test_play_without_ray.py", "process/test_shutdown.py", "process/test_signals.py")
# These hardly depend on Ray's version. They run on the oldest Ray, on the newest, and with none.
ONLY_AT_THE_ENDS = tests("cli", "core", "policies", "recording", "remote", "samplers/test_play.py", "values")
# Of the conformance suite, only these places depend on the version of Ray or Gymnasium.
ONLY_RLLIBS_PLACES = ["-k", "not conformance or face or base_env or runner or snapshot"]
NEED_NO_RAY = tests("rllib/exit/test_lifelines.py", "rllib/exit/test_sigterm_watcher.py")

BETWEEN_THE_ENDS = [*without(HIDE_RAY + ONLY_AT_THE_ENDS + NEED_NO_RAY), *ONLY_RLLIBS_PLACES]
EVERY_SAMPLER = [*tests("conformance", "samplers"), *ONLY_RLLIBS_PLACES]
RAYS = {  # The Python that each runs on, and its tests.
    "2.2.0": ("3.9", []),
    "2.9.3": ("3.11", BETWEEN_THE_ENDS),
    "2.38.0": ("3.11", BETWEEN_THE_ENDS),
    "2.45.0": ("3.11", [*EVERY_SAMPLER, *tests("rllib/exit/test_algorithm_shutdown.py", "test_existing_code.py")]),
    "2.53.0": (
        "3.11",
        [
            *EVERY_SAMPLER,
            *tests("rllib"),
            *without(NEED_NO_RAY + tests("rllib/test_base_env.py", "rllib/exit/test_remote_shutdown.py")),
        ],
    ),
}
SHUTDOWN = tests(
    "process/test_async_close.py",
    "process/test_exclusive.py",
    "process/test_shutdown.py",
    "process/test_signals.py",
    "rllib/exit/test_lifelines.py",
    "rllib/exit/test_remote_shutdown.py",
)
PYTEST = ["pytest", "-m", "not slow or every_version", "--durations=10"]


@nox.session
def lint(session):
    """Style, strict types, and the direction of imports."""
    session.install("-c", "constraints.txt", "-e", ".[lint,onnx,test]")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports", "--no-logo")


def install_quickly(session, *arguments):
    """Never PyTorch: uv reads none of pip's settings, and would fetch a CUDA build where they offer a small one."""
    if shutil.which("uv"):
        session.run_install("uv", "pip", "install", "-q", *arguments, external=True)
    else:
        session.install(*arguments)


@nox.session(venv_backend="venv")
@nox.parametrize("python,version", [nox.param(python, version, id=version) for version, (python, _) in RAYS.items()])
def ray(session, version):
    # As in an existing project: its own pins first, and then this package, which must leave Ray alone.
    pins = Path(f".ci/ray/{version}.txt").read_text().split()
    [torch] = [pin for pin in pins if pin.startswith("torch==")]
    session.install(torch)
    install_quickly(session, *(pin for pin in pins if pin != torch))
    if version == "2.9.3":  # It imports what setuptools 70 removed, while PyTorch declares a need for 77.
        install_quickly(session, "--no-deps", "setuptools==69.5.1")
    install_quickly(session, "-e", *([".[test,onnx]", "msgpack-numpy"] if version == "2.53.0" else [".[test]"]))
    session.run("python", "-W", "ignore", "-c", f"import ray; assert ray.__version__ == '{version}'")
    session.run(*PYTEST, *(session.posargs or RAYS[version][1]))


@nox.session
def no_ray(session):
    """All that does not need Ray, on the distribution for the device."""
    session.install("./skinny[onnx,test]")
    session.run(
        "python", "-c", "from importlib.util import find_spec; assert not any(map(find_spec, ['ray', 'torch']))"
    )
    session.run(*PYTEST, *(session.posargs or without(HIDE_RAY)))


@nox.session(python=["3.12", "3.13"])
def shutdown(session):
    """Each Python ends its threads in its own way. The newest Ray, and no PyTorch."""
    session.install("-e", ".[test]")
    session.run(*PYTEST, *(session.posargs or SHUTDOWN))


@nox.session(python=False)
def windows(session):
    """Windows' Python under Wine, with no Ray. It needs ``wine``, ``ip``, ``micromamba`` and ``uv``."""
    folder = Path(".nox/windows").resolve()
    python = folder / "python"
    if not python.exists():
        conda = "micromamba create -y -q --platform win-64 -c conda-forge python=3.11"
        session.run(*conda.split(), "-p", python, external=True)
    install = "uv pip install -q --python-platform windows --python-version 3.11 ./skinny[onnx,test]"
    session.run(*install.split(), "--target", python / "Lib" / "site-packages", external=True)
    settings = {
        "WINEPREFIX": str(folder / "prefix"),
        "WINEDEBUG": "-all",
        # Without the first two, Wine offers to download them. NumPy needs more of C's library than Wine's own has.
        "WINEDLLOVERRIDES": "mscoree=;mshtml=;ucrtbase=n,b",
    }
    # In a network of its own, which has only loopback. Python under Wine can write to a pipe, but not to a file.
    script = """
        trap 'wineserver -k || true' EXIT
        ip link set lo up
        wine winecfg -v win10
        wine "$@" </dev/null 2>&1 | cat
    """
    isolated = ["unshare", "--map-root-user", "--net", "bash", "-eo", "pipefail", "-c", script, "wine"]
    pytest = [python / "python.exe", "-m", "pytest", *(session.posargs or tests("windows"))]
    session.run(*isolated, *pytest, env=settings, external=True)


@nox.session(python=False)
def newest(session):
    """In the environment that runs nox, where the README's command has installed the newest Ray."""
    session.run("pytest", "-m", "", *session.posargs)
