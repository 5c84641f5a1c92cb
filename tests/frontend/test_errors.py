"""Each mistake is underlined where the user wrote it, with advice."""

import math

import numpy as np
import pytest
from frontend.kit import counting, refusal, underlined
from support import require

import tkdsl as tk

TABLE = np.ones(3)
WEIGHTS = (1, 2, 3)
LOG = []


def name_bound_in_a_loop(x):
    for _ in range(1):
        last = 4
    x[0] = last


def name_bound_on_one_branch(x):
    if len(x) > 1:
        some = 1
    x[0] = some


def carried_across_a_grid(x):
    total = 0.0
    for i in tk.grid(len(x)):
        total += x[i]


def carried_shape_changes(x):
    acc = tk.zeros(1)
    for t in tk.tiles(len(x)):
        acc = acc + x[t, 0]


def carried_dtype_changes(x):
    acc = tk.zeros((), tk.float16)
    for i in range(len(x)):
        acc = acc + x[i, 0]


def branches_disagree(x):
    y = x[0]
    if len(x) > 1:
        y = x
    return y


def crossed_tiles(x):
    for m, n, k in tk.grid(tk.tiles(3), tk.tiles(3), tk.tiles(3)):
        x[m, n] = x[m, k] @ x[n, k]


def store_into_a_value(x):
    x[0][1] = 2


def breaks_out_of_a_grid(x):
    for i in tk.grid(len(x)):
        if x[i, 0] > 1:
            break


def returns_from_a_grid(x):  # noqa: RET503
    for i in tk.grid(len(x)):
        return x[i]


def forgets_to_count(x):
    i = 0
    while i < len(x):
        x[i] = 0


def wrong_rank(x):
    (_, _, _) = x.shape


def too_many_grid_names(x):
    for m, n in tk.grid(tk.tiles(3)):
        x[m, n] = 0


def read_before_assignment(x):
    y = y + 1  # noqa: F821, F841


def changes_a_global(x):
    LOG.append(x)


def grows_a_list_in_a_loop(x):
    rows = []
    for i in range(len(x)):
        rows.append(x[i])


def catches(x):
    try:
        x[0] = 1
    finally:
        pass


def returns_text(x):
    if x.ndim == 2:
        return "two"
    return x


def tile_as_a_number(x):
    for t in tk.tiles(3):
        x[t, 0] = t * 2


def loops_over_an_array(x):
    for row in x:
        x[0] = row


def indexes_a_tile_twice(x):
    for m in tk.tiles(3):
        rows = x[m]
        x[m] = rows[m]


def uses_a_deleted_name(x):
    y = x
    del y
    return y  # noqa: F821


def two_axes_from_one_loop(x):
    for m, n in tk.tiles(3, 3):
        x[m, n] = 0


def forgets_keepdims(x):
    for m in tk.grid(tk.tiles(3)):
        x[m] = x[m] / x[m].sum(1)


def endless(x):
    return endless(x + 1)


def nibbles(x):
    return tk.unpack(x.astype(tk.uint8), tk.uint4)


