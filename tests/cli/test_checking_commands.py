"""`tkdsl check`, `tune`, `doctor` and `cache`."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import uninstall_cuda

from tkdsl.backends import cache
from tkdsl.cli import main

KERNEL = """\
import tkdsl as tk

@tk.kernel(example="f32[N=100]")
def scale(x, *, by=2):
    return x * by

def twice(x):
    return x + x

sizes = {"N": 3}
"""
CHECK = ["check", "my kernel.py", "--backend", "interpreter", "--seconds", "0"]


@pytest.fixture(autouse=True)
def files(empty_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TKDSL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("HYPOTHESIS_STORAGE_DIRECTORY", str(tmp_path / "cache"))
    Path("my kernel.py").write_text(KERNEL)


@pytest.mark.thorough
def test_check_passes_and_leaves_no_files(monkeypatch):
    monkeypatch.delenv("HYPOTHESIS_STORAGE_DIRECTORY")
    command = [sys.executable, "-m", "tkdsl", *CHECK, "--reference", "twice"]
    assert "passed its examples" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert set(os.listdir()) <= {"my kernel.py", "cache"}


def test_check_fails_with_a_command_that_fails_the_same_way(capsys):
    assert main([*CHECK, "--reference", "twice", "--strategies", "sizes", "-D", "by=3"]) == 1
    report = capsys.readouterr().err
    assert "worst element" in report and "N=3" in report
    assert main(shlex.split(report.splitlines()[-1])[1:]) == 1 and capsys.readouterr().err == report
    assert main([*CHECK, "--reference", "thrice"]) == 1 and "defines no `thrice`" in capsys.readouterr().err


def test_tune_writes_a_file_that_run_takes_and_the_cache_shows_and_clears(capsys):
    assert main(["tune", "my kernel.py", "--backend", "cpu", "--candidates", "1", "--json", "-o", "best.json"]) == 0
    assert json.loads(capsys.readouterr().out)["trials"][0]["seconds"] > 0
    assert main(["run", "my kernel.py", "--schedule", "best.json"]) == 0
    assert main(["compile", "my kernel.py", "--schedule", "best.json"]) == 1
    assert "for the target `cpu`" in capsys.readouterr().err
    assert main(["tune", "my kernel.py", "-o", "my kernel.py"]) == 1 and Path("my kernel.py").read_text() == KERNEL
    assert main(["cache"]) == 0 and "tuned schedules" in capsys.readouterr().out
    assert main(["cache", "--json"]) == 0 and json.loads(capsys.readouterr().out)["kinds"]["tuned"]["entries"] == 1
    assert main(["cache", "clear"]) == 0 and "removed" in capsys.readouterr().out and not cache.entries()


@pytest.fixture
def without_cuda(monkeypatch):
    uninstall_cuda(monkeypatch)


def test_doctor_tests_what_is_present_and_says_how_to_get_the_rest(without_cuda, capsys):
    assert main(["doctor", "--json"]) == 0
    found = {finding["name"]: finding for finding in json.loads(capsys.readouterr().out)}
    assert [found[name]["status"] for name in ("numpy", "cache", "interpreter", "cpu")] == ["ok"] * 4
    assert all(
        found[name]["status"] == "missing" and "pip install" in found[name]["remedy"] for name in ("NVRTC", "sim")
    )


def test_doctor_reports_a_failing_back_end_and_a_useless_cache(without_cuda, monkeypatch, capsys):
    monkeypatch.setenv("TKDSL_NUM_THREADS", "many")
    monkeypatch.setenv("TKDSL_CACHE_DIR", "my kernel.py")
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert "FAILED   cpu" in report and "TKDSL_NUM_THREADS is 'many'" in report and "nothing can be kept" in report
