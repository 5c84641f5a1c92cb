"""Sorts a row of unsigned words in cache: by counting ranks if it is short, and otherwise by a radix sort.

Each routine takes the words, a row for the result, a spare row and the length. Rows are padded to whole vectors.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tkdsl.backends.cpu.llvm.builder import Code
from tkdsl.backends.cpu.llvm.registers import Index, Register, Variable
from tkdsl.ir.ops.sorting import DIGIT_BITS

DIGITS = 1 << DIGIT_BITS
FILTERED = 16  # words that are tested at once against a selection's bound
FEWEST_GROUPS = 64  # in a long row, so that their minima do not wait for one another


class Words(NamedTuple):
    """Their width, and the bits by which they have yet to be sorted."""

    itemsize: int
    low: int
    high: int

    @property
    def element(self) -> str:
        return f"i{8 * self.itemsize}"

    @property
    def shifts(self) -> range:
        return range(self.low, self.high, DIGIT_BITS)

    def load(self, row: Register, at: Index, lanes: int = 0) -> Register:
        return row.code.load(row.offset(at, self.element), self.element, lanes)

    def store(self, word: Register, row: Register, at: Index) -> None:
        row.code.store(word, row.offset(at, self.element))

    def digit(self, word: Register, shift: int) -> Register:
        digit = word.binary("lshr", shift) & DIGITS - 1
        return digit if self.itemsize == 8 else digit.convert("zext", "i64")


def sort_row(words: Words, source: Register, result: Register, spare: Register, length: Index) -> None:
    code = source.code
    code.call(code.module.shared(_sort, ["ptr", "ptr", "ptr", "i64"], words), source, result, spare, length)


def select_from_row(
    words: Words, source: Register, result: Register, spares: list[Register], length: Index, count: Index
) -> None:
    """Sorts only the first `count` of the result. It takes two spare rows."""
    code = source.code
    code.call(code.module.shared(_select, [*["ptr"] * 4, "i64", "i64"], words), source, result, *spares, length, count)


def _sort(code: Code, words: Words) -> None:
    """Counting ranks is quadratic, but has no tables to set up."""
    source, result, spare, length = code.parameters
    longest_ranked = math.isqrt(code.machine.lanes * DIGITS * len(words.shifts))
    with code.when(length <= longest_ranked) as otherwise:
        _by_ranks(words, source, result, length, longest_ranked)
        otherwise()
        _by_digits(words, source, result, spare, length)


def _by_ranks(words: Words, source: Register, result: Register, length: Register, longest: int) -> None:
    """Equal words have one rank, and leave gaps after it, which a running maximum fills."""
    code, lanes = source.code, source.code.machine.lanes
    ranks, zero = code.stack(f"[{longest + lanes} x {words.element}]"), code.constant(words.element, 0)
    with code.count(0, length, lanes) as first:
        own, below = words.load(source, first, lanes), Variable(zero.splat(lanes))
        with code.count(0, length) as other:
            below.set(below.get() - words.load(source, other).compare("ult", own).convert("sext", words.element))
        words.store(below.get(), ranks, first)
        words.store(zero.splat(lanes), result, first)
    with code.count(0, length) as at:
        words.store(words.load(source, at), result, words.load(ranks, at))
    greatest = Variable(zero)
    with code.count(0, length) as at:
        greatest.set(code.intrinsic("umax", greatest.get(), words.load(result, at)))
        words.store(greatest.get(), result, at)


def _by_digits(words: Words, source: Register, result: Register, spare: Register, length: Register) -> None:
    """One sweep counts every digit. A pass is skipped if all the words have the same."""
    code, passes = source.code, len(words.shifts)
    tables = code.stack(f"[{passes * DIGITS} x i32]")
    code.call("llvm.memset.p0.i64", tables, code.constant("i8", 0), 4 * passes * DIGITS, code.constant("i1", 0))

    def counter(word: Register, shift: int) -> Register:
        return tables.offset(words.shifts.index(shift) * DIGITS, "i32").offset(words.digit(word, shift), "i32")

    def increment(address: Register) -> Register:
        code.store((count := code.load(address, "i32")) + 1, address)
        return count.convert("zext", "i64")

    with code.count(0, length) as at:
        word = words.load(source, at)
        for shift in words.shifts:
            increment(counter(word, shift))
    current, target, idle = map(Variable, (source, result, spare) if passes % 2 else (source, spare, result))
    for number, shift in enumerate(words.shifts):
        before, after = current.get(), target.get()
        with code.when(code.load(counter(words.load(before, 0), shift), "i32").convert("zext", "i64") < length):
            _exclusive_scan(tables.offset(number * DIGITS, "i32"))
            with code.count(0, length) as at:
                word = words.load(before, at)
                words.store(word, after, increment(counter(word, shift)))
            current.set(after)
            target.set(idle.get())
            idle.set(after)
    with code.when(current.get().compare("ne", result)):
        code.copy_bytes(result, current.get(), length * words.itemsize)


def _exclusive_scan(counts: Register) -> None:
    code, lanes = counts.code, counts.code.machine.lanes
    zeros = code.constant("i32", 0).splat(lanes)
    total = Variable(zeros)
    with code.count(0, DIGITS, lanes) as at:
        sums = own = code.load(counts.offset(at, "i32"), "i32", lanes)
        for shift in (1 << bit for bit in range(lanes.bit_length() - 1)):
            sums += zeros.shuffle(range(lanes - shift, 2 * lanes - shift), sums)
        code.store(total.get() + sums - own, counts.offset(at, "i32"))
        total.set(total.get() + sums.shuffle([lanes - 1] * lanes))


def _select(code: Code, words: Words) -> None:
    """Of the minima of 2k interleaved groups, the k-th bounds the k-th word. About 1.4k words lie within that bound."""
    source, result, kept, spare, length, count = code.parameters
    lanes = code.machine.lanes
    groups = code.greatest(count * 2, code.least(length >> 5, FEWEST_GROUPS)) + (lanes - 1) & -lanes
    assert isinstance(groups, Register)
    with code.when((count < 1) | (groups * 2 > length)):
        sort_row(words, source, result, spare, length)
        code.leave("void")
    code.copy_bytes(kept, source, groups * words.itemsize)
    with code.count(groups, length - groups + 1, groups) as start, code.count(0, groups, lanes) as at:
        least = code.intrinsic("umin", words.load(kept, at, lanes), words.load(source, start + at, lanes))
        words.store(least, kept, at)
    sort_row(words, kept, result, spare, groups)
    bound = Variable(code.constant(words.element, 0))
    with code.count(0, count) as at:  # Minima with equal keys may be in any order.
        bound.set(code.intrinsic("umax", bound.get(), words.load(result, at)))
    sort_row(words, kept, result, spare, _filter(words, source, kept, length, bound.get()))


def _filter(words: Words, source: Register, kept: Register, length: Register, bound: Register) -> Register:
    """Copies the words that are within `bound`, in their order, and gives their number."""
    code = source.code
    count = Variable(code.index(0))

    def append(at: Index) -> None:
        words.store(word := words.load(source, at), kept, count.get())
        count.set(count.get() + word.compare("ule", bound).convert("zext", "i64"))

    with code.count(0, length & -FILTERED, FILTERED) as start:
        flags = words.load(source, start, FILTERED).compare("ule", bound).bitcast(f"i{FILTERED}", 0)
        with code.when(flags.compare("ne", 0)):
            for offset in range(FILTERED):
                append(start + offset)
    with code.count(length & -FILTERED, length) as at:
        append(at)
    return count.get()
