"""Keeps every Ray that the tests start, in this process or a child, on 127.0.0.1."""

import atexit
import os
import runpy
import shutil
import tempfile
from pathlib import Path

SITE = Path(__file__).with_name("site")


def apply():
    # Ray asks the cloud metadata services where it is, unless this file is in the home folder.
    home = tempfile.mkdtemp(prefix="home-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    runpy.run_path(str(SITE / "sitecustomize.py"))
    os.environ.setdefault("OMP_NUM_THREADS", "1")