# fmt: off
CASES = [
    (name_bound_in_a_loop, "last", "inside a loop", "before the loop"),
    (name_bound_on_one_branch, "some", "every path", "before the `if`"),
    (carried_across_a_grid, "total", "nothing is carried", "tk.tiles"),
    (carried_shape_changes, "acc", "float32[1], but comes round as float32[t]", "tk.zeros"),
    (carried_dtype_changes, "acc", "float16, but comes round as float32", "astype"),
    (branches_disagree, "y", "float32[3, 3] on one branch and float32[3]", "same shape"),
    (crossed_tiles, "x[m, k] @ x[n, k]", "float32[m, k] @ float32[n, k]", "transpose"),
    (store_into_a_value, "x[0][1]", "a value and not memory", "one subscript"),
    (breaks_out_of_a_grid, "break", "left early", "`continue`"),
    (returns_from_a_grid, "return x[i]", "left early", "plain `for`"),
    (forgets_to_count, "i < len(x)", "never ends", "`break`"),
    (wrong_rank, "(_, _, _)", "2 values into 3 names", "rank"),
    (too_many_grid_names, "m, n", "1 axis", "one name"),
    (read_before_assignment, "y", "before it is assigned", "value first"),
    (changes_a_global, "LOG.append(x)", "cannot change", "rebind"),
    (grows_a_list_in_a_loop, "rows.append(x[i])", "cannot change", "rebind"),
    (catches, "try:", "`try` is not supported", "outside the kernel"),
    (returns_text, 'return "two"', "cannot return a `str`", "tuple of arrays"),
    (tile_as_a_number, "t * 2", "a tile", ".index"),
    (loops_over_an_array, "x", "cannot unpack or unroll", "range"),
    (indexes_a_tile_twice, "rows[m]", "already just that tile", "`:`"),
    (uses_a_deleted_name, "y", "deleted", "value again"),
    (two_axes_from_one_loop, "m, n", "a tile", "tk.grid(tk.tiles(M), tk.tiles(N))"),
    (forgets_keepdims, "x[m] / x[m].sum(1)", "float32[m, 3] with float32[m]", "keepdims=True"),
    (endless, "endless(x + 1)", "nest more than", "constant condition"),
    (lambda x: x + WEIGHT, "WEIGHT", "not defined", "`WEIGHTS`"),  # noqa: F821
    (lambda x: tk.maximun(x, 0), "tk.maximun", "no attribute", "`maximum`"),
    (lambda x: x.shap, "x.shap", "no attribute", "`.shape`"),
    (lambda x: np.tanh(x), "np.tanh(x)", "cannot run on", "`tk.tanh`"),
    (lambda x: math.exp(x), "math.exp(x)", "only a scalar", "`tk.exp`"),
    (lambda x: x + TABLE, "x + TABLE", "a constant NumPy array", "as arguments"),
    (lambda x, bias=None: x + bias, "x + bias", "got None", "is not None"),
    (lambda x: x if x > 0 else -x, "x > 0", "bool[3, 3]", "tk.where"),
    (lambda x: (x > 0) and (x < 1), "x > 0", "must be a scalar", "`&`"),
    (lambda x: x > 0 & x, "0 & x", "integers or booleans", "bind tighter"),
    (lambda x: max(x), "max(x)", "does not reduce", "`tk.max`"),
    (lambda x: sum(x), "sum(x)", "cannot unpack or unroll", "`tk.sum`"),
    (lambda x: x[0, 0, 0], "x[0, 0, 0]", "too many indices for float32[3, 3]", "one index per axis"),
    (lambda x: x[len(x) / 2], "x[len(x) / 2]", "must be an integer", "`//`"),
    (lambda x: x[::0], "x[::0]", "step", "tk.arange"),
    (lambda x: (x, x)[len(x)], "(x, x)[len(x)]", "cannot index a `tuple`", "run-time indices"),
    (lambda x: x.sum(axis=2), "x.sum(axis=2)", "rank 2", "in range"),
    (lambda x: x.sum + 1, "x.sum + 1", "got a function", "`x.sum()`"),
    (lambda x: x.reshape[9], "x.reshape[9]", "cannot index a function", "parentheses"),
    (lambda x: x.max(1).values, "x.max(1).values", "no attribute `values`", "`argmax`"),
    (lambda x: x.sum(dim=0), "x.sum(dim=0)", "'dim'", "write `axis=`"),
    (lambda x: tk.zeros(3, 3), "tk.zeros(3, 3)", "not a supported dtype", "one tuple"),
    (lambda x: x.astype(np.complex128), "x.astype(np.complex128)", "not a supported dtype", "tk.float32"),
    (lambda x: tk.tiles(3, size=len(x)), "tk.tiles(3, size=len(x))", "constant", "keyword-only"),
    (lambda x: tk.grid(x.shape), "tk.grid(x.shape)", "must be an integer", "`*`"),
    (lambda x: list(tk.tiles(3)), "list(tk.tiles(3))", "a run-time loop", "`for` statement"),
    (lambda x: [w for w in WEIGHTS if w < len(x)], "w < len(x)", "must be constant", "tk.where"),
    (lambda x: x * math.log(-1), "math.log(-1)", "ValueError", "ordinary Python"),
    (lambda x: endless(x, x), "endless(x, x)", "too many positional", "endless(x)"),
    (lambda x: x(1), "x(1)", "cannot be called", "operator"),
    (lambda x: x + 2**64, "x + 2**64", "64 bits", "float"),
    (lambda x: exp(x), "exp", "not defined", "`tk.exp`"),  # noqa: F821
    (lambda x: np.zeros(x.shape), "np.zeros(x.shape)", "cannot run on", "`tk.zeros`"),
    (lambda x: np.dot(x, x), "np.dot(x, x)", "cannot run on", "`tk.dot`"),
    (lambda x: np.add.at(x, 0, 1), "np.add.at(x, 0, 1)", "cannot run on", "tk.atomic_add"),
    (lambda x: tk.sinc(x), "tk.sinc", "no attribute", "lacks this part of NumPy"),
    (lambda x: x ^ 2, "x ^ 2", "integers or booleans", "`**`"),
    (lambda x: list(x), "list(x)", "cannot unpack or unroll float32[3, 3]", "`for` statement"),
    (lambda x: [i for i in 3], "3", "an `int`", "`range`"),  # noqa: C416
    (lambda x: x[tk.tiles(3)], "x[tk.tiles(3)]", "not a run-time loop", "loop over it"),
    (lambda x, axis=0: x.sum(axis), "x.sum(axis)", "must be a constant", "keyword-only"),
    # Habits from torch
    (lambda x: tk.max(x, x), "tk.max(x, x)", "an axis must be a constant", "`tk.maximum`"),
    (lambda x: x[None].transpose(1, 2), "x[None].transpose(1, 2)", "do not reorder", "swapaxes"),
    (lambda x: x.to(tk.float16), "x.to", "no attribute", ".astype"),
    (lambda x: x.unsqueeze(0), "x.unsqueeze", "no attribute", "x[:, None]"),
    (lambda x: x.view(-1), "x.view", "no attribute", ".reshape"),
    (lambda x: x.exp(), "x.exp", "no attribute", "`tk.exp(x)`"),
    (lambda x: x.size(0), "x.size(0)", "cannot be called", "no parentheses"),
    (lambda x: x.max(0, keepdim=True), "x.max(0, keepdim=True)", "'keepdim'", "`keepdims=`"),
    (lambda x: tk.cat([x, x]), "tk.cat", "no attribute", "tk.concatenate"),
    # Habits from Triton
    (lambda x: x[tk.program_id(0)], "tk.program_id", "no attribute", "tk.grid(tk.tiles(M))"),
    (lambda x: tk.load(x + tk.arange(3)), "tk.load", "no attribute", "no pointers or masks"),
    (lambda x: tk.store(x, 1), "tk.store", "no attribute", "out[m, n] = value"),
    (lambda x: tk.dot(x, x, x), "tk.dot(x, x, x)", "too many positional", "dot(a, b)"),
    (lambda x: tk.cdiv(len(x), 64), "tk.cdiv", "no attribute", "ragged"),
    (lambda x: x.stride(0), "x.stride", "no attribute", "no strides"),
    # Indexing
    (lambda x: x[x > 0], "x[x > 0]", "not bool[3, 3]", "tk.where"),
    (lambda x: x[x[0]], "x[x[0]]", "must hold integers", "astype"),
    (lambda x: x[tk.arange(2), tk.arange(3)], "x[tk.arange(2), tk.arange(3)]", "broadcast the indices", "2 and 3"),
    (lambda x: x[[[0], [1, 2]]], "x[[[0], [1, 2]]]", "cannot make an array", "one length"),
    (lambda x: tk.padded(x, x), "tk.padded(x, x)", "must be a scalar", "tk.where"),
    (lambda x: tk.atomic_add(tk.padded(-x)[5], 1), "tk.atomic_add(tk.padded(-x)[5], 1)", "not memory", "argument"),
    (lambda x: tk.atomic_add(x[0][1], 1), "tk.atomic_add(x[0][1], 1)", "is a value", "tk.atomic_add(out[i], v)"),
    (lambda x: tk.atomic_max(tk.zeros(3, bool), 1), "tk.atomic_max(tk.zeros(3, bool), 1)", "cannot update", "int32"),
    # Low precision
    (lambda x: x.astype("e4m3") * 2, 'x.astype("e4m3") * 2', "cannot compute with float8_e4m3fn", "astype"),
    (lambda x: tk.where(x, x.astype("e5m2"), x), 'tk.where(x, x.astype("e5m2"), x)', "does not mix", "astype"),
    (lambda x: x.astype(tk.int4), "x.astype(tk.int4)", "not a supported dtype", "tk.unpack"),
    (lambda x: tk.unpack(x, tk.int4), "tk.unpack(x, tk.int4)", "needs a uint8 array", "view"),
    (lambda x: tk.unpack(x, tk.int8), "tk.unpack(x, tk.int8)", "not a packed dtype", "tk.int4"),
    (lambda x: nibbles(x)[0] - 8, "nibbles(x)[0] - 8", "got uint4[6]", "astype"),
    (lambda x: nibbles(x), "nibbles(x)", "got uint4[3, 6]", "astype"),
    (lambda x: x.bitcast(tk.int16), "x.bitcast(tk.int16)", "float32 to int16", "one width"),
    (lambda x: tk.matmul(x, x, "high"), 'tk.matmul(x, x, "high")', "no precision", "tf32x3"),
    # Functions
    (lambda x: tk.scan(lambda a, b: a[0], (x, x)), "tk.scan(lambda a, b: a[0], (x, x))", "tuple of 2", "same kind"),
    (lambda x: tk.scan(lambda a, b: (a * x).sum(), x, 0), "(a * x).sum()", "element by element", "tk.where"),
    (lambda x: tk.scan(lambda a, b: print(a) or b, x, 0), "print(a)", "may not store or print", "no fixed order"),
    (lambda x: tk.topk(x, int(x[0, 0])), "tk.topk(x, int(x[0, 0]))", "must be a constant", "keyword-only"),
    (lambda x: tk.rand(0, x), "tk.rand(0, x)", "must hold integers", "m.index"),
    (lambda x: print(x, file=None), "print(x, file=None)", "only constant", "stdout"),
]
# fmt: on


