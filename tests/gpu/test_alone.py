"""`gpu` tests outside the worker are kept from each other."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import python_path

CONFTEST = """
from gpu import alone
from tkdsl.runtime import backends

backends.obstacle = lambda backend: None

def pytest_runtest_protocol(item):
    alone.SECONDS = 1 if item.name == "test_hangs" else 600
    return alone.run(item) if alone.is_needed(item) else None
"""
TESTS = """
import os, time, pytest

pytestmark = pytest.mark.gpu

def test_hangs(): time.sleep(600)
def test_dies(): os._exit(9)
def test_skips(): pytest.skip("no second GPU")
def test_passes(): pass
"""


@pytest.mark.thorough
def test_a_hang_or_a_crash_costs_one_test(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_all.py").write_text(TESTS)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu")
    environment = os.environ | {"PYTHONPATH": python_path(*Path(__file__).parents[1:3])}
    command = [sys.executable, "-m", "pytest", "-q", "-rs"]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "2 failed, 1 passed, 1 skipped" in output, output
    assert "hung: no result" in output and "exit status 9" in output and "no second GPU" in output
