"""Scales, packed weights, gathered rows, 8-bit fragments and scalar matmuls: the rewrites of each are safe."""

import attention_fp8
import convolution
import matmul_fp8
import numpy as np
import pytest
from codegen.common import assert_close, sampled, widened
from demo import Draw

import tkdsl as tk
from tkdsl.backends import sim

random = np.random.default_rng(0)


def on_both(kernel, *arguments, arch="sm_90a", schedule=None, **constants):
    """The results of the scheduled stage, and of the machine code."""
    runs = kernel.on("interpreter", stage="scheduled", arch=arch, schedule=schedule)
    return runs(*arguments, **constants), kernel.on("sim", arch=arch, schedule=schedule)(*arguments, **constants)


@tk.kernel
def block_scaled(a, a_scales, b, b_scales):
    out = tk.empty((len(a), len(b)), tk.float32)
    for m, n in tk.grid(tk.tiles(len(a)), tk.tiles(len(b))):
        acc = tk.zeros((m, n))
        for k in tk.tiles(a.shape[1], size=128):
            acc += a[m, k] @ b[n, k].T * a_scales[m, k.start // 128, None] * b_scales[n.index // 128, k.start // 128]
        out[m, n] = acc
    return out


@pytest.mark.parametrize(
    "arch, plan", sampled([("sm_90a", "rows"), ("sm_89", "rows"), ("sm_90a", "swapped rows")], [("sm_90a", "rows")])
)
def test_combined_scales_keep_the_range_of_the_program(arch, plan, binaries):
    """Row 1 has scales whose product underflows, and row 2 some whose product overflows. Their results do neither."""
    a, b = np.full((70, 256), 1.0), np.full((136, 256), 256.0)
    a[1], a[2], b[128:] = 256, 2.0**-9, 2.0**-9
    a_scales, b_scales = random.uniform(1, 2, (70, 2)), random.uniform(1, 2, (2, 2)) * [[2.0**-70], [2.0**60]]
    a_scales[1:4] *= [[2.0**-75], [2.0**70], [0]]
    arguments = [x.astype(dtype) for x, dtype in zip((a, a_scales, b, b_scales), [tk.float8_e4m3fn.dtype, "f4"] * 2)]
    schedule = {"tiles": {"m": 64, "n": 128}, "warps": 4, "products": [plan], "split": 1}
    for result in on_both(block_scaled, *arguments, arch=arch, schedule=schedule):
        np.testing.assert_allclose(result, matmul_fp8.reference(*widened(arguments)), rtol=1e-6)
    assert "vote" in binaries[0].ptx or plan != "rows"


@tk.kernel
def dequantized(x, w, *, field):
    return x @ tk.unpack(w, field).astype(x.dtype).T


FIELDS = [
    (f, d, a) for f in ("int4", "uint4", "int2", "uint2") for d in ("float16", "bfloat16") for a in ("sm_90a", "sm_80")
]


@pytest.mark.parametrize(
    "field, dtype, arch", sampled(FIELDS, [("int4", "float16", "sm_90a"), ("int2", "bfloat16", "sm_80")])
)
def test_fields_that_are_converted_in_pairs_are_exact(field, dtype, arch, binaries):
    bits, w = int(field[-1]), random.integers(0, 256, (72, 80), np.uint8)
    codes = (w[..., None] >> np.arange(0, 8, bits) & (1 << bits) - 1).reshape(72, -1)
    codes = codes if field[0] == "u" else codes - (codes >> bits - 1 << bits)
    x = random.integers(-1, 2, (5, codes.shape[1])).astype(getattr(tk, dtype).dtype)
    schedule = {"warps": 4, "products": ["swapped rows"], "split": 1}
    for result in on_both(dequantized, x, w, field=getattr(tk, field), arch=arch, schedule=schedule):
        np.testing.assert_array_equal(result, (x.astype(float) @ codes.T).astype(result.dtype))
    assert "lop3" in binaries[0].ptx


@pytest.mark.parametrize("channels, stride", sampled([(77, 1), (72, 2), (8, 1)], [(77, 1)]))
@pytest.mark.thorough
def test_hoisted_rows_stop_at_every_edge(channels, stride, binaries):
    """The last vector of each row is cut short, and what lies past it in memory is not a number."""
    x, w = convolution.inputs(Draw(), C=80)
    x[..., channels:] = np.nan
    x, w = x[..., :channels], w[:, :, :channels]
    schedule = {"tiles": {"p": 64, "f": 32, "c": 64}, "warps": 4, "split": 1}
    for result in on_both(convolution.convolution, x, w, stride=stride, schedule=schedule):
        assert_close(result, convolution.reference(*widened([x, w]), stride=stride))
    assert "cp.async.mbarrier" in binaries[0].ptx


PERMUTED = [("sm_90a", 4, False), ("sm_90a", 8, True), ("sm_89", 4, False)]


@pytest.mark.parametrize("arch, warps, stagger", sampled(PERMUTED, [("sm_90a", 8, True)]))
@pytest.mark.thorough
def test_a_permuted_summed_axis_keeps_8_bit_weights_in_registers(arch, warps, stagger, binaries):
    arguments = attention_fp8.inputs(Draw(), H=1, N=150)
    schedule = {
        "tiles": {"m": 16 * warps, "k": 64},
        "warps": warps,
        "products": ["rows"] * 2,
        "stagger": stagger,
        "split": 1,
    }
    expected = attention_fp8.reference(*widened(arguments))
    for result in on_both(attention_fp8.attention_fp8, *arguments, arch=arch, schedule=schedule):
        np.testing.assert_allclose(result, expected, atol=attention_fp8.TOLERANCE * np.abs(expected).max())
    assert [name for name in ("ld.shared.u8", "st.shared.u16", "st.shared.v2.u8") if name in binaries[0].ptx] == []


@tk.kernel
def product(a, b):
    return a @ b


SCALAR = [(dtype, orders) for dtype in ("f4", "f8", "i4", "i2") for orders in ("CC", "CF", "FC")]


@pytest.mark.parametrize("dtype, orders", sampled(SCALAR, [("f4", "CC")]))
def test_a_scalar_matmul_reads_its_operands_in_vectors(dtype, orders):
    shapes = (68, 44), (44, 132)
    a, b = (random.integers(-9, 10, shape).astype(dtype, order=order) for shape, order in zip(shapes, orders))
    with sim.recording() as records:
        np.testing.assert_array_equal(product.on("sim", schedule={"tiles": {"m": 64, "n": 128, "k": 16}})(a, b), a @ b)
    assert records[0].conflicts == 0