@pytest.mark.parametrize("kernel, culprit, problem, advice", CASES, ids=[case[1] for case in CASES])
def test_the_mistake_is_underlined_and_explained(kernel, culprit, problem, advice):
    error = refusal(kernel, counting(3, 3))
    assert (error.location.innermost.file, underlined(error)) == (__file__, culprit)
    assert problem in error.message and advice in error.hint


def test_torch_and_triton_functions_are_met_with_ours():
    torch, tl = require("torch"), require("triton.language")
    for kernel, culprit, advice in [
        (lambda x: 1 + torch.exp(x), "torch.exp(x)", "`tk.exp`"),
        (lambda x: 1 + torch.nn.functional.gelu(x), "torch.nn.functional.gelu(x)", "`tk.gelu`"),
        (lambda x: x[tl.program_id(0)], "tl.program_id(0)", "tk.grid"),
        (lambda x: x[tl.arange(0, 2)], "tl.arange(0, 2)", "`tk.arange`"),
    ]:
        error = refusal(kernel, counting(3))
        assert underlined(error) == culprit and advice in error.hint


def test_a_launch_grid_is_explained():
    with pytest.raises(tk.ArgumentError, match=r"(?s)no launch sizes.*tk\.grid"):
        tk.kernel(nibbles)[(4,)](counting(3))


def test_an_error_shows_the_chain_of_inlined_calls_but_not_the_library():
    def inner(é):
        return é + tk.softmax(é, axis=5)

    def outer(x):
        return 1 + inner(x)

    assert str(refusal(outer, counting(3))).splitlines()[1:7] == [
        f"  {__file__}:{outer.__code__.co_firstlineno + 1}, in outer",
        "    return 1 + inner(x)",
        "               ^^^^^^^^",
        f"  {__file__}:{inner.__code__.co_firstlineno + 1}, in inner",
        "    return é + tk.softmax(é, axis=5)",
        "               ^^^^^^^^^^^^^^^^^^^^^",
    ]


def test_the_language_works_only_inside_a_kernel():
    with pytest.raises(tk.CompileError, match=r"`tk.zeros` works only inside a kernel"):
        tk.zeros(3)
