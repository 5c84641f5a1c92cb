"""Convolution. It is one op until lowering, because its best formula depends on the target and the layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tkdsl.errors import CompileError
from tkdsl.ir.core import Shape
from tkdsl.ir.dtypes import bool_, float32
from tkdsl.ir.ops.convolution import INPUT, OUTPUT, Sliding, convolution
from tkdsl.ir.sizes import Size
from tkdsl.language.arithmetic import apply
from tkdsl.language.library.support import as_array, as_constant, fixed, is_complex, require_equal
from tkdsl.language.matmuls import as_factors, factor_dtypes
from tkdsl.language.scope import builtin, current
from tkdsl.language.values import Array, integer, operand, what

__all__ = ["conv"]


@builtin
def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    *,
    transposed: Any = False,
    output_padding: Any = 0,
    channels_last: Any = False,
    precision: Any = None,
) -> Array:
    """Torch's `conv1d`, `conv2d` or `conv3d`, by the rank of `weight`, or their transposes. It has the dtypes of `@`.

    `x` is `[B, C, ...]`, or lacks the batch axis. `weight` is `[F, C / groups, ...]`, or `[C, F / groups, ...]` if it
    is `transposed`. With `channels_last`, images are `[B, ..., C]`, and those axes of the weight come last, swapped.
    """
    scope, x, weight = current(), operand(as_array(x)), operand(as_array(weight))
    rank, is_batched = len(weight.shape) - 2, len(x.shape) == len(weight.shape)
    if rank < 1 or len(x.shape) - rank not in (1, 2):
        hint = "give an input `[B, C, ...]` or `[C, ...]`, and a weight `[F, C, ...]` with as many further axes"
        raise CompileError(f"cannot convolve {what(x)} with {what(weight)}", hint=hint)
    order: list[int | None] = [0 if is_batched else None, *range(is_batched, len(x.shape))]  # of the axes, as in torch
    if as_constant(channels_last, "`channels_last`"):
        order.insert(1, order.pop())
        weight = Array(scope.arrange(weight.value, [rank + 1, rank, *range(rank)]))
    x = Array(scope.arrange(x.value, order))

    transposed, groups = as_constant(transposed, "`transposed`"), fixed(groups, "`groups`")
    _match_channels(x, weight, groups, transposed)
    taps = [fixed(size, "the size of a convolution's window") for size in weight.shape[2:]]
    if 0 in taps:
        raise CompileError(f"the weight {what(weight)} has an empty window", hint="give each axis a tap or more")
    strides, dilations = _for_each_axis(stride, "stride", rank, 1), _for_each_axis(dilation, "dilation", rank, 1)
    reaches = [apart * (count - 1) for apart, count in zip(dilations, taps)]
    pads = _paddings(padding, reaches, may_be_same=not transposed and set(strides) == {1})
    extras = _for_each_axis(output_padding, "output_padding", rank, 0)
    if any(extra >= (max(pair) if transposed else 1) for extra, *pair in zip(extras, strides, dilations)):
        hint = "it needs `transposed=True`, and must be less than the stride or the dilation"
        raise CompileError(f"`output_padding` cannot be {output_padding}", hint=hint)

    lengths = []
    for length, step, reach, pad, extra in zip(map(_with_ones_fixed, x.shape[2:]), strides, reaches, pads, extras):
        last = (length - 1) * step + reach + extra - sum(pad) if transposed else length - 1 - reach + sum(pad)
        _require_output(last, transposed)
        lengths.append(last + 1 if transposed else last // step + 1)
    shape = (x.shape[0], weight.shape[1] * groups if transposed else weight.shape[0], *lengths)
    axes = list(map(Sliding, taps, strides, dilations, (before for before, _ in pads)))
    operands = (weight, x) if transposed else (x, weight)
    result = convolved(INPUT if transposed else OUTPUT, operands, shape, axes, groups, precision)
    if bias is not None:
        result = apply("add", result, _along_channels(operand(as_array(bias)), result))
    return Array(scope.arrange(result.value, [order.index(axis) for axis in range(rank + 1 + is_batched)]))


@builtin
def convolved(
    gives: int, operands: Sequence[Any], shape: Shape, axes: Sequence[Sliding], groups: int, precision: Any
) -> Array:
    """The op itself, which also gives either gradient. Its caller has checked the shapes."""
    if precision not in (None, "tf32"):
        raise CompileError("a convolution has no such precision", hint='use None (true float32) or "tf32"')
    if any(map(is_complex, operands)) or all(operand(x).dtype is bool_ for x in operands):
        hint = "convolve real and imaginary parts apart, and convert booleans with `astype`"
        raise CompileError("a convolution needs real numbers", hint=hint)
    scope, factors = current(), as_factors(operands)
    values = list(map(scope.cast, (x.value for x in factors), factor_dtypes(*(x.dtype for x in factors))))
    options = {"precision": precision} if precision and values[0].dtype is float32 else {}
    return Array(convolution(scope, gives, values, tuple(map(scope.resolve, shape)), axes, groups=groups, **options))


def _match_channels(x: Array, weight: Array, groups: int, transposed: bool) -> None:
    """A weight's shape seldom changes, so a call is specialized on it."""
    scope = current()
    if groups < 1:
        raise CompileError(f"a convolution cannot have {groups} groups", hint="give one or more")
    for size in weight.shape[:2]:
        if groups > 1 or (scope.assumptions.for_call and scope.assumptions.peek(size) is not None):
            fixed(size, "the number of channels of a grouped convolution")
    if weight.shape[0] % groups != 0:
        raise CompileError(f"the weight {what(weight)} has no {groups} equal groups", hint="they divide its first axis")
    channels = weight.shape[0] if transposed else weight.shape[1] * groups
    message = f"the input {what(x)} does not have the channels that the weight {what(weight)} needs"
    require_equal(x.shape[1], channels, message if groups == 1 else f"{message} in {groups} groups")


