"""Checkpoints hold our classes by their module's path, and a script's own subclass by value."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import ray
import tree
from ray.rllib.algorithms.algorithm import Algorithm

from testkit.samplers import built, mean_return, needs_runner, steps_sampled

ROOT = Path(__file__).parents[2]
RELEASES = {"0.1.0": "0581990", "0.2.0": "c426505"}

pytestmark = [needs_runner, pytest.mark.slow, pytest.mark.timeout(400)]
samplers = pytest.mark.parametrize("sampler", ["face", "runner", "multi-agent runner"])


def save_with(package_parent, folder):
    variables = {
        "PYTHONPATH": os.pathsep.join([str(package_parent), os.environ["PYTHONPATH"]]),
        "RAY_ADDRESS": ray.get_runtime_context().gcs_address,
    }
    command = [sys.executable, Path(__file__).with_name("save_checkpoints.py"), folder]
    subprocess.run(command, env={**os.environ, **variables}, check=True, timeout=300)
    return folder


def flat(state):
    return np.concatenate([np.ravel(weights) for weights in tree.flatten(state)])


def save_with_release(version, tmp_path_factory):
    """Saved now, by the release's own code, since RLlib does not load what another Ray has saved."""
    if not (ROOT / ".git").exists():
        pytest.skip("the release is taken from the repository's history")
    source = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", RELEASES[version], "safe_external_env"], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=source, check=True)
    folder = save_with(source, tmp_path_factory.mktemp("released"))
    assert (folder / "version").read_text() == version
    return folder


@pytest.fixture(scope="module")
def released(ray_cluster, tmp_path_factory):
    return save_with_release("0.1.0", tmp_path_factory)


@pytest.fixture(scope="module")
def released_next(ray_cluster, tmp_path_factory):
    return save_with_release("0.2.0", tmp_path_factory)


@pytest.fixture(scope="module")
def current(ray_cluster, tmp_path_factory):
    return save_with(ROOT, tmp_path_factory.mktemp("current"))


@samplers
@pytest.mark.parametrize("saved_by", ["released", "released_next", "current"])
def test_a_checkpoint_loads_with_the_same_weights_and_trains_on(request, saved_by, sampler):
    folder = request.getfixturevalue(saved_by) / sampler
    saved = flat(pickle.loads((folder / "weights").read_bytes()))
    algorithm = Algorithm.from_checkpoint(str(folder / "checkpoint"))
    try:
        assert len(saved) > 10
        np.testing.assert_array_equal(flat(algorithm.env_runner.module.get_state()), saved)
        result = algorithm.train()
        assert (result["training_iteration"], mean_return(result)) == (2, 4)
        assert steps_sampled(result) >= 64
        assert (flat(algorithm.env_runner.module.get_state()) != saved).any()
    finally:
        algorithm.stop()
    assert (folder / "ended").exists()
    assert (folder / "closed").read_text() == "0 open"


def test_a_released_class_also_trains_on_a_remote_runner(released):
    """It is then pickled again, with the release's guards inside it."""
    loaded = Algorithm.from_checkpoint(str(released / "runner" / "checkpoint"))
    loaded.stop()
    with built(loaded.config.copy(copy_frozen=False).env_runners(num_env_runners=1)) as algorithm:
        assert mean_return(algorithm.train()) == 4


def inner_modules(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {name for path in files for name in re.findall(rb"safe_external_env(?:\.\w+)+", path.read_bytes())}


@samplers
def test_a_new_checkpoint_names_only_the_top_level(released, current, sampler):
    assert inner_modules(released / sampler / "checkpoint")
    assert inner_modules(current / sampler / "checkpoint") == set()
