"""Takes fields of 1 to 7 bits out of a window of bytes, and touches no byte that holds none of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tkdsl.backends.cpu.registers import Index, Register
from tkdsl.backends.cpu.windows import Lanes, Window, is_one
from tkdsl.ir.sizes import divide_up


@dataclass(frozen=True)
class Fields:
    """They run along the last axis of `packed`, from bit `phase` of its first byte."""

    packed: Window
    bits: int
    phase: Index
    signed: bool

    def read(self, position: Sequence[Index], axis: int | None, lanes: Lanes) -> Register:
        code, (*outer, field) = self.packed.pointer.code, position
        bit = code.index(self.phase + field * self.bits)
        if axis != len(outer):
            words, shifts = self._straddling(outer, bit, axis, lanes)
        elif lanes.left is None and is_one(self.packed.strides[-1]):
            words, shifts = self._in_words(outer, bit, lanes.width)
        else:
            last = lanes.width - 1 if lanes.left is None else lanes.left - 1
            steps = code.intrinsic("smin", code.numbers("i64", range(lanes.width)), last)
            words, shifts = self._straddling(outer, bit + steps * self.bits, None, lanes)
        if self.signed:
            return ((words << 32 - self.bits - shifts) >> 32 - self.bits).convert("trunc", "i8")
        return (words.binary("lshr", shifts) & (1 << self.bits) - 1).convert("trunc", "i8")

    def _straddling(
        self, outer: Sequence[Index], bit: Register, axis: int | None, lanes: Lanes
    ) -> tuple[Register, Register]:
        """For each field, the bytes of its first and last bits, and where it starts in them."""

        def byte(at: Register) -> Register:
            if at.lanes:
                return at.code.gather(self.packed.address([*outer, at >> 3]), "i8").convert("zext", "i32")
            return self.packed.read([*outer, at >> 3], axis, lanes).convert("zext", "i32")

        words = byte(bit) | byte(bit + (self.bits - 1)) << 8 if 8 % self.bits else byte(bit)
        return words, (bit & 7).convert("trunc", "i32")

    def _in_words(self, outer: Sequence[Index], bit: Register, width: int) -> tuple[Register, Register]:
        """Each 32-bit word is broadcast to the lanes whose fields it holds."""
        code, bits = bit.code, self.bits
        count = min(8 if bits <= 4 else 4, width)
        total = width * bits // 8
        is_aligned = isinstance(self.phase, int) and self.phase == 0 and width * bits % 8 == 0
        start = self.packed.address([*outer, bit >> 3])
        self.packed.fetch_ahead([*outer, bit >> 3], len(outer), total)
        words: list[Register] = []
        shifts: list[int] = []
        for first in range(0, width * bits, count * bits):
            if is_aligned:
                byte = max(min(first // 8, total - 4), 0)
                word, skipped = _load_bytes(start.offset(byte), min(total, 4)).convert("trunc", "i32"), first - 8 * byte
            else:
                word, skipped = self._word_at(outer, bit + first, count * bits), 0
            words.append(word.splat(count))
            shifts += range(skipped, skipped + count * bits, bits)
        return code.join(words), code.numbers("i32", shifts)

    def _word_at(self, outer: Sequence[Index], bit: Register, length: int) -> Register:
        """`length` bits from anywhere, which may reach into one more byte than they fill."""
        filled = divide_up(length, 8)
        head = _load_bytes(self.packed.address([*outer, bit >> 3]), filled)
        last = _load_bytes(self.packed.address([*outer, bit + (length - 1) >> 3]), 1)
        return (head | last << 8 * filled).binary("lshr", bit & 7).convert("trunc", "i32")


def _load_bytes(address: Register, count: int) -> Register:
    return address.code.load(address, f"i{8 * count}").convert("zext", "i64")
