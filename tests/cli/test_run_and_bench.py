"""`tkdsl run` and `tkdsl bench`."""

import json
from pathlib import Path

import numpy as np
import pytest

from tkdsl.cli import main

KERNEL = """\
import tkdsl as tk

@tk.kernel(example="f32[N=5], f32[N], f32")
def axpy(x, y, a, *, both=False):
    if both:
        y += a * x
    return a * x
"""


@pytest.fixture(autouse=True)
def files(empty_folder):
    Path("axpy.py").write_text(KERNEL)
    np.save("x.npy", np.arange(3, dtype=np.float32))
    np.save("pickled.npy", np.array([{}]))


def test_files_set_the_sizes_of_random_inputs(capsys):
    assert main(["run", "axpy.py", "x.npy", "a=2", "-o", "out.npy"]) == 0
    assert "y: float32[3]" in capsys.readouterr().out
    assert np.load("out.npy").tolist() == [0, 2, 4]


def test_written_arguments_are_saved_too():
    assert main(["run", "axpy.py", "x.npy", "x.npy", "2", "-D", "both=True", "-o", "out.npz"]) == 0
    assert {name: x.tolist() for name, x in np.load("out.npz").items()} == {"result": [0, 2, 4], "y": [0, 3, 6]}


def test_a_written_argument_is_saved_even_if_its_values_stay_the_same():
    assert main(["run", "axpy.py", "x.npy", "x.npy", "0", "-D", "both=True", "-o", "out.npz"]) == 0
    assert np.load("out.npz")["y"].tolist() == [0, 1, 2]


def test_inputs_may_follow_options_and_be_infinite():
    assert main(["run", "axpy.py", "--backend", "interpreter", "x.npy", "-o", "out.npy", "a=-inf"]) == 0
    assert np.load("out.npy")[1:].tolist() == [-np.inf] * 2


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["missing.npy"], "cannot read missing.npy"),
        (["pickled.npy"], "cannot read pickled.npy"),
        (["z=1"], "no parameter to go to"),
        (["--backend", "abacus"], "no back end named"),
        (["-D", "both=True", "-o", "out.npy"], "name a .npz file"),
    ],
)
def test_mistakes_are_explained(arguments, complaint, capsys):
    assert main(["run", "axpy.py", *arguments]) == 1
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["e4m3", "e5m2", "bf16"])
def test_narrow_floats_are_saved_and_read_again(dtype, capsys):
    Path("same.py").write_text("import tkdsl as tk\nsame = tk.kernel(lambda x: x)")
    common = ["--sig", f"{dtype}[9]", "--backend", "interpreter"]
    assert main(["run", "same.py", *common, "-o", "first.npy"]) == 0
    assert main(["run", "same.py", "first.npy", *common, "--seed", "1", "-o", "second.npy"]) == 0
    first, second = (line for line in capsys.readouterr().out.splitlines() if line.startswith("result"))
    assert first == second and "float" in first and np.load("second.npy").tobytes() == np.load("first.npy").tobytes()
    assert main(["run", "same.py", "first.npy", "--backend", "interpreter"]) == (dtype != "bf16")


def test_random_indices_are_valid():
    example = Path(__file__).parents[2] / "examples" / "attention_varlen.py"
    signature = "f16[T=20, 1, 8], f16[T, 1, 8], f16[T, 1, 8], i32[4]"
    assert main(["run", str(example), "--sig", signature, "--backend", "interpreter"]) == 0


def test_bench_reports_on_the_signature(capsys):
    assert main(["bench", "axpy.py", "--seconds", "0", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["backend"], report["inputs"]["x"]) == ("cpu", "float32[5]")
    assert 0 < report["best"] <= report["median"]
