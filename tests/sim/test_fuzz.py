"""A short, seeded run of the PTX fuzzer."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import fuzzer_memory_limit, require


@pytest.mark.thorough
def test_only_tkdsl_s_own_errors_come_out():
    require("atheris")
    command = [sys.executable, Path(__file__).with_name("fuzz_ptx.py"), "-seed=1", "-runs=300", fuzzer_memory_limit()]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0 and "Done 300 runs" in run.stderr, run.stdout[-3000:] + run.stderr[-3000:]
