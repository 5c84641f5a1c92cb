"""Faults that random programs found, shrunk. sweep.py prints each as a `Case` that can be pasted here."""

import pytest

from tests.random.cases import STAGES, Case, Input

CASES = {
    "an open tile size shrinks until whole axes fit in shared memory": Case(
        """
def program(x2, x3, x9, x15, x16):
    out = tk.zeros((8, 8, 15), tk.float32)
    for m in tk.grid(tk.tiles(15)):
        v4 = tk.take_along_axis(x2[:, :, m], tk.unpack(x3, tk.int2)[:, :, m].astype(tk.int32) % 16, 1)
        v12 = tk.zeros((8, m), tk.float32)
        for k in tk.tiles(32, size=32):
            v12 += x15[:, 2 * k.index].astype(tk.float16) @ x16[k, m]
        out[:, :, m] = v4 + x9[:, :, m] - v12[:, None, :]
    return (out,)
""",
        {
            "x2": Input("float32", (8, 16, 15), -3, 3, "aligned"),
            "x3": Input("uint8", (8, 8, 4), 0, 255, "aligned"),
            "x9": Input("float32", (8, 8, 15), -3, 3, "aligned"),
            "x15": Input("float32", (8, 64), -3, 3, "aligned"),
            "x16": Input("float16", (32, 15), 0, 7, "aligned"),
        },
    ),
    "an 8-bit operand keeps its swizzle when its depth equals a split axis": Case(
        """
def program(s2, x4, x5, x10, x11, x12, out16):
    out18 = tk.zeros((2, 16, 16, 16), tk.int32)
    for m1, n3 in tk.grid(tk.tiles(s2, size=16), tk.tiles(16, multiple_of=8)):
        v6 = tk.padded(x4, 0)[8:24, m1].astype(tk.int8) @ x5.T[m1, :]
        v8 = (v6 % 13) + 0
        if (x10[()] >= x11[()]):
            v13 = tk.take_along_axis(x12.reshape((16, 40))[n3, :], v8[:, n3].T % 40, 1)
            out16[m1.start // 16, n3, :] = v13
        out18[m1.start // 16, n3, :, :] = v8
""",
        {
            "s2": Input("int", None, 19),
            "x4": Input("float16", (16, 19), -7, 7, "aligned"),
            "x5": Input("int8", (16, 19), -3, 3, "aligned"),
            "x10": Input("float32", (), -3, 3, "aligned"),
            "x11": Input("float32", (), -3, 3, "aligned"),
            "x12": Input("int16", (640,), -7, 7, "aligned"),
            "out16": Input("int16", (2, 16, 16), 0, 0, "aligned"),
        },
        {},
        "sm_90a",
        {"tiles": {"n3": 24}},
        299,
    ),
    "packed rows need not be aligned where nothing multiplies them": Case(
        """
def program(x3, x8, x9, x14, out16):
    out15 = tk.zeros((40, 1, 8), tk.float16)
    for m1 in tk.grid(tk.tiles(x3[0], x3[1], multiple_of=8)):
        v7 = x8[:, :, m1]
        v10 = tk.take_along_axis(v7, tk.unpack(x9, tk.int5)[:, :, m1].astype(tk.float16).astype(tk.int32) % 1, 0)
        v13 = x14[:, :, :]
        out15[:, :, m1] = v10
        out16[m1, :, :, :] = v13
""",
        {
            "x3": Input("int32", (2,), 0, 8, "sorted"),
            "x8": Input("float16", (1, 1, 8), -3, 3, "aligned"),
            "x9": Input("uint8", (40, 1, 5), 0, 255, "aligned"),
            "x14": Input("float16", (1, 1, 40), -3, 3, "aligned"),
            "out16": Input("float8_e5m2", (8, 1, 1, 40), 0, 0, "aligned"),
        },
        {},
        "sm_120",
        None,
        None,
    ),
    "words for a dot instruction wait for the depth of their loop": Case(
        """
def program(s3, s12, x15, x17, out19):
    for m1, n2 in tk.grid(tk.tiles(2), tk.tiles(s3, size=5)):
        v13 = tk.zeros((n2, m1, ), tk.float32)
        for k11 in tk.tiles(s12, size=32):
            v14 = x15[()]
            v16 = x17[()]
            v18 = tk.clip(tk.broadcast_to(v14, (k11, m1)), -7, 7).astype(tk.bfloat16)
            v13 += tk.broadcast_to(v16, (n2, k11)).astype(tk.bfloat16) @ v18
        out19[n2, m1] = v13
""",
        {
            "s3": Input("int", None, 1),
            "s12": Input("int", None, 5),
            "x15": Input("int64", (), -3, 3, "aligned"),
            "x17": Input("int64", (), -3, 3, "aligned"),
            "out19": Input("float32", (1, 2), 0, 0, "aligned"),
        },
    ),
    "the tiles round a reduction stay small": Case(
        """
def program(s2, s4, x9, x10):
    out13 = tk.zeros((1, 8, 64), tk.float32)
    for m1, n3 in tk.grid(tk.tiles(s2), tk.tiles(s4)):
        v8 = x9[m1, :, :]
        v9 = tk.unpack(x10, tk.int2)[m1, :, n3].astype(tk.float16).astype(tk.int32)
        v11 = tk.take_along_axis(v8.transpose([0, 2, 1]), v9 % 17, 2)
        out13[m1, :, n3] = v11
""",
        {
            "s2": Input("int", None, 1),
            "s4": Input("int", None, 64),
            "x9": Input("float32", (1, 17, 8), -3, 3, "aligned"),
            "x10": Input("uint8", (1, 8, 16), 0, 255, "reversed"),
        },
        {},
        "sm_120",
        None,
        None,
    ),
    "a store that repeats a product stays small": Case(
        """
def program(x2, s4, x5, x6, out9):
    for m1 in tk.grid(tk.tiles(x2[0], x2[1])):
        for n3 in tk.grid(tk.tiles(s4)):
            v7 = x5 @ tk.padded(x6.reshape((5, 19)), 0)[-8:-3, m1]
            out9[n3, :, m1] = v7
""",
        {
            "x2": Input("int32", (2,), 0, 19, "sorted"),
            "s4": Input("int", None, 11),
            "x5": Input("float16", (8, 5), -1, 1, "aligned"),
            "x6": Input("float16", (95,), -7, 7, "aligned"),
            "out9": Input("float64", (11, 8, 19), 0, 0, "aligned"),
        },
        {},
        "sm_80",
        None,
        None,
    ),
}


@pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.sampled(3)
def test_every_stage_agrees(case):
    for stage in (*STAGES, "cpu", "sim") if case.schedule else (*STAGES, "cpu"):
        case.check(stage)
