"""What differs on other Rays and Pythons, with no Ray, at the lowest versions, and on Windows.

All tests run on the newest Ray, in the README's environment. ``nox -s "ray(2.38.0)"`` runs one of these sessions, and
arguments after ``--`` go to pytest in place of the session's own.
"""

import configparser
import os
from pathlib import Path

import nox

nox.options.error_on_missing_interpreters = True
nox.options.default_venv_backend = "uv"
# Most of PyTorch and Ray is never imported. Python compiles the rest when it first is, and must keep the result.
os.environ["PIP_COMPILE"] = "0"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def tests(*names):
    """These list what to run, and not what to leave out, since only then does pytest refuse a name that has moved."""
    return [f"tests/{name}" for name in names]


def conformance(*places):
    return [*tests("conformance"), "-k", f"not conformance or {' or '.join(places)}"]


# An old Ray has the old API stack, or a stock runner, in place of our runner. So the tests of that skip themselves.
OLD_RAY = [
    *conformance("base_env", "stock_runner", "this_ray"),
    *tests("rllib", "samplers", "compat", "values/test_spaces.py", "test_examples.py"),
]
OLDEST_RAY_WITH_THE_RUNNER = "2.53.0"
# These reach into RLlib's algorithms, connectors and checkpoints, or use the packages of the export.
RLLIBS_INSIDES = [
    *tests("policies", "rllib/export", "rllib/training", "rllib/warm_start"),
    *tests(*(f"rllib/test_{name}.py" for name in ["choice", "oversight", "pixels", "versions"])),
    *tests(*(f"rllib/runner/test_{name}.py" for name in ["algorithms", "reviewed_settings", "runner", "weights"])),
]
RAYS = {  # The Python that each runs on, and the arguments of each run of pytest.
    "2.2.0": ("3.9", [OLD_RAY]),
    "2.9.3": ("3.11", [OLD_RAY]),
    "2.38.0": ("3.11", [OLD_RAY]),
    "2.45.0": ("3.11", [OLD_RAY]),
    OLDEST_RAY_WITH_THE_RUNNER: ("3.11", [[*conformance("runner", "snapshot"), "-m", "not long"], RLLIBS_INSIDES]),
}
# With no Ray, the env has other base classes, and nothing that a device runs may import it.
NO_RAY = [
    *conformance("play", "connect-local"),
    *tests("cli", "compat", "samplers", "process/test_exclusive.py", "rllib/training/test_folder.py"),
]
# These use a library, or Python 3.9's threads and asyncio.
LOWEST = [
    *conformance("face", "client-remote"),
    *tests("cli", "core", "recording", "remote", "samplers", "values", "process/test_async_close.py"),
]
LOWEST_WITH_ONNX = tests("policies", "cli/test_serve.py", "remote/client/test_local.py")
SHUTDOWN = tests("process", "rllib/exit/test_lifelines.py", "rllib/exit/test_remote_shutdown.py")


def run_tests(session, arguments):
    marks = "not slow and not long or every_version"
    session.run("pytest", "-m", marks, "--durations=10", *(session.posargs or arguments))


def uv_install(session, *arguments):
    """Never PyTorch: uv reads none of pip's settings, and would fetch a CUDA build where they offer a small one."""
    session.run_install("uv", "pip", "install", "-q", *arguments, external=True)


def declared(folder, *extras):
    """What that folder's distribution asks for, with these extras."""
    config = configparser.ConfigParser()
    config.read(Path(folder, "setup.cfg"))
    lists = [config["options"]["install_requires"], *(config["options.extras_require"][name] for name in extras)]
    return [line for lines in lists for line in lines.strip().splitlines()]


def install_lowest(session, requirements):
    """The lowest version of each that has a wheel and suits the others. Returns the file that pins them."""
    pins = Path(session.virtualenv.location, "lowest.txt")  # create_tmp() would set a TMPDIR that Ray refuses.
    wanted = pins.with_suffix(".in")
    wanted.write_text("\n".join(requirements))
    resolve = "uv pip compile --upgrade --resolution lowest-direct --only-binary :all: --no-annotate --no-header"
    session.run_install(*resolve.split(), wanted, "-o", pins, external=True)
    uv_install(session, "-r", pins)
    return pins


@nox.session(venv_backend="venv")
@nox.parametrize("python,version", [nox.param(python, version, id=version) for version, (python, _) in RAYS.items()])
def ray(session, version):
    """As in an existing project: its own pins first, and then this package, which must leave Ray alone."""
    pins = Path(f".ci/ray/{version}.txt").read_text().split()
    [torch] = [pin for pin in pins if pin.startswith("torch==")]
    pins.remove(torch)
    session.install(torch)
    held = []
    if version == OLDEST_RAY_WITH_THE_RUNNER:  # It also has the lowest versions of what only a trainer needs.
        trainers = set(declared(".", "onnx", "torch")) - set(declared("skinny"))
        bounded = [line for line in trainers if ">=" in line and not line.startswith(("ray", "torch"))]
        held = ["-c", install_lowest(session, pins + sorted(bounded)), "msgpack-numpy"]
    else:
        uv_install(session, *pins)
    if version == "2.9.3":  # It imports what setuptools 70 removed, while PyTorch declares a need for 77.
        uv_install(session, "--no-deps", "setuptools==69.5.1")
    uv_install(session, "-e", ".[test]", *held)
    session.run("python", "-W", "ignore", "-c", f"import ray; assert ray.__version__ == '{version}'")
    for arguments in [session.posargs] if session.posargs else RAYS[version][1]:
        run_tests(session, arguments)


@nox.session
def no_ray(session):
    """The distribution for the device."""
    session.install("./skinny[onnx,test]")
    session.run(
        "python", "-c", "from importlib.util import find_spec; assert not any(map(find_spec, ['ray', 'torch']))"
    )
    run_tests(session, NO_RAY)


@nox.session(python="3.9")
def lowest(session):
    """The distribution for the device, at its lower bounds. ONNX Runtime comes second, since it raises NumPy's."""
    for extras, arguments in [(["record"], LOWEST), (["record", "onnx"], LOWEST_WITH_ONNX)]:
        uv_install(session, "-c", install_lowest(session, declared("skinny", *extras)), "./skinny[test]")
        run_tests(session, arguments)


@nox.session(python=["3.12", "3.13"])
def shutdown(session):
    """Each Python ends its threads in its own way. The newest Ray, and no PyTorch."""
    session.install("-e", ".[test]")
    run_tests(session, SHUTDOWN)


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
