"""Finding a kernel's source: in files that change, in notebooks, and where there is none."""

import itertools
import linecache
import runpy

import numpy as np
import pytest

import tkdsl as tk

ONE = np.ones((), np.float32)
MODULE = """
import tkdsl as tk

def helper(x):
    return x * 2

@tk.kernel
def kernel(x):
    return helper(x) + 1
"""
_cells = itertools.count()


def run_cell(text, namespace):
    """As IPython does: the text is kept only in linecache, under a name that is no file."""
    name = f"<ipython-input-{next(_cells)}-0123456789ab>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    exec(compile(text, name, "exec"), namespace)


@pytest.mark.parametrize("namespace", [{}, {"__name__": "__main__"}, {"__name__": "code"}], ids=str)
def test_notebook_cells_define_and_redefine(namespace):
    run_cell(MODULE, namespace)
    assert namespace["kernel"].on("interpreter")(ONE) == 3
    run_cell("def helper(x):\n    return x * 5\n", namespace)
    assert namespace["kernel"].on("interpreter")(ONE) == 6
    run_cell("@tk.kernel\ndef kernel(x):\n    return -helper(x)\n", namespace)
    assert namespace["kernel"].on("interpreter")(ONE) == -5


def test_editing_a_file_changes_nothing_until_it_is_run_again(tmp_path):
    path = tmp_path / "kernels.py"
    path.write_text(MODULE)
    exec(compile(MODULE, path, "exec"), old := {})
    path.write_text(MODULE.replace("x * 2", "x * 20").replace("+ 1", "+ 100"))
    assert old["kernel"].on("interpreter")(ONE) == 3
    assert runpy.run_path(path)["kernel"].on("interpreter")(ONE) == 120
    assert old["kernel"].on("interpreter")(ONE.astype(np.float16)) == 3


def test_without_source_the_error_names_a_remedy():
    exec(MODULE, namespace := {})
    with pytest.raises(tk.CompileError, match="no source for `kernel`") as caught:
        namespace["kernel"].on("interpreter")(ONE)
    assert ".py file or a notebook" in caught.value.hint


def test_lambdas_on_one_line_are_told_apart():
    functions = [lambda x: x + 1, lambda x: x + 2, (lambda k: lambda x: x * k)(7), lambda x: 5, lambda x: 6]
    assert [tk.kernel(f).on("interpreter")(ONE) for f in functions] == [2, 3, 7, 5, 6]


def test_decorating_parses_nothing():
    @tk.kernel
    def broken(x):
        """Documented."""
        return missing  # noqa: F821

    assert (broken.__name__, broken.__doc__) == ("broken", "Documented.")


UNUSUAL = """import tkdsl as tk
\x0c
@tk.kernel
def kernel(größe, *, wrong=False):
\tif wrong:
\t\treturn größe + größe.é
\treturn größe + 1
"""


@pytest.mark.parametrize(
    "content",
    [
        UNUSUAL.replace("\n", "\r\n").encode(),
        UNUSUAL.replace("\n", "\r").encode(),
        UNUSUAL.encode("utf-8-sig"),
        f"# coding: latin-1\n{UNUSUAL}".encode("latin-1"),
        f"# \u2028 \x85 is no line break\n{UNUSUAL}".rstrip().encode(),
    ],
    ids=["CRLF", "CR", "BOM", "declared encoding", "odd separators"],
)
def test_unusual_files_work_and_are_underlined_like_clean_ones(tmp_path, content):
    path = tmp_path / "my kernels (new).py"
    path.write_bytes(content)
    kernel = runpy.run_path(path)["kernel"].on("interpreter")
    assert kernel(ONE) == 2
    with pytest.raises(tk.CompileError) as caught:
        kernel(ONE, wrong=True)
    assert str(caught.value).splitlines()[2:4] == ["    return größe + größe.é", "                   ^^^^^^^"]
