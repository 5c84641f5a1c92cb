"""A quick, seeded run of the fuzzer, and the inputs that a parser has failed on."""

import subprocess
import sys

import pytest
from fuzz import harness
from support import fuzzer_memory_limit, require

import tkdsl as tk

EMPTY = 'array "f"<>({}) {{}} {{ {} return(single=False) }}'


@pytest.mark.parametrize("runs", [600, pytest.param(200_000, marks=pytest.mark.thorough)])
def test_only_our_own_errors_come_out(runs, tmp_path):
    require("atheris")
    command = [sys.executable, harness.__file__, "all", f"-runs={runs}", "-seed=1", fuzzer_memory_limit()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and f"Done {runs} runs" in done.stderr, done.stderr[-3000:]


@pytest.mark.parametrize(
    "text",
    [
        EMPTY.format("%x: Memory(3, [], None, False)", ""),
        EMPTY.format("%x: 3", ""),
        EMPTY.format("%x: f32[[0] * 99999999999]", ""),
        EMPTY.format("", "%c: f32[] = const(value=1 // 0)"),
        EMPTY.format("", f"%c: f32[] = const(value={'-' * 2000}1)"),
    ],
    ids=lambda text: text[12:50],
)
def test_malformed_ir_is_refused(text):
    with pytest.raises(tk.CompileError, match="cannot read the IR text"):
        harness.read_ir(text.encode())
