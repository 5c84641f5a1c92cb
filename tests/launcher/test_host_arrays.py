"""Host arrays of other libraries are used where they lie."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from support import require

import tkdsl as tk
from tkdsl.runtime.interop.arrays import view_of


@tk.kernel
def increment(x):
    x += 1
    return x * 2


run = increment.on("interpreter")


class Lent:
    """Has only DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class LentOfOld(Lent):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Standard(Lent):
    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=lambda array: Standard(np.from_dlpack(array)))


@pytest.mark.parametrize(
    "wrap", [Lent, LentOfOld, lambda x: SimpleNamespace(__array_interface__=x.__array_interface__)]
)
@pytest.mark.parametrize("dtype", ["f2", "f8", "i1", "u4"])
def test_protocols_share_strided_memory(wrap, dtype):
    whole = np.zeros((4, 6), dtype)
    out = run(wrap(whole[::-2, 1:4].T))
    np.testing.assert_array_equal(out, np.full((3, 2), 2, dtype), strict=True)
    assert whole.sum() == 6 and whole[1::2, 1:4].all()


@pytest.mark.parametrize("array", [np.ones((), bool), np.ones((0, 3), bool)])
def test_dlpack_at_the_edges(array):
    view = view_of(Lent(array), "x")
    assert (view.dtype, view.shape, view.device) == (tk.bool, array.shape, None)


def test_an_array_api_library_gets_its_own_arrays_back():
    out = run(Standard(np.zeros(2)))
    assert isinstance(out, Standard) and out.array.tolist() == [2, 2]


def test_dlpack_keeps_read_only_memory_read_only():
    with pytest.raises(tk.ArgumentError, match="read-only"):
        run(Lent(np.frombuffer(bytes(8))))


@pytest.mark.parametrize("wrap", [lambda x: x, Lent], ids=["tensor", "dlpack"])
def test_torch_bfloat16_is_updated_in_place(wrap):
    torch = require("torch")
    whole = torch.zeros(3, 4, dtype=torch.bfloat16)
    out = run(wrap(whole[1:].T))
    assert whole.sum(dim=1).tolist() == [0, 4, 4] and out.tolist() == [[2, 2]] * 4
    assert "bfloat16" in str(out.dtype) and isinstance(out, torch.Tensor) == (wrap is not Lent)


@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
def test_an_unaligned_array_is_read_where_it_lies(backend):
    x = np.zeros(801, np.uint8)[1:].view(np.float32).reshape(10, 20)
    x[...] = np.arange(200).reshape(10, 20)
    np.testing.assert_array_equal(tk.kernel(lambda x: x @ x.T + x[:, ::2]).on(backend)(x), x @ x.T + x[:, ::2])


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("wrap", ["numpy", "tensor", "dlpack"])
def test_fp8_passes_in_and_out(wrap, name):
    torch, double = require("torch"), tk.kernel(lambda x: (x.astype(tk.float32) * 2).astype(x.dtype))
    tensor = torch.tensor([0.5, -3, 96]).to(getattr(torch, name))
    x = {"numpy": np.array([0.5, -3, 96], getattr(tk, name).dtype), "tensor": tensor, "dlpack": Lent(tensor)}[wrap]
    for out in (double(x), double(x)):
        assert out.tolist() == [1, -6, 192] and name in str(out.dtype)


def test_autograd_notices_a_store_into_a_saved_tensor():
    torch = require("torch")
    x = torch.nn.Parameter(torch.ones(3))
    loss = (x * x).sum()
    assert run(x).tolist() == [4, 4, 4]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "make, problem",
    [
        (lambda torch: torch.ones(2).to_sparse(), "sparse"),
        (lambda torch: torch.ones(2, dtype=torch.complex128), "unsupported dtype"),
        (lambda torch: torch.ones(2, dtype=torch.complex64).conj().imag, "negated"),
        (lambda torch: Lent(torch.ones(2, requires_grad=True)), "through DLPack"),
    ],
)
def test_unusable_tensors_are_refused_by_name(make, problem):
    with pytest.raises(tk.ArgumentError, match=f"`x` .*{problem}"):
        run(make(require("torch")))


@pytest.mark.parametrize(
    "array, problem",
    [
        (np.ma.array([1.0], mask=[True]), "masked"),
        (np.ones(2, ">f4"), "unsupported dtype"),
        (np.array(["text"]), "unsupported dtype"),
        (np.ones(2, ml_dtypes.float8_e8m0fnu), r"unsupported dtype float8_e8m0fnu\s+hint: .*tk.unpack"),
        (Lent(np.ones(2, complex)), "unsupported dtype complex128"),
        (np.zeros(9, np.uint8)[1:].view(np.float32), "not aligned"),
        (np.zeros(3, "f4, u1")["f0"], "not aligned"),
        (SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (10, 0)), "unsupported device"),
    ],
)
def test_unusable_arrays_are_refused_by_name(array, problem):
    with pytest.raises(tk.ArgumentError, match=f"`x` .*{problem}") as caught:
        run(array)
    assert caught.value.hint
