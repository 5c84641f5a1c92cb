"""Helpers shared by the whole test suite."""

import importlib
import os
from types import ModuleType

import pytest


def require(name: str) -> ModuleType:
    """Import an optional dependency: its absence skips the test, but fails it in CI, where a skip would go unseen."""
    if os.environ.get("CI"):
        return importlib.import_module(name)
    module: ModuleType = pytest.importorskip(name)
    return module
