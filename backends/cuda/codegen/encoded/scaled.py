"""Prints the block-scaled `mma.sync`. Each thread supplies the scales of one of its fragment's rows."""

from __future__ import annotations

from tkdsl.backends.cuda.codegen import prelude
from tkdsl.backends.cuda.codegen.emitter import Emitter
from tkdsl.backends.cuda.codegen.encoded.extras import Extra
from tkdsl.backends.cuda.codegen.index_expressions import total
from tkdsl.backends.cuda.codegen.matmuls import Partition, fragment_loader
from tkdsl.backends.cuda.codegen.memory.loads_stores import shared_address
from tkdsl.ir.core import Op
from tkdsl.ir.layouts import WARP, Digit
from tkdsl.lowering.gpu.encodings.costs import multiplied_bytes
from tkdsl.lowering.gpu.mma.instructions import MMA_SYNC


class _Operand:
    """Loads the fragments and the scales of 16 rows of A, or columns of B, for the instruction at `step`."""

    def __init__(self, out: Emitter, op: Op, part: Partition, side: int) -> None:
        self.out, self.side, self.is_a = out, side, side == part.row
        self.tile, self.extra = op.multiplicands[side], Extra(out, op, side)
        self.warps = part.warps_of_a if self.is_a else part.warps_of_b
        self.depth = round(MMA_SYNC.depth_bytes / multiplied_bytes(op))  # of an instruction
        self.bits, self.block = self.extra.encoding.bits, self.extra.encoding.block
        self.is_widened = self.bits * self.depth < 8 * MMA_SYNC.depth_bytes  # fp4 beside fp8
        self.format = "e4m3" if self.is_widened else self.extra.encoding.values
        self.ldmatrix = fragment_loader(out, self.tile, side, [part.row, part.column], self.warps)

    def _place(self, quad: list[Digit]) -> tuple[str, str]:
        return self.extra.thread_place([*quad, Digit(self.side, 8, 1), *self.warps])

    def _registers(self) -> list[tuple[int, int]]:
        """The first row of each of the four, and its half of K."""
        return [(8 * (r % 2), r // 2) if self.is_a else (8 * (r // 2), r % 2) for r in range(4)]

    def load_values(self, registers: str, position: str) -> None:
        word = self.tile.dtype.bits
        if not self.is_widened:
            self.out.line(self.ldmatrix(registers, position, f"step / {word // self.bits}"))
            return
        row, byte = self._place([Digit(1 - self.side, 4, 2)])
        for r, (rows, half) in enumerate(self._registers()):
            place = [total([row, position, str(rows)]), f"step / {word // self.bits} + {half * 64 // word}"]
            address = total([shared_address(self.out, self.tile, place[::-1] if self.side else place), byte])
            self.out.call(f"{registers}[{r}] = e2m1_to_e4m3", [f"*(const unsigned short*)({address})"])

    def scales(self, position: str) -> str:
        row, _ = self._place([Digit(self.side, 2, 8), Digit(None, 2, 0)] if self.is_a else [Digit(None, 4, 0)])
        return self.extra.word(total([row, position]), f"step / {self.block}", self.depth // self.block)

    def take_signs(self, registers: str, position: str) -> None:
        """Moves the sign of each scale onto its values."""
        row, block = self._place([Digit(None, 2, 0), Digit(1 - self.side, 2, 1)])
        for r, (rows, half) in enumerate(self._registers()):
            column = total([block, f"step / {self.block}", str(2 * half)])
            scale = self.extra.word(total([row, position, str(rows)]), column, 1)
            self.out.line(f"if ({scale} & 0x80) {registers}[{r}] ^= 0x88888888;")

    def gather_signs(self, signs: str, depth: int) -> None:
        rows = self.tile.type.static_shape[self.side]
        with self.out.braces(self.out.unrolled(rows, WARP)), self.out.braces(self.out.unrolled(depth // 16, 4, "j")):
            self.out.line(f"{signs} |= {self.extra.word(f'(i + tid % {WARP}) % {rows}', 'j', 4)};")


def mma_sync(out: Emitter, op: Op, part: Partition, accumulator: str) -> None:
    a, b = (_Operand(out, op, part, side) for side in (part.row, part.column))
    depth, blocks = part.a.type.static_shape[part.column] * part.a.dtype.bits // a.bits, part.rows // part.row_step
    multiply = out.use(prelude.scaled_mma(a.format, b.format, a.extra.encoding.extra, a.depth // a.block))

    def load(operand: _Operand, registers: str, scales: list[str], position: str, is_signed: bool) -> None:
        operand.load_values(registers, position)
        for i, name in enumerate(scales):
            out.line(f"{name} = {operand.scales(total([position, str(8 * i)]))};")
        if is_signed:
            operand.take_signs(registers, position)
            out.line(" ".join(f"{name} &= 0x7f7f7f7f;" for name in scales))

    def steps(heading: str, is_signed: bool) -> None:
        with out.braces(heading):
            left, right, of_left, of_right = map(out.names.fresh, ("left", "right", "left_scales", "right_scales"))
            out.line(f"unsigned {left}[{blocks}][4], {of_left}[{blocks}];")
            with out.braces(out.unrolled(blocks)):
                load(a, f"{left}[i]", [f"{of_left}[i]"], f"i * {part.row_step}", is_signed)
            with out.braces(out.unrolled(part.columns, MMA_SYNC.column_step, "j")):
                out.line(f"unsigned {right}[4], {of_right}[2];")
                load(b, right, [f"{of_right}[{half}]" for half in (0, 1)], "j", is_signed)
                with out.braces(out.unrolled(blocks)):
                    for half in (0, 1):
                        target = total([accumulator, f"i * {part.columns // 2}", "j / 2", str(4 * half)])
                        fragments = f"{left}[i]", total([right, str(2 * half)])
                        out.call(multiply, [target, *fragments, f"{of_left}[i]", f"{of_right}[{half}]"])

    if not a.extra.encoding.is_signed:
        steps(out.unrolled(depth, a.depth, "step"), is_signed=False)
        return
    signs = out.names.fresh("signs")
    why = "The instruction takes no negative scale, so a tile with one goes a slower way."
    out.line(f"unsigned {signs} = 0;  // {why}")
    a.gather_signs(signs, depth)
    b.gather_signs(signs, depth)
    with out.braces(f"if (__any_sync(~0u, {signs} & 0x80808080))"):
        steps(f"ROLLED for (int step = 0; step < {depth}; step += {a.depth})", is_signed=True)
    with out.braces("else"):
        steps(out.unrolled(depth, a.depth, "step"), is_signed=False)
