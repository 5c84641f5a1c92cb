"""Matmuls of MXFP8, MXFP4 and NVFP4 use the block-scaled MMAs, however their decoding is written."""

import numpy as np
import pytest
from codegen.common import sampled
from encoded.operands import assert_close, lowered, numbers, scaled
from quantise_nvfp4 import quantise_nvfp4

import tkdsl as tk

pytestmark = pytest.mark.filterwarnings("error::tkdsl.PerformanceWarning")

TARGETS = ["sm_100", "sm_120"]
E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6


def values_of(x):
    return tk.unpack(x, tk.float4_e2m1fn) if x.dtype in (tk.uint8, tk.int32) else x


def scales_of(s):
    return tk.unpack(s, tk.float8_e8m0fnu) if s.dtype == tk.uint8 else s


def block_of(s):
    return 32 if s.dtype == tk.uint8 else 16


def repeated(x, s, dtype=tk.bfloat16):
    return values_of(x).astype(dtype) * scales_of(s).astype(dtype).repeat(block_of(s), axis=-1)


def reshaped(x, s):
    values = values_of(x)
    blocks = values.reshape(*values.shape[:-1], -1, block_of(s)).astype(tk.float32)
    return (scales_of(s).astype(tk.float32)[..., None] * blocks).reshape(values.shape)


