"""Maps a bitonic sorting network onto the registers, lanes and warps that hold a tile.

Any word may start on any wire. So the low bits of a wire's number, which most steps pair off, go to registers, and the
next to lanes. Before the steps that would cross warps, the warps trade places with other bits, through shared memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tkdsl.ir.core import Function, Op, Tensor, Value
from tkdsl.ir.layouts import WARP, Digit, Layout, places
from tkdsl.ir.ops import replaced
from tkdsl.ir.ops.gather_scatter import gather
from tkdsl.ir.ops.sorting import network_steps
from tkdsl.ir.rewrite import Rewriter
from tkdsl.lowering.gpu.layouts.coalescing import within_threads
from tkdsl.lowering.rewriting import positions_along


class Bit(NamedTuple):
    """One bit of a position along an axis, and its place in a thread's number or in a register's."""

    in_threads: bool
    place: int
    stride: int

    @property
    def crosses_warps(self) -> bool:
        return self.in_threads and self.place >= WARP


class Run(NamedTuple):
    """Steps that need no shared memory. `attributes` are those of their `bitonic` op."""

    layout: Layout
    result: Layout
    attributes: dict[str, Any]


def bits_of(layout: Layout, axis: int) -> list[Bit]:
    """From the nearest to the farthest."""
    return [
        Bit(in_threads, place << i, digit.stride << i)
        for in_threads, digits in ((False, layout.registers), (True, layout.threads))
        for digit, place in places(digits)
        if digit.axis == axis
        for i in range(digit.size.bit_length() - 1)
    ]


def _with_strides(layout: Layout, axis: int, new: Mapping[int, int]) -> Layout:
    def changed(digits: Sequence[Digit]) -> Iterator[Digit]:
        for digit in digits:
            strides = (digit.stride << i for i in range(digit.size.bit_length() - 1))
            yield from (
                [Digit(axis, 2, new.get(stride, stride)) for stride in strides] if digit.axis == axis else [digit]
            )

    return Layout.of(changed(layout.registers), changed(layout.threads))


def runs_of(layout: Layout, shape: Sequence[int], axis: int) -> Iterator[Run]:
    """The network for a tile that starts in `layout`."""
    if 2 * sum(bit.crosses_warps for bit in bits_of(layout, axis)) > len(bits_of(layout, axis)):
        layout = within_threads(shape, layout.thread_count, axis)
    bits = bits_of(layout, axis)
    far = [bit.stride for bit in bits if bit.crosses_warps]
    near = sorted((bit.stride for bit in bits if not bit.crosses_warps), reverse=True)[: len(far)]
    other = _with_strides(layout, axis, dict(zip((*far, *near), (*near, *far))))
    strides, steps = tuple(bit.stride for bit in bits), list[tuple[int, int]]()

    def run(result: Layout, is_last: bool) -> Run:
        return Run(layout, result, {"axis": axis, "strides": strides, "steps": tuple(steps), "is_last": is_last})

    for level, bit in network_steps(shape[axis]):
        if strides[bit] in far:
            yield run(layout, False)
            layout, other, far, near, steps = other, layout, near, far, []
        steps.append((level, bit))
    yield run(_with_strides(layout, axis, {stride: 1 << bit for bit, stride in enumerate(strides)}), True)


def pad_sorts(function: Function) -> Function | None:
    """A network's length is a power of two. Only a matmul's axis may have been padded to something else."""
    return _Padder().run(function) if any(map(_needs_padding, function.body.walk())) else None


def _needs_padding(op: Op) -> bool:
    return op.name == "sort" and op.result.type.static_shape[op["axis"]].bit_count() > 1


class _Padder(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        if not _needs_padding(op):
            return self.copy(op)
        axis, shape, dtype = op["axis"], op.result.type.static_shape, op.result.dtype

        def resized(tile: Value, length: int) -> Value:
            new = replaced(shape, axis, length)
            return gather(self, tile, [positions_along(self, new, i) for i in range(len(new))], new, padded=True)

        words = resized(self[op.operands[0]], 1 << shape[axis].bit_length())
        words = self.value("mask", [words], words.type, axis=axis, extent=shape[axis], fill=dtype.limits[1])
        ordered = self.value(
            "sort", [words], Tensor(dtype, words.shape), **{k: self.mapped(x) for k, x in op.attributes.items()}
        )
        return [resized(ordered, shape[axis])]
