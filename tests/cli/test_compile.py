"""`tkdsl compile`, and the handling of files, options and errors that all subcommands share."""

import os
import subprocess
import sys
from pathlib import Path

import attention
import pytest
from support import python_path, require

from tkdsl.cli import main
from tkdsl.ir.parse import from_text
from tkdsl.lowering.cpu import passes as cpu
from tkdsl.lowering.gpu.passes import GRID_PASSES, KERNEL_PASSES

KERNELS = """\
import tkdsl as tk
print("loading")

def triple(x):
    return 3 * x

@tk.kernel(example="f32[N]")
def apply(x, *, function=None, label=""):
    out = tk.empty_like(x)
    for t in tk.grid(tk.tiles(len(x))):
        out[t] = x[t] if function is None else function(x[t]) + len(label)
    return out

if __name__ == "__main__":
    raise SystemExit("this block is not run")
"""
SECOND = "\n@tk.kernel\ndef bare(x):\n    return x + missing\n"


@pytest.fixture(autouse=True)
def files(empty_folder):
    Path("one.py").write_text(KERNELS)
    Path("two.py").write_text(KERNELS + SECOND)
    Path("none.py").write_text("x = 1\n")
    Path("syntax.py").write_text("def f(:\n")
    Path("raises.py").write_text("import a_package_that_is_missing\n")
    Path("exits.py").write_text("raise SystemExit(3)\n")


def test_one_kernel_with_an_example_needs_no_other_argument_and_no_cupy():
    script = "import runpy, sys; sys.modules['cupy'] = None; runpy.run_module('tkdsl', run_name='__main__')"
    environment = os.environ | {"PYTHONPATH": python_path(Path(attention.__file__).parents[1])}

    def tkdsl(*more):
        command = [sys.executable, "-c", script, "compile", attention.__file__, *more]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    assert tkdsl().returncode == 0 and "wgmma" in Path("attention.cu").read_text()
    refused = tkdsl("--emit", "ptx")
    assert refused.returncode == 1 and ".[cuda]" in refused.stderr and len(refused.stderr.splitlines()) == 2
    assert not Path("attention.ptx").exists()


@pytest.mark.parametrize(
    "form, sign",
    [("cu", b"__global__"), ("ptx", b".entry"), ("cubin", b"\x7fELF"), ("sass", b"EXIT"), ("ir", b"grid(")],
)
@pytest.mark.sampled(2)
def test_every_format_goes_to_a_file_or_to_standard_output(form, sign, capsysbinary):
    require("cupy")
    assert main(["compile", "one.py", "--emit", form]) == 0
    assert main(["compile", "two.py:apply", "-o", f"named.{form}"]) == 0
    assert main(["compile", "one.py", "--emit", form, "-o", "-"]) == 0
    assert sign in Path(f"named.{form}").read_bytes()
    assert capsysbinary.readouterr().out == Path(f"apply.{form}").read_bytes()


@pytest.mark.parametrize(
    "options, sign",
    [
        (["--sig", "bf16[N]"], "bf16"),
        (["-D", "function=tk.tanh"], "tanh("),
        (["-D", "function=triple", "-Dlabel='seven!!'"], "value=7.0"),
        (["--schedule", "{'tiles': {'t': 2048}}"], "2048"),
    ],
)
def test_options_reach_the_kernel(options, sign, capsys):
    for given in ([], options):
        assert main(["compile", "one.py", "--emit", "ir", "-o", "-", *given]) == 0
        assert (sign in capsys.readouterr().out) == bool(given)


