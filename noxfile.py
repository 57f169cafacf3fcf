"""The tests on each supported Ray and Python, and with no Ray. ``nox -s "ray(2.9.3)"`` runs one session."""

import nox

nox.options.error_on_missing_interpreters = True
nox.options.default_venv_backend = "venv"  # virtualenv no longer builds for Python 3.9.

# These hardly depend on Ray's version. They run on the oldest Ray, on the newest, and with none.
ONLY_AT_THE_ENDS = [
    f"--ignore=tests/{path}"
    for path in ("core", "policies", "process/test_shutdown.py", "remote", "test_play.py", "values")
]
EVERY_SAMPLER = ["tests/test_conformance.py", "tests/process/test_algorithm_shutdown.py"]
RAYS = {  # The Python that each runs on, and its tests.
    "2.2.0": ("3.9", []),
    "2.9.3": ("3.11", ONLY_AT_THE_ENDS),
    "2.38.0": ("3.11", ONLY_AT_THE_ENDS),
    "2.45.0": ("3.11", [*EVERY_SAMPLER, "tests/rllib/test_face.py", "tests/test_existing_code.py"]),
    "2.53.0": ("3.11", [*EVERY_SAMPLER, "tests/rllib", "--ignore=tests/rllib/test_base_env.py"]),
}
SHUTDOWN = [f"tests/process/test_{name}.py" for name in ("shutdown", "remote_shutdown", "exclusive", "lifelines")]
PYTEST = ["pytest", "-m", "not slow or every_version"]


@nox.session
@nox.parametrize("python,version", [nox.param(python, version, id=version) for version, (python, _) in RAYS.items()])
def ray(session, version):
    # As in an existing project: its own pins first, and then this package, which must leave Ray alone.
    session.install("-r", f".ci/ray/{version}.txt")
    if version == "2.9.3":  # It imports what setuptools 70 removed, while PyTorch declares a need for 77.
        session.install("--no-deps", "setuptools==69.5.1")
    session.install("-e", ".[test,torch,onnx]" if version == "2.53.0" else ".[test]")
    session.run("python", "-W", "ignore", "-c", f"import ray; assert ray.__version__ == '{version}'")
    session.run(*PYTEST, *(session.posargs or RAYS[version][1]))


@nox.session
def no_ray(session):
    """All that does not need Ray, on the distribution for the device."""
    session.install("./skinny[onnx,test]")
    session.run(
        "python", "-c", "from importlib.util import find_spec; assert not any(map(find_spec, ['ray', 'torch']))"
    )
    session.run(*PYTEST, *session.posargs)


@nox.session(python=["3.12", "3.13"])
def shutdown(session):
    """Each Python ends its threads in its own way. The newest Ray, and no PyTorch."""
    session.install("-e", ".[test]")
    session.run(*PYTEST, *(session.posargs or SHUTDOWN))


@nox.session(python=False)
def newest(session):
    """In the environment that runs nox, where the README's command has installed the newest Ray."""
    session.run("pytest", "-m", "", *session.posargs)
