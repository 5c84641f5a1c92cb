"""The text form reads back as the same program, and the verifier refuses what is malformed."""

import importlib
import inspect

import numpy as np
import pytest

import tkdsl as tk
from tkdsl.backends.interpreter import backend
from tkdsl.ir.parse import from_text
from tkdsl.ir.text import to_text

VALID = """array "double"<%N in [0, 100]>(%x: Memory(f32, [%N], None, False)) {
} {
  grid(ranges=[Range(0, %N, None, True, 1)]) { |%t: i64[], %t_size: i64[]|
    %a: f32[%t_size] = load(%x, origin=[%t], extent=[%t_size], zeroed=[])
    %b: f32[%t_size] = add(%a, %a)
    store(%x, %b, origin=[%t], extent=[%t_size])
  }
  return(single=False)
}
"""


@pytest.fixture
def through_text(monkeypatch):
    """Makes the interpreter run what it reads back from each function's text. Gives the texts."""
    texts, direct = [], backend.ArrayInterpreter

    def rereading(function, call):
        texts.append(to_text(function))
        reread = from_text(texts[-1])
        assert to_text(reread) == texts[-1]
        call.sizes = {new: call.sizes[old] for old, new in zip(function.sizes, reread.sizes)}
        return direct(reread, call)

    monkeypatch.setattr(backend, "ArrayInterpreter", rereading)
    return texts


@pytest.mark.parametrize("stage", ["array", "tile"])
@pytest.mark.parametrize(
    "name, shapes, constants",
    [
        ("attention", [(1, 2, 40, 16)] * 3, {"causal": True}),
        ("matmul", [(40, 9), (9, 5), (5,)], {"activation": tk.gelu}),
        ("layer_norm", [(3, 20), (20,), (20,)], {}),
        ("linear_attention", [(1, 1, 40, 16)] * 3, {}),
    ],
)
def test_examples_run_the_same_from_their_text(request, name, shapes, constants, stage):
    kernel = tk.kernel(inspect.unwrap(getattr(importlib.import_module(name), name))).on("interpreter", stage=stage)
    arrays = [np.random.default_rng(0).standard_normal(shape).astype(np.float16) for shape in shapes]
    expected = kernel(*arrays, **constants)
    texts = request.getfixturevalue("through_text")
    np.testing.assert_array_equal(kernel(*arrays, **constants), expected)
    assert texts[0].startswith(stage)


def test_awkward_names_numbers_and_strings_survive(through_text):
    @tk.kernel
    def größe(x, n):
        assert n != 0, 'a "quoted" \\ message\n'
        λ = tk.where(x > 1e-30, -tk.inf, tk.where(x < -1e30, tk.nan, -0.0))
        if x[0] > 0:
            λ = λ + 1
        return λ, -5 // n * len(x) - min(len(x), n) // 2 + len(x) % n

    values, number = größe.on("interpreter")(np.array([1, 0, -1e31], np.float32), 2)
    np.testing.assert_array_equal(values, [-np.inf, 1, np.nan])
    assert number == -9 and len(through_text) == 1


def test_written_text_prints_as_written():
    assert to_text(from_text(VALID)) == VALID


@pytest.mark.parametrize(
    "old, new, problem",
    [
        ("add(%a, %a)", "add(%a, %c)", "`%c` is not defined"),
        ("add(%a, %a)", "add(%a %a)", "line 5"),
        ("%b: f32", "%b: f33", "`f33`"),
        ("add(%a, %a)", "add(%a)", "type rule"),
        ("%b: f32", "%b: f16", "type rule"),
        ("add(%a, %a)", "plus(%a, %a)", "no op of this stage"),
        (", extent=[%t_size])", ", extent=[4])", "not its window's"),
        ("  return(single=False)\n", "", "does not end with `return`"),
        ("  return(", "  %c: f32[%t_size] = neg(%b)\n  return(", "where it is not defined"),
        ("array", "tile", "still open"),
    ],
)
def test_malformed_text_is_refused(old, new, problem):
    with pytest.raises(tk.CompileError, match=problem):
        from_text(VALID.replace(old, new))
