"""`tk.conv` as a user calls it. `tests/pytorch/test_convolution.py` compares it and its gradients with torch."""

import itertools

import numpy as np
import pytest
from support import thorough

import tkdsl as tk


@tk.kernel
def convolve(x, w, *, options=()):
    return tk.conv(x, w, **dict(options))


def conv(x, w, backend="interpreter", **options):
    return convolve.on(backend)(x, w, options=tuple(options.items()))


def integers(*shape):
    """Their sums are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(np.float32)


def reference(x, w, pads, stride=1):
    """In two dimensions, for a dense or a depthwise weight."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), *pads]), w.shape[2:], (2, 3))
    windows = windows[:, :, ::stride, ::stride]
    if w.shape[1] != x.shape[1]:
        return np.einsum("bcijrs,crs->bcij", windows, w[:, 0])
    return np.einsum("bcijrs,fcrs->bfij", windows, w)


@pytest.mark.parametrize(
    "padding, pads",
    [
        ("valid", [(0, 0), (0, 0)]),
        ("same", [(1, 1), (1, 2)]),
        (2, [(2, 2), (2, 2)]),
        ((0, 3), [(0, 0), (3, 3)]),
        (((2, 0), (1, 4)), [(2, 0), (1, 4)]),
    ],
)
def test_every_way_to_give_padding(padding, pads):
    x, w = integers(2, 3, 6, 7), integers(5, 3, 3, 4)
    np.testing.assert_array_equal(conv(x, w, padding=padding), reference(x, w, pads))


def test_channels_may_be_last_and_the_batch_absent():
    x, w = integers(1, 3, 6, 7), integers(5, 3, 3, 2)
    expected = reference(x, w, [(0, 0)] * 2)[0]
    np.testing.assert_array_equal(conv(x[0], w), expected)
    last = conv(x[0].transpose(1, 2, 0), w.transpose(2, 3, 1, 0), channels_last=True)
    np.testing.assert_array_equal(last, expected.transpose(1, 2, 0))


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int8])
def test_it_has_the_dtypes_of_a_matmul(dtype):
    x, w = integers(1, 4, 9).astype(dtype), integers(3, 4, 1).astype(dtype)
    product = tk.kernel(matmul).on("interpreter")(w[..., 0], x[0])
    np.testing.assert_array_equal(conv(x, w)[0], product, strict=True)


def matmul(a, b):
    return a @ b


@pytest.mark.parametrize(
    "weight, options, message",
    [
        ((4, 6), {}, "cannot convolve"),
        ((4, 5, 3, 3), {}, "does not have the channels"),
        ((4, 6, 3, 3), {"transposed": True}, "does not have the channels"),
        ((4, 2, 3, 3), {"groups": 3}, "no 3 equal groups"),
        ((4, 6, 3, 3), {"groups": 0}, "cannot have 0 groups"),
        ((4, 6, 3, 0), {}, "empty window"),
        ((4, 6, 3, 9), {}, "larger than the padded input"),
        ((4, 6, 3, 3), {"stride": 0}, "`stride` cannot be 0"),
        ((4, 6, 3, 3), {"dilation": (1, 2, 3)}, "`dilation` cannot be"),
        ((4, 6, 3, 3), {"padding": "same", "stride": 2}, "neither strided nor transposed"),
        ((4, 6, 3, 3), {"padding": -1}, "`padding` cannot be"),
        ((4, 6, 3, 3), {"output_padding": 1}, "`output_padding` cannot be"),
        ((6, 4, 3, 3), {"transposed": True, "padding": 5}, "crops the whole result"),
        ((4, 6, 3, 3), {"precision": "half"}, "no such precision"),
    ],
)
def test_a_mistake_is_reported_at_its_line(weight, options, message):
    with pytest.raises(tk.Error, match=message) as caught:
        conv(integers(2, 6, 5, 5), np.zeros(weight, np.float32), **options)
    assert "test_convolution.py" in str(caught.value)


def test_a_transposed_convolution_multiplies_no_zeros():
    """They would turn an infinite weight into NaN in the positions that it does not reach."""
    x, w = np.ones((1, 1, 5), np.float32), np.array([[[1, np.inf, 2]]], np.float32)
    expected = [1, *[np.inf, 3] * 4, np.inf, 2]
    np.testing.assert_array_equal(conv(x, w, "cpu", stride=2, transposed=True)[0, 0], expected)


@pytest.mark.parametrize("groups, stride", [(1, 1), thorough(1, 2), thorough(12, 1), thorough(12, 2)])
def test_images_of_any_size_and_strides(groups, stride):
    """Tiles run on from one row into the next, which must not read the gaps of a view or the neighbours of a row."""
    w = integers(12, 12 // groups, 3, 3)
    for (h, width), is_view in itertools.product([(7, 7), (5, 9), (14, 13), (3, 17)], (False, True)):
        x = integers(2, 12, h, width)
        if is_view:
            around = np.full((2, 13, h + 2, width + 3), np.nan, np.float32)
            around[:, 1:, 1:-1, 2:-1] = x
            x = around[:, 1:, 1:-1, 2:-1]
        got = conv(x, w, "cpu", padding=1, groups=groups, stride=stride)
        np.testing.assert_array_equal(got, reference(x, w, [(1, 1)] * 2, stride))


def test_elementwise_ops_on_short_rows_that_are_not_adjacent():
    @tk.kernel
    def scale(x, factors):
        return x * factors[:, None, None]

    whole, factors = integers(6, 40, 9, 9), integers(40)
    for x in (whole, whole[:, :, 1:8, 1:8], whole[:, :, :7]):
        np.testing.assert_array_equal(scale.on("cpu")(x, factors), x * factors[:, None, None])


@pytest.mark.thorough
@pytest.mark.filterwarnings("error::tkdsl.PerformanceWarning")
@pytest.mark.parametrize(
    "signature, options, most_floors",
    [
        ("f16[B=32, 3, 224, 224], f16[64, 3, 7, 7]", {"stride": 2, "padding": 3}, 3),
        ("f16[B=32, C=128, 28, 28], f16[F=128, C, 3, 3]", {"padding": 1}, 3.5),
        ("f16[B=32, 128, 28, 28], f16[128, 64, 4, 4]", {"stride": 2, "padding": 1, "transposed": True}, 6.5),
    ],
)
def test_it_uses_the_tensor_cores_without_storing_windows(signature, options, most_floors):
    """The bounds hold the ratios in docs/benchmarks.md. A transposed one pays for interleaving its phases."""
    built = convolve.compile(signature, "sm_90a", constants={"options": tuple(options.items())})
    report = built.report.to_dict()
    assert "wgmma" in built.source
    assert report["temporary_bytes"] < 1.1 * report["floor"]["bytes"]
    assert report["predicted_seconds"] < most_floors * report["floor_seconds"]
