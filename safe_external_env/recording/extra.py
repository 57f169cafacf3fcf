"""The check for the optional dependency, which the rest of this package imports only once it has passed."""

from __future__ import annotations

import importlib
import importlib.metadata
import re

# An upgrade of this package without its extra leaves older ones in place. With such an mcap, every write fails.
OLDEST = {"mcap": (1, 5), "matplotlib": (3, 6)}


def require(module: str, purpose: str) -> None:
    needed = f"{module}>={'.'.join(map(str, OLDEST[module]))}"
    remedy = f'Install this package with its extra [record], or run: pip install "{needed}"'
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {module}, which cannot be imported ({error}). {remedy}") from None
    try:
        installed = importlib.metadata.version(module)
    except importlib.metadata.PackageNotFoundError:  # As in a program that was bundled into one file.
        return
    if tuple(map(int, re.findall(r"\d+", installed))) < OLDEST[module]:
        raise ImportError(f"{purpose} needs {needed}, but {installed} is installed. {remedy}")