def indexed(x, s):
    values = values_of(x).astype(tk.float32)
    return (values * scales_of(s)[..., tk.arange(values.shape[-1]) // block_of(s)].astype(tk.float32)).astype("bf16")


def from_a_table(x, s):
    return E2M1[tk.unpack(x, tk.uint4)] * scales_of(s).astype(tk.float32).repeat(block_of(s), axis=-1)


def by_exponentials(x, s):
    return values_of(x).astype(tk.float32) * tk.exp2(s.astype(tk.float32) - 127).repeat(32, axis=-1)


def by_hand(x, s):
    codes = tk.stack([x & 15, x >> 4], axis=-1).reshape(len(x), -1)
    magnitudes = E2M1[:8][codes & 7]
    return tk.where(codes >= 8, -magnitudes, magnitudes) * 2.0 ** (s.repeat(32, axis=-1).astype(tk.float32) - 127)


def by_shifts(x, s):
    codes = x[..., None] >> 4 * tk.arange(8).astype(tk.int32) & 15
    return E2M1[codes.reshape(len(x), -1)] * scales_of(s).astype(tk.float32).repeat(32, axis=-1)


def whole(a, a_scales, b, b_scales, *, decode=repeated):
    return decode(a, a_scales) @ decode(b, b_scales).mT


def in_tiles(a, a_scales, b, b_scales, scale=None):
    out = tk.empty((len(a), len(b)), tk.float32)
    for m, n in tk.grid(tk.tiles(len(a)), tk.tiles(len(b))):
        acc = tk.zeros((m, n)) + 1
        for k in tk.tiles(values_of(a).shape[1]):
            block = k.index // block_of(a_scales)
            x = values_of(a)[m, k].astype(tk.float32) * scales_of(a_scales)[m, block].astype(tk.float32)
            y = values_of(b)[n, k].astype(tk.float32) * scales_of(b_scales)[n, block].astype(tk.float32)
            acc += (x if scale is None else x * scale) @ y.T
        out[m, n] = acc - 1
    return out


def simulated(program, *arguments, arch, binaries, **constants):
    result = tk.kernel(program).on("sim", arch=arch)(*arguments, **constants)
    assert ".block_scale" in binaries[-1].ptx
    assert not any(usage.spill_bytes for usage in binaries[-1].usage.values())
    return result


PAIRS = [
    ("e4m3", "e4m3"),
    ("e5m2", "e4m3"),
    ("mxfp4", "mxfp4"),
    ("nvfp4", "nvfp4"),
    ("e4m3", "mxfp4"),
    ("mxfp4", "e5m2"),
]
FORMATS = [(arch, *pair, depth) for arch in TARGETS for pair in PAIRS for depth in (160, 512)]


@pytest.mark.parametrize("arch, left, right, depth", sampled(FORMATS, [("sm_120", "e4m3", "mxfp4", 160)]))
def test_each_format_at_ragged_sizes(arch, left, right, depth, binaries):
    """Rows of 512 elements have aligned scales, which TMA loads."""
    a, b = scaled(left, 70, depth), scaled(right, 41, depth)
    assert_close(simulated(whole, *a[:2], *b[:2], arch=arch, binaries=binaries), a.dense @ b.dense.T)


@pytest.mark.parametrize("arch", sampled(TARGETS, TARGETS[:1]))
def test_negative_and_nan_scales_of_nvfp4(arch, binaries):
    def edit(codes):
        codes[3, 1], codes[5, 2], codes[7, 9] = 0x7F, 0xFF, 0
        codes[::3, 8:] |= 0x80

    a, b = scaled("nvfp4", 24, 256, edit=edit), scaled("nvfp4", 17, 256, edit=edit)
    assert_close(simulated(whole, *a[:2], *b[:2], arch=arch, binaries=binaries), a.dense @ b.dense.T)


@pytest.mark.thorough
@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("format, depth", [("e4m3", 100), ("mxfp4", 330), ("nvfp4", 72)])
def test_nan_past_a_ragged_end_reaches_nothing(arch, format, depth, binaries):
    """The arrays go on past the end of the sum, which is inside a block. One NaN before it spoils its own row."""

    def edit(codes):
        codes[:, -(-depth // (16 if format == "nvfp4" else 32)) :] = codes[2, 0] = 0xFF

    a, b = scaled(format, 20, 512, edit=edit), scaled(format, 24, 512, edit=edit)
    cut = depth if format == "e4m3" else depth // 2
    got = simulated(in_tiles, a.values[:, :cut], a.extra, b.values, b.extra, arch=arch, binaries=binaries)
    assert_close(got, a.dense[:, :depth] @ b.dense[:, :depth].T)


def with_tensor_scales(a, a_scales, b, b_scales, scale):
    x = repeated(a, a_scales, tk.float32) / scale
    return x @ (values_of(b).astype(tk.float32) * (b_scales.astype(tk.float32) * scale * 3).repeat(16, axis=1)).T


def by_columns(a, a_scales, b, b_scales):
    y = b.astype(tk.bfloat16) * scales_of(b_scales).astype(tk.bfloat16).repeat(32, axis=0)
    return repeated(a, a_scales) @ y


def by_experts(a, a_scales, b, b_scales, chosen):
    out = tk.empty((len(chosen), len(a), b.shape[1]), tk.float32)
    for i, m, n in tk.grid(len(chosen), tk.tiles(len(a)), tk.tiles(b.shape[1])):
        expert = chosen[i]
        out[i, m, n] = repeated(a[m], a_scales[m]) @ repeated(b[expert, n], b_scales[expert, n]).T
    return out


def quantising(x, b, b_scales):
    blocks = x.reshape(len(x), -1, 32)
    scales = tk.pack(tk.abs(blocks).max(axis=-1) / 128, tk.float8_e8m0fnu)
    codes = (blocks / scales_of(scales).astype(tk.float32)[..., None]).astype(tk.float8_e4m3fn).reshape(x.shape)
    return repeated(codes, scales) @ repeated(b, b_scales).T


def quantising_to_nvfp4(x, b, b_scales):
    return repeated(*quantise_nvfp4(x, 1.0)) @ repeated(b, b_scales).T


F8, G8, MX, NX, NV, OV = (scaled(name, n, 320) for name in ("e4m3", "mxfp4", "nvfp4") for n in (40, 24))
BATCH, SCALE, CHOSEN = scaled("mxfp4", 3, 24, 320), np.float32(0.37), np.int32([2, -3])
# Each with its arguments, its constants and its result.
PROGRAMS = {
    "reshape": (whole, (*MX[:2], *NX[:2]), {"decode": reshaped}, MX.dense @ NX.dense.T),
    "reshape of fp8": (whole, (*F8[:2], *G8[:2]), {"decode": reshaped}, F8.dense @ G8.dense.T),
    "index": (whole, (*NV[:2], *OV[:2]), {"decode": indexed}, NV.dense @ OV.dense.T),
    "table": (whole, (*MX[:2], *NX[:2]), {"decode": from_a_table}, MX.dense @ NX.dense.T),
    "exponentials": (whole, (*F8[:2], *G8[:2]), {"decode": by_exponentials}, F8.dense @ G8.dense.T),
    "by hand": (whole, (*MX[:2], *NX[:2]), {"decode": by_hand}, MX.dense @ NX.dense.T),
    "shifts": (whole, (MX.values.view("i4"), MX.extra) * 2, {"decode": by_shifts}, MX.dense @ MX.dense.T),
    "float16": (whole, (*NV[:2], *OV[:2]), {"decode": lambda x, s: repeated(x, s, tk.float16)}, NV.dense @ OV.dense.T),
    "wide words": (whole, (MX.values.view(np.int32), MX.extra, *NX[:2]), {}, MX.dense @ NX.dense.T),
    "tiles": (in_tiles, (*F8[:2], *G8[:2]), {}, F8.dense @ G8.dense.T),
    "tensor scales": (with_tensor_scales, (*NV[:2], *OV[:2], SCALE), {}, 3 * NV.dense @ OV.dense.T),
    "tensor scale in tiles": (in_tiles, (*NV[:2], *OV[:2], SCALE), {}, SCALE * NV.dense @ OV.dense.T),
    "reversed scales": (whole, (*F8[:2], *G8[:2]), {"decode": lambda x, s: repeated(x, s[::-1])}, None),
    "by columns": (by_columns, (*F8[:2], G8.values.T.copy(), G8.extra.T.copy()), {}, F8.dense @ G8.dense.T),
    "batch": (whole, (*MX[:2], *BATCH[:2]), {}, MX.dense @ BATCH.dense.swapaxes(1, 2)),
    "one row": (whole, (MX.values[:1], MX.extra[:1], *NX[:2]), {}, MX.dense[:1] @ NX.dense.T),
    "merged rows": (
        lambda a, s, b, t: repeated(a.reshape(-1, a.shape[-1]), s.reshape(-1, s.shape[-1])) @ repeated(b, t).T,
        (*BATCH[:2], *NX[:2]),
        {},
        BATCH.dense.reshape(-1, 320) @ NX.dense.T,
    ),
    "experts": (by_experts, (*MX[:2], *BATCH[:2], CHOSEN), {}, MX.dense @ BATCH.dense[CHOSEN].swapaxes(1, 2)),
    "quantised here": (quantising, (numbers(40, 320, dtype=np.float32), *G8[:2]), {}, None),
    "quantised here to NVFP4": (quantising_to_nvfp4, (numbers(40, 320, dtype=np.float32), *OV[:2]), {}, None),
}


def expected_of(program, arguments, constants, expected):
    return tk.kernel(program).on("interpreter")(*arguments, **constants) if expected is None else expected


@pytest.mark.parametrize(
    "name", sampled(list(PROGRAMS), ["reshape", "by hand", "tensor scale in tiles", "quantised here"])
)
def test_each_way_of_writing_it_gets_scaled_mmas(name):
    program, arguments, constants, _ = PROGRAMS[name]
    got = lowered(program, *arguments, arch="sm_120", **constants)
    assert_close(got.result, expected_of(*PROGRAMS[name]))
    assert got.extras == [2]


@pytest.mark.thorough
@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("name", ["wide words", "by columns", "experts", "tensor scale in tiles", "quantised here"])
def test_those_ways_on_the_simulator(name, arch, binaries):
    program, arguments, constants, _ = PROGRAMS[name]
    got = simulated(program, *arguments, arch=arch, binaries=binaries, **constants)
    assert_close(got, expected_of(*PROGRAMS[name]))


def other_blocks(x, s):
    return values_of(x).astype(tk.bfloat16) * scales_of(s).astype(tk.bfloat16).repeat(64, axis=-1)[:, :320]


DECODED = {  # whose results the instructions would change
    "rounded to float16": (MX, NX, lambda x, s: repeated(x, s, tk.float16)),
    "rounded after a scale": (NV, OV, lambda x, s: (repeated(x, s, tk.float32) * 0.37).astype(tk.bfloat16)),
    "other blocks": (MX, NX, other_blocks),
    "shifted": (F8, G8, lambda x, s: repeated(x, s) + 1),
    "two kinds of scale": (MX, OV, repeated),
}


@pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
@pytest.mark.parametrize("name", sampled(list(DECODED), ["rounded after a scale"]))
def test_any_other_operand_is_decoded_as_written(name):
    a, b, decode = DECODED[name]
    got = lowered(whole, *a[:2], *b[:2], arch="sm_120", decode=decode)
    assert_close(got.result, expected_of(whole, (*a[:2], *b[:2]), {"decode": decode}, None))
    assert not any(got.extras)


@pytest.mark.thorough
@pytest.mark.parametrize("schedule", [{"products": ["scalar"]}, {"tiles": {"k": 48}}])
@pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
def test_so_is_one_under_a_schedule_that_the_instructions_cannot_follow(schedule):
    got = lowered(in_tiles, *F8[:2], *G8[:2], arch="sm_120", schedule=schedule)
    assert_close(got.result, F8.dense @ G8.dense.T)
    assert got.extras == [0]
