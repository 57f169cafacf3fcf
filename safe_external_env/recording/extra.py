"""The check for the optional dependency, which the rest of this package imports only once it has passed."""

from __future__ import annotations

import importlib


def require(module: str, purpose: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module}, which cannot be imported ({error}). Install this package with its extra "
            f"[record], or run: pip install {module}"
        ) from None
