"""Prints the cost model's predictions beside published measurements, with the experts' tiles pinned.

It needs no GPU. docs/benchmarks.md gives the sources.
"""

import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "examples")]

from benchmarks.gpu_suite.calls import Call  # noqa: E402
from tkdsl.backends.cuda.toolchain import nvrtc  # noqa: E402


class Row(NamedTuple):
    call: Call
    schedule: dict
    work: float  # FLOP, or bytes
    measured: tuple[float, ...]  # TFLOP/s, or TB/s
    arch: str = "sm_90a"

    def predicted(self):
        bound = self.call.kernel.on("sim", arch=self.arch, schedule=self.schedule)
        report = bound.compile_for(*self.call.views(), **self.call.constants).report.to_dict()
        return self.work / report["predicted_seconds"] / 1e12


def matmul(n, *measured):
    schedule = {"tiles": {"m": 128, "n": 256, "k": 64}, "warps": 8}
    return Row(Call("linear", f"bf16[{n}, {n}], bf16[{n}, {n}]"), schedule, 2 * n**3, measured)


def paired_matmul(n, *measured):
    """Each pair of blocks makes 256 x 256 results, through six stages."""
    schedule = {"tiles": {"m": 128, "n": 256, "k": 64}, "products": ["tcgen05 rows"], "pairs": True, "depth": 6}
    return Row(Call("linear", f"f16[{n}, {n}], f16[{n}, {n}]"), schedule, 2 * n**3, measured, "sm_100")


def attention(shape, tiles, measured, causal=False, **decisions):
    (b, h, n, d), (rows, keys) = shape, tiles
    call = Call("attention", ", ".join([f"f16[{b}, {h}, {n}, {d}]"] * 3), {"causal": causal})
    schedule = {"tiles": {"m": rows, "k": keys}, "warps": rows // 16, **decisions}
    return Row(call, schedule, 4 * b * h * n * n * d / (1 + causal), (measured,))


def attention_in_turn(shape, *measured):
    """Two tiles of 128 queries, a row to a thread, as in FlashAttention-4."""
    (b, h, n, d), schedule = shape, {"tiles": {"m": 256, "k": 128}, "warps": 8, "pingpong": True}
    call = Call("attention", ", ".join([f"bf16[{b}, {h}, {n}, {d}]"] * 3))
    return Row(call, schedule, 4 * b * h * n * n * d, measured, "sm_100")


def streaming(name, signature, nbytes, measured):
    return Row(Call(name, signature), {}, nbytes, (measured,))


ROWS = {
    "matmul, 4,096 cubed": matmul(4096, 716, 763),
    "matmul, 8,192 cubed": matmul(8192, 795, 808),
    "attention, heads of 64": attention((1, 32, 16384, 64), (192, 128), 497),
    "attention, heads of 128": attention((1, 16, 16384, 128), (128, 176), 648),
    "attention, heads of 256": attention((1, 8, 16384, 256), (128, 80), 756),
    "causal, heads of 64": attention((1, 32, 16384, 64), (192, 128), 473, causal=True),
    "causal, heads of 128": attention((1, 16, 16384, 128), (128, 128), 616, causal=True),
    "causal, heads of 256": attention((1, 8, 16384, 256), (128, 80), 642, causal=True),
    "512 tokens, heads of 64": attention((32, 32, 512, 64), (192, 128), 333),
    "512 tokens, heads of 128": attention((32, 16, 512, 128), (128, 176), 467),
    "512 tokens, heads of 256": attention((32, 8, 512, 256), (128, 80), 482),
    "8,448 tokens": attention((4, 16, 8448, 128), (128, 128), 661),
    "8,448 tokens, not pipelined": attention((4, 16, 8448, 128), (128, 128), 582, stagger=False, pingpong=True),
    "B200: attention, heads of 128": attention_in_turn((1, 16, 32768, 128), 1613),
    "softmax, rows of 4,096": streaming("softmax", "f32[32768, 4096]", 1 << 30, 3.0),
    "RMS norm, rows of 8,192": streaming("rms_norm", "bf16[32768, 8192], bf16[8192]", 1 << 30, 3.0),
    "sum of 2**30 elements": streaming("total", f"f32[{1 << 30}]", 1 << 32, 3.19),
    "B200: matmul, 8,192 cubed": paired_matmul(8192, 1302, 1348),
}


def main():
    print(f"{'TFLOP/s, or TB/s':32}{'measured':>12}{'predicted':>12}{'error':>12}")
    with mock.patch.object(nvrtc, "is_available", lambda: False):  # A spill would replace the experts' schedule.
        for name, row in ROWS.items():
            predicted = row.predicted()
            errors = ", ".join(f"{predicted / each - 1:+.0%}" for each in row.measured)
            print(f"{name:32}{', '.join(map(str, row.measured)):>12}{predicted:12.4g}{errors:>12}", flush=True)


if __name__ == "__main__":
    main()