def test_a_file_imports_its_neighbours(tmp_path, monkeypatch):
    Path("neighbour_of_user.py").write_text(KERNELS)
    Path("user.py").write_text("from neighbour_of_user import apply\n")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert main(["compile", str(tmp_path / "user.py")]) == 0 and Path("apply.cu").exists()


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ("absent.py", ["cannot read absent.py", "No such file", "FILE:KERNEL"]),
        (".", ["cannot read .", "directory"]),
        ("none.py", ["defines no kernel", "@tk.kernel"]),
        ("syntax.py", ["not valid Python", "syntax.py:1", "^"]),
        ("raises.py", ["ModuleNotFoundError", "raises.py:1"]),
        ("exits.py", ["SystemExit", "__main__"]),
        ("two.py", ["several kernels", "two.py:apply or two.py:bare"]),
        ("two.py:other", ["no kernel `other`", "two.py:apply"]),
        ("two.py:triple", ["not a kernel", "@tk.kernel"]),
        ("two.py:bare", ["needs a signature", "--sig"]),
        ("two.py:bare --sig f32[N]", ["`missing` is not defined", "two.py:19", "^^^^^^^"]),
        ("one.py --sig f32[N", ["bad signature", "^"]),
        ("one.py --sig f32[N],f32", ["takes 1", "lists 2"]),
        ("one.py --arch sm_12", ["sm_12", "sm_90a"]),
        ("one.py -D label", ["NAME=VALUE"]),
        ("one.py -D label=true", ["no Python literal", "True"]),
        ("one.py -D function=relu", ["-D function=tk.relu"]),
        ("one.py -D x=1", ["`x` is a run-time parameter", "after `*`"]),
        ("one.py -D lable=1", ["lable", "label"]),
        ("one.py --schedule {'tile':1}", ["not a schedule", "tiles"]),
        ("one.py -o absent/out.cu", ["cannot write absent/out.cu", "-o"]),
        ("one.py -o one.py", ["own source"]),
    ],
)
def test_an_error_is_short_and_leaves_every_file_as_it_was(arguments, expected, capsys):
    Path("out.cu").write_text("earlier")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(["compile", "-o", "out.cu", *arguments.split()]) == 1
    report = capsys.readouterr().err.removeprefix("loading\n")
    assert report.startswith("error: ") and "bug in tkdsl" not in report and len(report.splitlines()) <= 6
    assert [part for part in expected if part not in report] == []
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_with_no_command_the_commands_are_listed(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "Compile a kernel to CUDA C" in capsys.readouterr().err


def test_a_failed_write_leaves_the_old_file(monkeypatch, capsys):
    def disk_full(path, data):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    Path("apply.cu").write_text("earlier")
    before = set(Path().iterdir())
    monkeypatch.setattr(Path, "write_bytes", disk_full)
    assert main(["compile", "one.py"]) == 1 and "No space left" in capsys.readouterr().err
    assert Path("apply.cu").read_text() == "earlier" and set(Path().iterdir()) == before


def test_an_internal_fault_shows_a_traceback_only_on_request(monkeypatch, capsys):
    monkeypatch.setattr("tkdsl.Kernel.compile", lambda *_, **__: 1 / 0)
    assert main(["compile", "one.py"]) == 1 and "--traceback" in capsys.readouterr().err
    with pytest.raises(ZeroDivisionError):
        main(["compile", "one.py", "--traceback"])


def test_the_ir_after_each_pass_is_dumped_and_reads_back():
    Path("dump").mkdir()
    for name in ("apply.999.of_an_earlier_dump.ir", "notes.ir"):
        Path("dump", name).write_text("")
    assert main(["compile", "one.py", "--dump-passes", "dump"]) == 0
    *dumps, kept = sorted(Path("dump").iterdir())
    assert kept.name == "notes.ir"
    assert [path.name.split(".")[-2] for path in dumps] == [run.__name__ for run in KERNEL_PASSES + GRID_PASSES]
    stages = [from_text(path.read_text()).stage.value for path in dumps]
    assert list(dict.fromkeys(stages)) == ["array", "tile", "scheduled"]


def test_the_passes_of_the_cpu_are_dumped_too():
    assert main(["compile", "one.py", "--arch", "cpu", "--dump-passes", "dump"]) == 0
    dumps = sorted(Path("dump").iterdir())
    assert [path.name.split(".")[-2] for path in dumps] == [run.__name__ for run in cpu.KERNEL_PASSES + cpu.TILE_PASSES]
    assert list(dict.fromkeys(from_text(path.read_text()).stage.value for path in dumps)) == ["array", "tile"]
    assert Path("apply.ir").read_text() == dumps[-1].read_text()


@pytest.mark.parametrize("options", [["--emit", "ptx"], ["-o", "out.cu"], ["--header"]])
def test_the_cpu_has_no_format_but_ir(options, capsys):
    assert main(["compile", "one.py", "--arch", "cpu", *options]) == 1
    assert "`ir`" in capsys.readouterr().err


def test_passes_cannot_be_dumped_into_a_file(capsys):
    assert main(["compile", "one.py", "--dump-passes", "none.py"]) == 1
    assert "cannot write into none.py" in capsys.readouterr().err
