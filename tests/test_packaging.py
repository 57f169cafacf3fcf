import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .support import loopback

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_outside_the_checkout(source, tmp_path):
    def pip(*arguments):
        subprocess.run(
            [sys.executable, "-m", "pip", "-q", *arguments, "--no-index", "--no-build-isolation"], check=True
        )

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
        pip("wheel", "--no-deps", "-w", tmp_path, shutil.copytree(ROOT, tmp_path / "source", ignore=ignored))
        [requirement] = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    pip("install", "--no-deps", "--target", site, requirement)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"safe_external_env"}
    assert (site / "safe_external_env" / "py.typed").exists()

    program = (ROOT / "examples" / "before_and_after.py").read_text()
    (tmp_path / "train.py").write_text(f"{program}\nprint(sys.modules['safe_external_env'].__file__)\n")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), str(loopback.SITE)])}
    done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "Iteration 3" in done.stdout, done.stderr
    assert str(site) in done.stdout
