"""`einsum`, `repeat`, `concatenate`, `stack` and `take_along_axis` mean what they do in NumPy, fused or not."""

import numpy as np
import pytest
from fusion.tools import ONE_CORE, Fused, assert_agree, kernel_from, normal

import tkdsl as tk

A, B, C = normal(3, 20, 5), normal(3, 5, 20), normal(20, 20)
PICKS = np.random.default_rng(0).integers(0, 20, (3, 2, 5))


@pytest.mark.parametrize(
    "expression",
    [
        'tk.einsum("bij,bjk->bik", a, b)',
        'tk.einsum("bij,bji", a, b)',
        'tk.einsum("...ij,ik->k...j", a, c)',
        'tk.einsum("bij,cji->bc", a, b)',
        'tk.einsum("bij,kl,bjk->il", a, c, b)',
        'tk.einsum("bij,bjk->b", a, b[:1])',
        'tk.einsum("i,j->ji", c[0], a[0, 0])',
        'tk.einsum("ii->i", c)',
        'tk.einsum("ii", c)',
        "tk.repeat(a, 3, axis=1)",
        "a.repeat(2)",
        "tk.repeat(a, b.shape[0], -1).sum(-1)",
        "tk.concatenate([a, b.mT * 2, a[..., :1]], axis=-1)",
        "tk.concatenate([c, a[0].T]) @ c",
        "tk.concatenate([a, c], None)",
        "tk.stack([a, b.mT], -2).max(1)",
        "tk.take_along_axis(a, picks, 1)",
        "tk.take_along_axis(picks, picks[:, :1] % 2, 1)",
        "a.reshape(4, -1)[:, 3:].T",
        "a.reshape(3, 10, 2, 5)[:, :, 1] - b.reshape(3, 10, 10)[..., 5:]",
    ],
)
def test_means_what_it_does_in_numpy(expression):
    want = np.asarray(eval(expression, {"tk": np, "a": A, "b": B, "c": C, "picks": PICKS}))
    kernel = kernel_from(f"def program(a, b, c, picks):\n    return {expression}\n")
    for got in (kernel.on("interpreter")(A, B, C, PICKS), Fused(ONE_CORE)(kernel, A, B, C, PICKS)):
        assert got.dtype == want.dtype
        assert_agree(got, want)


def test_einsum_of_narrow_floats_multiplies_in_them_and_gives_float32():
    fused, half = Fused(), C.astype(np.float16)
    assert fused(lambda x: tk.einsum("ij,kj", x, x), half).dtype == np.float32
    assert [dot.operands[0].dtype for dot in fused.ops("dot")] == [tk.float16]


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ('tk.einsum("ij,jk", a, c)', tk.CompileError, "does not fit"),
        ('tk.einsum("ij->k", c)', tk.CompileError, "no operand has"),
        ('tk.einsum("ij,jk", c)', tk.CompileError, "names 2 operands"),
        ('tk.einsum("bij,jk", a, c)', tk.ArgumentError, "named 'j' differ"),
        ("tk.concatenate([a, c])", tk.CompileError, "cannot concatenate"),
        ("tk.concatenate([a, b])", tk.ArgumentError, "cannot concatenate"),
        ("tk.stack(a)", tk.CompileError, "tuple or list"),
        ("tk.repeat(a, picks)", tk.CompileError, "one integer"),
        ("tk.take_along_axis(a, c, 1)", tk.CompileError, "cannot take"),
    ],
)
def test_mistakes_are_located_and_have_a_hint(expression, error, message):
    with pytest.raises(error, match=message) as refusal:
        kernel_from(f"def program(a, b, c, picks):\n    return {expression}\n").on("interpreter")(A, B, C, PICKS)
    assert refusal.value.location.line == 2 and refusal.value.hint
