"""Tokens come from the environment. On a command line, every user of the machine could read them."""

from __future__ import annotations

import os

CLIENT = "SAFE_EXTERNAL_ENV_TOKEN"
OPERATOR = "SAFE_EXTERNAL_ENV_OPERATOR_TOKEN"


def read(variable: str) -> str | None:
    """None if it is unset or empty."""
    return os.environ.get(variable) or None
