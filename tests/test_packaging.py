import configparser
import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import safe_external_env
from testkit import loopback
from testkit.samplers import needs_ray

ROOT = Path(__file__).parents[1]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
SOURCES = pytest.mark.parametrize("source", ["wheel", "git"])


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "-q", *arguments], check=True)


def install(source, site, subdirectory=""):
    """As a user does, but with nothing fetched."""
    if source == "git":
        requirement = f"git+{ROOT.as_uri()}" + (f"#subdirectory={subdirectory}" if subdirectory else "")
    else:
        ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
        clone = shutil.copytree(ROOT, site.with_name(f"{site.name}-clone"), ignore=ignored)
        pip("wheel", *OFFLINE, "--wheel-dir", clone / "dist", clone / subdirectory)  # As `pip install .` does first.
        [requirement] = (clone / "dist").glob("*.whl")
    pip("install", *OFFLINE, "--no-compile", "--target", site, requirement)
    # Nothing else ships: no tests, no benchmarks, and no testkit.
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "safe_external_env"}
    assert files(site) == files(ROOT) or source == "git"  # Which has only what is committed.
    assert Path("safe_external_env/py.typed") in files(site)
    return importlib.metadata.Distribution.at(next(site.glob("*.dist-info")))


def assert_the_command_works(site, folder):
    """It lists what ``PLAY`` records, and uses the installed copy."""

    def run(*command):
        environment = {**os.environ, "PYTHONPATH": str(site), "PYTHONVERBOSE": "1"}  # Which names each file it loads.
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, [
            line for line in done.stderr.splitlines() if not line.startswith(("#", "import "))
        ]
        assert str(site / "safe_external_env") in done.stderr
        assert str(ROOT / "safe_external_env") + os.sep not in done.stderr
        return done.stdout

    assert run(sys.executable, "-c", PLAY) == "1\n"
    assert "first-light" in run(site / "bin" / "safe-external-env", "show", "runs")
    assert safe_external_env.__version__ in run(sys.executable, "-m", "safe_external_env", "--version")


def files(parent):
    paths = (path for path in (parent / "safe_external_env").rglob("*") if path.is_file())
    return {path.relative_to(parent) for path in paths if path.suffix != ".pyc"}


def test_the_skinny_distribution_lacks_only_what_training_needs():
    full, skinny = configparser.ConfigParser(), configparser.ConfigParser()
    full.read(ROOT / "setup.cfg")
    skinny.read(ROOT / "skinny" / "setup.cfg")

    def lines(config, section, key):
        return set(config[section][key].strip().splitlines())

    needs = ("options", "install_requires")
    assert lines(full, *needs) == lines(skinny, *needs) | {"ray[rllib]>=2.2", "tqdm>=4.40"}
    assert lines(skinny, "options.extras_require", "onnx") < lines(full, "options.extras_require", "onnx")
    for same in [
        ("metadata", "version"),
        ("options", "python_requires"),
        ("options.entry_points", "console_scripts"),
        ("options.extras_require", "record"),
        ("options.extras_require", "test"),
    ]:
        assert lines(full, *same) == lines(skinny, *same)


def test_the_import_loads_nothing_that_is_only_needed_later():
    later = {"greenlet", "matplotlib", "mcap", "msgpack", "onnx", "onnxruntime", "torch", "websockets"}
    program = "import sys; sys.modules['ray'] = None; from safe_external_env import ExternalEnv; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert "safe_external_env.env" in loaded
    assert later & set(loaded) == set()


PLAY = """
import sys
sys.modules["ray"] = sys.modules["torch"] = None
import safe_external_env
from gymnasium.spaces import Discrete

class Lamp(safe_external_env.SafeExternalEnv):
    def run(self):
        with self.episode("first-light") as episode:
            episode.end(episode.get_action(0))

print(safe_external_env.play(Lamp(Discrete(2), Discrete(2)), lambda observation: 1, record="runs").ended)
"""


@pytest.mark.slow
@SOURCES
def test_the_skinny_distribution_and_its_command_work_outside_the_checkout_and_asks_for_no_ray(source, tmp_path):
    site = tmp_path / "site"
    distribution = install(source, site, "skinny")
    assert distribution.version == safe_external_env.__version__
    assert [line for line in distribution.requires if line.startswith(("ray", "torch"))] == []
    assert_the_command_works(site, tmp_path)


@needs_ray
@pytest.mark.slow
@pytest.mark.timeout(400)
@SOURCES
def test_an_installed_copy_has_the_command_and_trains_outside_the_checkout(source, tmp_path):
    site = tmp_path / "site"
    assert any(line.startswith("ray[rllib]") for line in install(source, site).requires)
    assert_the_command_works(site, tmp_path)
    program = (ROOT / "examples" / "before_and_after.py").read_text()
    (tmp_path / "train.py").write_text(f"{program}\nprint(sys.modules['safe_external_env'].__file__)\n")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), str(loopback.SITE)])}
    done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "Iteration 3" in done.stdout, done.stderr
    assert str(site) in done.stdout