def _with_ones_fixed(length: Size) -> Size:
    """An image of one pixel is better tiled along the batch."""
    assumptions = current().assumptions
    return fixed(length, "a length") if assumptions.for_call and assumptions.peek(length) == 1 else length


def _require_output(last: Size, transposed: bool) -> None:
    scope = current()
    message = "the padding crops the whole result" if transposed else "the window is larger than the padded input"
    if (has_output := scope.decide(0, last)) is None:
        scope.check(scope.elementwise("le", scope.index(0), scope.index(last)), message)
    elif not has_output:
        raise CompileError(message, hint=f"pad {'less' if transposed else 'more'}, or give a larger input")


def _for_each_axis(given: Any, name: str, rank: int, least: int) -> list[int]:
    items = given if isinstance(given, tuple | list) else [given]
    numbers = [fixed(integer(item, f"`{name}`"), f"`{name}`") for item in items]
    if len(numbers) not in (1, rank) or min(numbers) < least:
        hint = f"give one integer of at least {least}, or {rank} of them"
        raise CompileError(f"`{name}` cannot be {numbers[0] if len(numbers) == 1 else tuple(numbers)}", hint=hint)
    return numbers * rank if len(numbers) == 1 else numbers


def _paddings(padding: Any, reaches: Sequence[int], may_be_same: bool) -> list[list[int]]:
    """The zeros before and after each axis."""
    if isinstance(padding, str):
        if padding == "valid" or (padding == "same" and may_be_same):
            return [[reach // 2, reach - reach // 2] if padding == "same" else [0, 0] for reach in reaches]
        hint = 'give numbers, "valid", or "same" for a convolution that is neither strided nor transposed'
        raise CompileError(f"`padding` cannot be {padding!r} here", hint=hint)
    items = list(padding) if isinstance(padding, tuple | list) else [padding]
    if len(items) not in (1, len(reaches)):
        hint = "give a number, or for each axis a number or a pair, as in `((1, 2),)`"
        raise CompileError(f"`padding` has {len(items)} entries, for a window of rank {len(reaches)}", hint=hint)
    return [_for_each_axis(item, "padding", 2, 0) for item in (items * len(reaches) if len(items) == 1 else items)]


def _along_channels(bias: Array, result: Array) -> Array:
    message = f"the bias {what(bias)} does not have one element for each of the result's channels"
    if len(bias.shape) != 1:
        raise CompileError(message, hint="give a vector, or add it afterwards")
    require_equal(bias.shape[0], result.shape[1], message)
    return Array(current().arrange(bias.value, [None, 0, *[None] * (len(result.shape) - 2)]))
