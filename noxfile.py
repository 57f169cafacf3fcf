"""The tests on each supported generation of Ray. ``nox -s "ray(2.9.3)"`` runs one."""

import nox

nox.options.error_on_missing_interpreters = True
nox.options.default_venv_backend = "venv"  # virtualenv no longer builds for Python 3.9.

OLD_RAYS = {"2.2.0": "3.9", "2.9.3": "3.11", "2.38.0": "3.11"}


@nox.session
@nox.parametrize("python,version", [nox.param(python, version, id=version) for version, python in OLD_RAYS.items()])
def ray(session, version):
    # As in an existing project: its own pins first, and then this package, which must leave Ray alone.
    session.install("-r", f".ci/ray/{version}.txt")
    if version == "2.9.3":  # It imports what setuptools 70 removed, while PyTorch declares a need for 77.
        session.install("--no-deps", "setuptools==69.5.1")
    session.install("-e", ".[test]")
    session.run("python", "-W", "ignore", "-c", f"import ray; assert ray.__version__ == '{version}'")
    session.run("pytest", *session.posargs)


@nox.session(python=False)
def newest(session):
    """In the environment that runs nox, where the README's command has installed the newest Ray."""
    session.run("pytest", "-m", "", *session.posargs)
