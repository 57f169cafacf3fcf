"""Runs a function once a module has been imported, without importing it. Python has no call for that."""

from __future__ import annotations

import importlib.util
import sys
import threading
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable


def after_import(name: str, function: Callable[[], None]) -> None:
    """Call ``function`` now if the module is loaded, or else at the end of its import."""
    if sys.modules.get(name) is not None:
        function()
    else:
        sys.meta_path.insert(0, _Watcher(name, function))


class _Watcher:
    """A finder that leaves the finding to the others, and only adds to what their loader does."""

    def __init__(self, name: str, function: Callable[[], None]) -> None:
        self._name, self._function = name, function
        self._this_thread = threading.local()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or getattr(self._this_thread, "is_asking", False):
            return None
        self._this_thread.is_asking = True  # The next line asks this finder too.
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._this_thread.is_asking = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._function)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, function: Callable[[], None]) -> None:
        self._loader, self._function = loader, function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        # Python does this only after we return, and code that the function imports may say `ray.rllib.x`.
        parent, _, child = module.__name__.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
        self._function()
