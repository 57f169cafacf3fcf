import os

# An export takes seconds, so the connectors serve tests that do not ask otherwise. A cluster's workers inherit this.
os.environ.setdefault("SAFE_EXTERNAL_ENV_SNAPSHOTS", "0")
