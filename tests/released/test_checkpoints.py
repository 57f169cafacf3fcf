"""Checkpoints hold our classes by their module's path, and a script's own subclass by value."""

import functools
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

from .save_checkpoints import best_actions

ROOT = Path(__file__).parents[2]
RELEASES = {"0.1.0": "0581990", "0.2.0": "c426505", "0.3.0": "5069b8b"}

pytestmark = [needs_runner, pytest.mark.slow, pytest.mark.timeout(400)]
long = pytest.mark.long
samplers = pytest.mark.parametrize("sampler", ["swap alone", "runner", "multi-agent runner"])


def save_with(package_parent, folder):
    variables = {
        "PYTHONPATH": os.pathsep.join([str(package_parent), os.environ["PYTHONPATH"]]),
        "RAY_ADDRESS": ray.get_runtime_context().gcs_address,
    }
    command = [sys.executable, Path(__file__).with_name("save_checkpoints.py"), folder]
    subprocess.run(command, env={**os.environ, **variables}, check=True, timeout=300)
    assert Path((folder / "package").read_text()).parents[1] == package_parent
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
    return save_with(source, tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def saved_by(ray_cluster, tmp_path_factory):
    @functools.cache
    def folder(version):
        if version == "current":
            return save_with(ROOT, tmp_path_factory.mktemp("current"))
        return save_with_release(version, tmp_path_factory)

    return folder


@samplers
@pytest.mark.parametrize(
    "version", [pytest.param(v, marks=() if v == "0.3.0" else long) for v in [*RELEASES, "current"]]
)
def test_a_checkpoint_loads_with_the_same_weights_and_actions_and_trains_on(saved_by, version, sampler):
    folder = saved_by(version) / sampler
    saved = flat(pickle.loads((folder / "weights").read_bytes()))
    algorithm = Algorithm.from_checkpoint(str(folder / "checkpoint"))
    try:
        assert len(saved) > 10
        np.testing.assert_array_equal(flat(algorithm.env_runner.module.get_state()), saved)
        assert type(algorithm.env_runner).__name__.startswith("External")
        actions = flat(pickle.loads((folder / "actions").read_bytes()))
        assert sampler != "swap alone" or len(set(actions)) == 8
        np.testing.assert_allclose(flat(best_actions(algorithm, folder)), actions, atol=1e-5)
        result = algorithm.train()
        assert (result["training_iteration"], mean_return(result)) == (2, 4)
        assert steps_sampled(result) >= 64
        assert (flat(algorithm.env_runner.module.get_state()) != saved).any()
    finally:
        algorithm.stop()
    assert (folder / "ended").exists()
    assert (folder / "closed").read_text() == "0 open"


@long
def test_a_released_class_also_trains_on_a_remote_runner(saved_by):
    """It is then pickled again, with the release's guards inside it."""
    loaded = Algorithm.from_checkpoint(str(saved_by("0.1.0") / "runner" / "checkpoint"))
    loaded.stop()
    with built(loaded.config.copy(copy_frozen=False).env_runners(num_env_runners=1)) as algorithm:
        assert mean_return(algorithm.train()) == 4


def inner_modules(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {name for path in files for name in re.findall(rb"safe_external_env(?:\.\w+)+", path.read_bytes())}


@long
@samplers
def test_a_new_checkpoint_names_only_the_top_level(saved_by, sampler):
    assert inner_modules(saved_by("0.1.0") / sampler / "checkpoint")
    assert inner_modules(saved_by("current") / sampler / "checkpoint") == set()
