"""docs/language.md tells the truth."""

import re
from pathlib import Path

import tkdsl as tk

PAGE = (Path(__file__).parents[2] / "docs" / "language.md").read_text(encoding="utf-8")


def test_the_listed_functions_exist_and_no_public_name_is_left_out():
    table = PAGE[PAGE.index("| Making") : PAGE.index("Python's `min`")]
    assert set(re.findall(r"`(\w+)`", table)) <= set(tk.__all__)
    assert set(tk.__all__) - set(re.findall(r"[`.](\w+)", PAGE)) == {"Kernel"}
