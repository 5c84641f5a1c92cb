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
}


@pytest.mark.filterwarnings("ignore::tkdsl.PerformanceWarning")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_stage_agrees(case):
    for stage in STAGES:
        case.check(stage)
