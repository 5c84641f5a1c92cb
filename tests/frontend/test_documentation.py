"""docs/language.md tells the truth."""

import re
import runpy
from pathlib import Path

import numpy as np

import tkdsl as tk

PAGE = (Path(__file__).parents[2] / "docs" / "language.md").read_text(encoding="utf-8")


def test_the_opening_kernels_run(tmp_path):
    path = tmp_path / "opening.py"
    path.write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    kernels, x = runpy.run_path(path), np.full((3, 3), 2, np.float16)
    assert (kernels["matmul"].on("interpreter")(x, x) == 12).all()
    assert (kernels["rms_norm"].on("interpreter")(x, x[0]) == 2).all()


def test_the_listed_functions_exist_and_no_public_name_is_left_out():
    table = PAGE[PAGE.index("| Making") : PAGE.index("Python's `min`")]
    assert set(re.findall(r"`(\w+)`", table)) <= set(tk.__all__)
    assert set(tk.__all__) - set(re.findall(r"[`.](\w+)", PAGE)) == {"Kernel"}
